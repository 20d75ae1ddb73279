"""A recorded setting is applied, known to be harmless, or stops the run."""

import pytest
import torch
from support import (
    ROOT,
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


def test_each_guess_is_on_the_assumed_line(case, cli, out):
    checkpoint = case("meta-llama31-scaled-rope")
    line = next(line for line in cli(checkpoint.source, out)[1].splitlines() if line.startswith("Assumed"))
    assert "'factor': 8.0" in line and "max_position_embeddings=131072" in line
