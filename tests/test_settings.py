"""A recorded setting is applied, known to be harmless, or stops the run."""

import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import (
    CASES,
    ROOT,
    Case,
    edit_json,
    edit_megatron,
    edit_torch,
    load,
    logits_of,
    read_json,
    refused,
    tiny,
    trained,
    weights,
    write_meta,
    write_mindspore,
)

import porting
from porting import maps
from porting.overlays.lora_settings import unknown_adapter_settings
from porting.rules import Facts
from porting.rules.settings import ARITHMETIC_WORDS

RECORDED = read_json(ROOT / "tests/recorded_settings.json")
"""What is switched on in ordinary runs, by map. Taken from each stack's parser and example scripts, or its recipes."""
MEGATRON_RUNS = [name for name in RECORDED if name.startswith("megatron")]


@pytest.mark.parametrize("run", RECORDED)
def test_an_ordinary_run_has_no_unknown_setting(run):
    name, settings = run.partition(":")[0], RECORDED[run]
    if name == "peft":
        assert unknown_adapter_settings(settings) == {}
        return
    dialect = maps.chosen(name)
    assert dialect.unknown_settings(settings, ARITHMETIC_WORDS) == {}
    assert dialect.unsupported_settings(Facts(dialect.table, {}, settings, framework="paddle")) == []


@pytest.mark.parametrize("run", MEGATRON_RUNS)
def test_each_stacks_arguments_convert_with_no_option(case, out, run):
    checkpoint = case("megatron-mixtral-ep2")
    recorded = RECORDED[run] | {"norm_epsilon": None}  # the case has its own, under the newer name
    for file in checkpoint.folder.rglob("model_optim_rng.pt"):
        edit_torch(file, lambda saved: vars(saved["args"]).update(recorded | vars(saved["args"])))
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


def add_to_yaml(checkpoint, **settings):
    file = checkpoint.file("*.yaml")
    lines = "".join(f"    {key}: {value}\n" for key, value in settings.items())
    file.write_text(file.read_text().replace("  model_config:\n", "  model_config:\n" + lines))


def add_to_json(pattern):
    return lambda checkpoint, **settings: edit_json(checkpoint.file(pattern), **settings)


RECORDERS = {
    "megatron-te-names-tp2": edit_megatron,
    "meta-mistral": add_to_json("params.json"),
    "mindspore-llama-sliced": add_to_yaml,
    "paddle-llama-unified-bf16": add_to_json("config.json"),
    "paddle-ernie-moe-tp2-mtp": add_to_json("config.json"),
    "codegeex2-chatglm": add_to_json("config.json"),
    "llava-16-anyres": add_to_json("source/config.json"),
    "lora-rslora-patterns": add_to_json("adapter_config.json"),
}


@pytest.mark.parametrize("name", RECORDERS)
def test_an_unknown_setting_of_the_arithmetic_stops_the_run_until_it_is_settled(case, out, name):
    checkpoint = case(name)
    RECORDERS[name](
        checkpoint, attention_logit_multiplier=2.5, upload_retries=3, use_new_rope_kernel=True, new_scale=1.0
    )
    message = refused(checkpoint, out)
    assert "attention_logit_multiplier = 2.5" in message and message.count("--ignore-setting") == 1
    ignored = checkpoint.port(out, ignore_setting=["attention_logit_multiplier"])
    assert porting.Report.load(out).ignored_settings == ignored.ignored_settings
    assert ignored.ignored_settings == {"attention_logit_multiplier": "--ignore-setting"}
    assert (
        "reference"
        in checkpoint.port(out, reference=checkpoint.reference, overwrite=True).ignored_settings[
            "attention_logit_multiplier"
        ]
    )


def test_a_reference_that_disagrees_settles_nothing(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, new_rope_scale=2, rotary_base=77)
    with pytest.raises(porting.CheckFailed, match="reference"):
        checkpoint.port(out, reference=checkpoint.reference)


def test_a_setting_that_is_known_to_matter_cannot_be_ignored(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, squared_relu=True)
    assert "squared_relu" in refused(checkpoint, out, ignore_setting=["squared_relu"])
    assert "Did you mean squared_relu" in refused(checkpoint, out, ignore_setting=["squared_rel"])


def test_code_that_builds_the_model_is_an_unknown_setting(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, spec=["my_layers", "layer_spec"])
    assert "--ignore-setting spec" in refused(checkpoint, out)


def test_a_key_that_only_the_models_own_code_reads_stops_the_run(tmp_path, out):
    tiny().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", scale_emb=12)
    assert porting.inspect(tmp_path / "source").ok
    edit_json(tmp_path / "source/config.json", auto_map={"AutoModelForCausalLM": "modeling_mine.LlamaForCausalLM"})
    assert "scale_emb = 12" in porting.inspect(tmp_path / "source").problems[0]


def test_merge_stops_only_at_a_setting_that_may_change_the_join(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, attention_logit_multiplier=2.5)
    porting.merge(checkpoint.source, out)
    edit_megatron(checkpoint, qkv_interleave_size=4)
    with pytest.raises(porting.BadInput, match="qkv_interleave_size"):
        porting.merge(checkpoint.source, out, overwrite=True)


def test_merge_joins_an_ungated_mlp_plainly(case, out):
    checkpoint, name = case("megatron-te-names-tp2"), "decoder.layers.0.mlp.linear_fc1.weight"
    halve = lambda name, value: value.chunk(2)[0].clone() if name.endswith("fc1.weight") else value  # noqa: E731
    edit_megatron(checkpoint, tensor=halve, swiglu=False, squared_relu=True)
    pieces = []
    for file in sorted(checkpoint.source.rglob("model_optim_rng.pt")):
        edit_torch(file, lambda saved: pieces.append(saved["model"][name]))
    porting.merge(checkpoint.source, out)
    assert torch.equal(weights(out)[name], torch.cat(pieces))


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32}


def edit_swift(checkpoint, **args):
    edit_torch(checkpoint.file("common.pt"), lambda saved: vars(saved["args"]).update(args))


def test_mindspeeds_spelling_of_llama_3s_scaling_gives_megatrons_logits(case, out):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    spelt = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32.0}
    edit_swift(checkpoint, rope_scaling=None, rope_scaling_type="llama3", rope_scaling_factor=8.0, **spelt)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}
MINDSPEED_YARN = {
    "rope_scaling_type": "yarn",
    "rope_scaling_factor": 3,
    "rope_scaling_original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}}, YARN),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_type": "linear", "factor": 2.0}),
        ({"rope_scaling": {"type": "dynamic", "alpha": 8, "factor": 1}}, {"rope_theta": pytest.approx(30000 * 16)}),
        ({"rope_scaling": None, **MINDSPEED_YARN}, YARN | {"attention_factor": pytest.approx(1.10986, abs=1e-5)}),
    ],
)
def test_the_stacks_other_scalings_are_applied(case, out, args, expected):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    edit_swift(checkpoint, **args)
    assert checkpoint.port(out).check("logits").status == "passed"
    rope = read_json(out / "config.json")["rope_parameters"]
    assert {key: rope[key] for key in expected} == expected


def test_a_scaling_that_cannot_be_expressed_is_refused(case, out):
    checkpoint = case("quiet-megatron-swift-rope-scaling")
    edit_swift(checkpoint, rope_scaling=None, rope_scaling_type="longrope")
    assert "rope_scaling_type" in refused(checkpoint, out)


def test_pais_llama_3_1_is_an_open_point(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, patch_tokenizer_type="LLama3Tokenizer", rotary_base=500000, max_position_embeddings=8192)
    assert porting.inspect(checkpoint.source).open == {}
    edit_megatron(checkpoint, max_position_embeddings=131072)
    assert "--set rope_factor=8.0 or --set rope_factor=1.0" in refused(checkpoint, out)
    assert checkpoint.port(out, set={"rope_factor": 1}).config["rope_scaling"].value is None
    (checkpoint.source / "config.json").write_text(json.dumps({"rope_scaling": {"rope_type": "llama3"}}))
    assert checkpoint.port(out, overwrite=True).config["rope_scaling"].value["factor"] == 8


def test_the_theta_of_pais_converters_is_an_open_point(case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, patch_tokenizer_type="MistralTokenizer", rotary_base=10000, seq_length=1)
    assert "original_rope_theta is open" in refused(checkpoint, out)
    assert checkpoint.port(out, set={"original_rope_theta": 1e6}).config["rope_theta"].value == 1e6


@pytest.mark.parametrize(
    ("args", "length", "origin"),
    [
        ({"max_position_embeddings": 4096, "seq_length": 4096}, 4096, "read"),
        ({"max_position_embeddings": 4096, "seq_length": 4096, "hf_checkpoint": "Qwen3"}, 40960, "assumed"),
        ({"max_position_embeddings": 32768, "seq_length": 4096, "hf_checkpoint": "Qwen3"}, 32768, "read"),
        ({"max_position_embeddings": 10, "seq_length": 10, "patch_tokenizer_type": "Qwen2Tokenizer"}, 40960, "assumed"),
    ],
)
def test_a_recorded_length_that_is_not_the_models_is_not_taken(case, args, length, origin):
    checkpoint = case("megatron-qwen3-tied")
    edit_megatron(checkpoint, **args)
    value = porting.inspect(checkpoint.source).config["max_position_embeddings"]
    assert (value.value, value.origin) == (length, origin)


def in_blocks(fused, block):
    return fused.view(2, -1, block, fused.shape[1]).transpose(0, 1).reshape(fused.shape)


INTERLEAVED = {"moe_mlp_glu_interleave_size": 4, "moe_grouped_gemm": True, "transformer_impl": "transformer_engine"}


def interleave_experts(checkpoint):
    change = lambda name, value: in_blocks(value, 4) if "experts" in name and "fc1.weight" in name else value  # noqa: E731
    edit_megatron(checkpoint, tensor=change, **INTERLEAVED)


def test_experts_rows_in_blocks_give_megatrons_logits(case, out):
    checkpoint = case("megatron-mixtral-ep2")
    interleave_experts(checkpoint)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize("rows", ["interleaved", "stacked"])
def test_checkpoint_version_3_1_does_not_tell_whether_the_blocks_were_undone(case, out, rows):
    checkpoint = case("megatron-mixtral-ep2")
    interleave_experts(checkpoint) if rows == "interleaved" else edit_megatron(checkpoint, **INTERLEAVED)
    for file in checkpoint.folder.rglob("model_optim_rng.pt"):
        edit_torch(file, lambda saved: saved.update(checkpoint_version=3.1))
    assert "glu_rows is open" in refused(checkpoint, out)
    assert checkpoint.port(out, reference=checkpoint.reference).config["glu_rows"].value == rows


@pytest.mark.parametrize("kind", ["torch", "torch_dist"])
def test_experts_rows_in_blocks_on_two_tensor_ranks(case, tmp_path, out, kind):
    checkpoint, step, states = case("megatron-mixtral-ep2"), tmp_path / "run", []
    porting.merge(checkpoint.source, tmp_path / "joined")
    edit_torch(checkpoint.file("model_optim_rng.pt"), states.append)
    common = {key: states[0][key] for key in ("args", "checkpoint_version", "iteration")}
    sizes = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2, "expert_model_parallel_size": 1}
    vars(common["args"]).update(INTERLEAVED | sizes, moe_mlp_glu_interleave_size=2)
    whole, ranks = weights(tmp_path / "joined"), [{}, {}]
    for name, tensor in whole.items():
        pieces = tensor.chunk(2, int("fc2" in name or "linear_proj" in name))
        if "fc1" in name:
            gate, up = (half.chunk(2) for half in tensor.chunk(2))
            pieces = [in_blocks(torch.cat(pair), 2) for pair in zip(gate, up)]
            whole[name] = torch.cat([piece.chunk(2)[half] for half in (0, 1) for piece in pieces])
        for rank, piece in zip(ranks, pieces):
            rank[name] = tensor if tensor.ndim == 1 or "router" in name else piece.clone()
    if kind == "torch":
        for number, rank in enumerate(ranks):
            (step / f"mp_rank_{number:02d}").mkdir(parents=True)
            torch.save(common | {"model": rank}, step / f"mp_rank_{number:02d}/model_optim_rng.pt")
    else:
        dcp.save(whole, checkpoint_id=step, no_dist=True)
        torch.save(common, step / "common.pt")
        (step / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    porting.port(step, out)
    assert checkpoint.error(out) < 1e-4


def test_a_yaml_inherits_from_its_base_config(case, out):
    checkpoint = case("mindspore-llama-sliced")
    run = checkpoint.file("*.yaml")
    theta = next(line for line in run.read_text().splitlines(keepends=True) if " theta:" in line)
    run.write_text("base_config: ['../first.yaml']\n" + run.read_text().replace(theta, ""))
    assert "first.yaml" in refused(checkpoint, out)
    (checkpoint.folder / "first.yaml").write_text(
        "base_config: second.yaml\nmodel:\n  model_config:\n    num_heads: 1\n"
    )
    (checkpoint.folder / "second.yaml").write_text("model:\n  model_config:\n" + theta)
    checkpoint.port(out)
    assert checkpoint.error(out) <= checkpoint.record["atol"]
    (checkpoint.folder / "second.yaml").write_text("base_config: first.yaml")
    assert "circle" in porting.inspect(checkpoint.source).problems[0]


@pytest.mark.parametrize(
    ("switches", "stacks_qkv", "alternates_mlp"),
    [
        ("use_contiguous_weight_layout_attention: true, use_interleaved_weight_layout_mlp: true", True, True),
        ("use_interleaved_weight_layout_mlp: false", False, False),
        ("use_contiguous_weight_layout: true", True, False),
    ],
)
def test_mindformers_records_the_order_of_qkv_and_of_the_mlp_apart(tmp_path, out, switches, stacks_qkv, alternates_mlp):
    checkpoint = Case(CASES / "megatron-qwen3-tied")
    porting.merge(checkpoint.source, tmp_path / "joined")
    held = weights(tmp_path / "joined")
    for name, tensor in held.items():
        if "fc1.weight" in name and alternates_mlp:
            held[name] = in_blocks(tensor, 1)
        if "qkv.weight" in name and stacks_qkv:
            size = len(tensor) // 8
            held[name] = torch.cat(
                [part.flatten(0, 1) for part in tensor.view(2, -1, 48).split([2 * size, size, size], 1)]
            )
    (tmp_path / "source").mkdir()
    write_mindspore(tmp_path / "source/model.ckpt", held)
    sizes = "hidden_size: 48, intermediate_size: 88, num_layers: 2, num_heads: 4, n_kv_heads: 2, seq_length: 96"
    (tmp_path / "source/run.yml").write_text(
        f"model:\n  model_config: {{{sizes}, rms_norm_eps: 2e-3, rope_theta: 30000, {switches}}}"
    )
    assert "fused_order" not in porting.port(tmp_path / "source", out).config
    assert checkpoint.error(out) < 1e-4


def test_a_rope_scaling_that_was_added_by_hand_keeps_the_theta(tmp_path, out):
    scaling = {"rope_type": "linear", "factor": 4.0}
    tiny(rope_theta=3000.0).save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", rope_scaling={"type": "linear", "factor": 4.0})
    porting.port(tmp_path / "source", out)
    expected = logits_of(tiny(rope_parameters=scaling | {"rope_theta": 3000.0}))
    torch.testing.assert_close(logits_of(load(out)), expected)


def test_two_spellings_of_the_theta_must_agree(tmp_path):
    tiny(rope_theta=3000.0).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", rope_theta=5000.0)
    assert "--set rope_theta" in porting.inspect(tmp_path).problems[0]
    assert porting.inspect(tmp_path, set={"rope_theta": 5000.0}).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"r": 64, "lora_alpha": 128}, "r = 64"),
        ({"rank_pattern": {"1.self_attn.q_proj": 2}}, "r = 2"),
        ({"target_modules": ["q_proj"]}, "target_modules does not name"),
        ({"layers_to_transform": None}, "model.layers.0.self_attn.q_proj"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
        ({"use_dora": True}, "use_dora"),
    ],
)
def test_an_adapters_config_that_contradicts_its_tensors_is_refused(tmp_path, out, change, cause):
    (model := tiny()).save_pretrained(tmp_path / "base")
    trained(model, tmp_path / "lora", target_modules=["q_proj", "v_proj"], layers_to_transform=[1])
    edit_json(tmp_path / "lora/adapter_config.json", **change)
    with pytest.raises(porting.BadInput, match=f"contradicts its tensors.*{cause}"):
        porting.port(tmp_path / "base", out, lora=tmp_path / "lora")


@pytest.mark.parametrize(("named", "shown"), [("owner/Other-7B", "owner/Other-7B"), ("/home/me/models/other", "other")])
def test_a_base_other_than_the_one_named_is_shown_beside_it(case, cli, out, named, shown):
    checkpoint = case("lora-rslora-patterns")
    edit_json(checkpoint.file("adapter_config.json"), base_model_name_or_path=named)
    status, summary, _ = cli(checkpoint.source, out, *checkpoint.flags)
    assert status == 0 and f"names {shown} as its base, and was applied to source" in summary


def meta_length(folder, dtype=torch.bfloat16, extra=None, **params):
    model = tiny(num_key_value_heads=4).to(dtype)
    write_meta(folder, model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, 1)
    edit_torch(folder / "consolidated.00.pth", lambda saved: saved.update({extra: torch.ones(4)} if extra else {}))
    edit_json(folder / "params.json", **params)
    value = porting.inspect(folder).config["max_position_embeddings"]
    shutil.rmtree(folder)
    assert value.origin == "assumed"
    return value.value


def test_the_context_lengths_of_metas_and_mistrals_releases(tmp_path):
    folder, mistral = tmp_path / "source", {"hidden_dim": 48, "head_dim": 8, "rope_theta": 1e6}
    assert meta_length(folder, torch.float16, "layers.0.attention.inner_attention.rope.freqs", norm_eps=1e-6) == 2048
    assert meta_length(folder, torch.float16, "rope.freqs", norm_eps=1e-5) == 2048  # Llama 1 65B
    assert meta_length(folder, dim=8192, n_layers=80, head_dim=8, norm_eps=1e-5) == 2048
    assert meta_length(folder, torch.bfloat16, "rope.freqs", norm_eps=1e-6) == 4096  # the first Llama 2 chat
    assert meta_length(folder, **mistral) == 32768
    assert meta_length(folder, **mistral, dim=5120) == 131072  # Nemo


def test_each_guess_is_on_the_assumed_line(case, cli, out):
    checkpoint = case("meta-llama31-scaled-rope")
    line = next(line for line in cli(checkpoint.source, out)[1].splitlines() if line.startswith("Assumed"))
    assert "'factor': 8.0" in line and "max_position_embeddings=131072" in line


def test_two_spellings_of_megatrons_epsilon_must_agree(case, out):
    checkpoint = case("megatron-mixtral-ep2")
    edit_megatron(checkpoint, norm_epsilon=1e-5)
    assert "--set rms_norm_eps" in refused(checkpoint, out)
