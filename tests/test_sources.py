"""Layouts that no bundled case has, made by rearranging one that does or written here from the format's description."""

import argparse
import collections
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import (
    CASES,
    Case,
    edit_json,
    edit_megatron,
    edit_torch,
    load,
    logits_of,
    read_json,
    same_weights,
    tiny,
    weights,
    write_meta,
    write_mindspore,
)  # fmt: skip

import porting
from porting.containers import read_torch
from porting.storage import LocalFile


def write_zero(folder, state, stage, world, frozen_lost=()):
    """As releases through 0.5 did: one list of shapes in the optimizer files, and no record of ties."""
    folder.mkdir(parents=True)
    trained = {name: tensor for name, tensor in state.items() if name not in frozen_lost}

    def shares(flat):
        return torch.cat([flat, flat.new_zeros(-len(flat) % world)]).chunk(world)

    for rank in range(world):
        if stage == 3:
            own = {"fp32_flat_groups": [torch.cat([shares(t.flatten())[rank] for t in trained.values()])]}
            torch.save(
                {"module": {name: torch.empty(0) for name in state}},
                folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt",
            )
        else:
            own = {
                "single_partition_of_fp32_groups": [
                    shares(torch.cat([t.flatten() for t in trained.values()]))[rank].clone()
                ]
            }
            torch.save({"module": state}, folder / "mp_rank_00_model_states.pt")
        shapes = collections.OrderedDict((name, t.shape) for name, t in trained.items())
        saved = {"optimizer_state_dict": own | {"zero_stage": stage, "partition_count": world}, "param_shapes": shapes}
        torch.save(saved, folder / f"zero_pp_rank_{rank}_mp_rank_00optim_states.pt")


@pytest.mark.parametrize("stage", [2, 3])
def test_more_than_a_hundred_ranks_of_an_old_release_are_ordered_by_number(tmp_path, out, stage):
    model = tiny()
    write_zero(tmp_path / "run/step", model.state_dict(), stage, world=103)
    model.config.save_pretrained(tmp_path / "run")
    porting.port(tmp_path / "run", out)
    assert same_weights(weights(out), model.state_dict())


def test_frozen_weights_that_were_never_saved_are_refused(tmp_path, out):
    model = tiny()
    write_zero(tmp_path / "run", model.state_dict(), 3, world=2, frozen_lost=["model.norm.weight"])
    model.config.save_pretrained(tmp_path / "run")
    for job in (porting.port, porting.merge):
        with pytest.raises(porting.BadInput, match=r"model\.norm\.weight"):
            job(tmp_path / "run", out)


def test_a_tie_that_an_old_release_did_not_record_follows_the_master(case, out):
    checkpoint = case("zero2-universal")
    edit_torch(checkpoint.file("*model_states.pt"), lambda saved: saved.pop("shared_params"))
    checkpoint.port(out)
    assert "lm_head.weight" not in weights(out) and read_json(out / "config.json")["tie_word_embeddings"]
    assert checkpoint.error(out) < 1e-4


def test_stage_0_takes_the_module_and_a_wrappers_prefix_goes(tmp_path, out):
    model, step = tiny(), tmp_path / "last.ckpt/checkpoint"
    step.mkdir(parents=True)
    module = {f"_forward_module.model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"module": module, "param_shapes": None, "shared_params": None}, step / "mp_rank_00_model_states.pt")
    model.config.save_pretrained(tmp_path / "config")
    porting.port(step.parent, out, config=tmp_path / "config")
    assert same_weights(weights(out), model.state_dict())


def test_latest_decides_unless_a_tag_is_given(case, out):
    checkpoint = case("zero3-gpt2")
    shutil.copytree(CASES / "zero1-frozen/source/global_step1", checkpoint.source / "global_step10")
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4
    assert "ZeRO-1" in porting.inspect(checkpoint.source, tag=10).inputs[0].format
    assert "global_step1, global_step10" in porting.inspect(checkpoint.source, tag="best").problems[0]
    assert porting.inspect(checkpoint.source / "global_step1").ok


@pytest.mark.parametrize(
    ("file", "layout"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_03-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "DeepSpeed-MoE"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_layouts_that_are_not_plain_zero_are_refused_by_name(case, file, layout):
    checkpoint = case("zero1-frozen")
    (checkpoint.source / "global_step1" / file).touch()
    assert layout in porting.inspect(checkpoint.source).problems[0]


def test_compile_and_fsdp_wrappers_are_removed(tmp_path, out):
    model = tiny()
    wrapped = {
        "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): t
        for name, t in model.state_dict().items()
    }
    model.config.architectures = ["FSDPLlamaForCausalLM"]
    model.config.save_pretrained(tmp_path / "source")
    save_file(wrapped, tmp_path / "source/model.safetensors")
    porting.port(tmp_path / "source", out)
    assert torch.equal(logits_of(load(out)), logits_of(model))


def test_accelerates_folder_is_found_beside_its_optimizer(tmp_path, out):
    import torch.distributed.checkpoint as dcp

    model = tiny(tie_word_embeddings=True)
    dcp.save(
        {"model": model.state_dict(), "step": torch.ones(1)},
        checkpoint_id=tmp_path / "run/pytorch_model_fsdp_0",
        no_dist=True,
    )
    dcp.save(
        {"optimizer": {"state": {"exp_avg": torch.ones(2, 2)}}},
        checkpoint_id=tmp_path / "run/optimizer_0",
        no_dist=True,
    )
    model.config.save_pretrained(tmp_path / "run")
    porting.port(tmp_path / "run", out)
    assert torch.equal(logits_of(load(out)), logits_of(model)) and "lm_head.weight" not in weights(out)


def test_fsdp1s_flat_rank_files_are_refused_plainly(tmp_path):
    torch.save({"_flat_param": torch.ones(4)}, tmp_path / "pytorch_model_fsdp_rank0.bin")
    assert "FSDP1 local state dicts" in porting.inspect(tmp_path).problems[0]


def test_llama_1_takes_its_sizes_from_the_tensors_and_its_tokenizer_from_above(case, out):
    checkpoint = case("meta-llama2-mp2")
    (checkpoint.source / "tokenizer.model").rename(checkpoint.folder / "tokenizer.model")
    report = checkpoint.port(out)
    assert (report.config["num_key_value_heads"].value, report.config["vocab_size"].value) == (4, 340)
    assert report.check("tokenizer").status == "passed"


@pytest.mark.parametrize(("dim", "layers", "factor"), [(2048, 16, 32), (3072, 28, 32), (4096, 32, 8)])
def test_llama_3_2_gets_its_own_rope_factor(case, dim, layers, factor):
    checkpoint = case("meta-llama31-scaled-rope")
    edit_json(checkpoint.file("params.json"), dim=dim, n_layers=layers, head_dim=16)
    scaling = porting.inspect(checkpoint.source).config["rope_scaling"]
    assert (scaling.value["factor"], scaling.origin) == (factor, "assumed")


def test_metas_names_in_another_container_need_their_config(tmp_path, out):
    model = tiny(rope_theta=500.0)
    source = write_meta(tmp_path / "meta", model.state_dict(), model.config.to_dict() | {"rope_theta": 500.0}, ranks=1)
    (source / "params.json").unlink()
    problems = " ".join(porting.inspect(source).problems)
    assert all(f"--set {key}=" in problems for key in ("num_attention_heads", "rms_norm_eps", "rope_theta"))
    model.config.save_pretrained(tmp_path / "config")
    assert porting.port(source, out, config=tmp_path / "config").check("logits").status == "passed"
    assert torch.equal(logits_of(load(out)), logits_of(model))


def test_zero_centred_norms_are_stored_exactly(case, out):
    checkpoint = case("megatron-qwen3-tied")
    edit_megatron(
        checkpoint, tensor=lambda name, t: t.float() - 1 if "norm" in name else t, layernorm_zero_centered_gamma=True
    )
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


def test_names_from_before_megatron_core_are_known(case, out):
    checkpoint = case("megatron-llama-tp2-pp2")
    old = {
        "decoder.": "encoder.",
        "linear_qkv": "query_key_value",
        "linear_proj": "dense",
        "linear_fc1": "dense_h_to_4h",
    }
    old |= {"linear_fc2": "dense_4h_to_h", "pre_mlp_layernorm": "post_attention_norm", "_layernorm": "_norm"}

    def rename(name):
        for new, earlier in old.items():
            name = name.replace(new, earlier)
        return "language_model." + name

    edit_megatron(checkpoint, rename)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize("kind", ["transformer engine", "grouped gemm"])
def test_grouped_experts_are_taken_apart(case, out, kind):
    def group(saved):
        model = saved["model"]
        for layer in range(2):
            for part in (1, 2):
                at = f"decoder.layers.{layer}.mlp.experts."
                own = [model.pop(f"{at}local_experts.{e}.linear_fc{part}.weight") for e in range(2)]
                if kind == "grouped gemm":
                    model[f"{at}weight{part}"] = torch.stack([t.T for t in own]).view(
                        (48, -1) if part == 1 else (-1, 48)
                    )
                else:
                    model |= {f"{at}linear_fc{part}.weight{e}": t for e, t in enumerate(own)}

    checkpoint = case("megatron-mixtral-ep2")
    for file in checkpoint.folder.rglob("model_optim_rng.pt"):
        edit_torch(file, group)
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize(
    ("recorded", "given", "rows"), [(None, {}, 128), (117, {}, 117), (50, {}, 128), (None, {"vocab_size": 110}, 110)]
)
def test_padding_is_trimmed_only_to_a_known_size(case, out, recorded, given, rows):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, vocab_size=recorded)
    checkpoint.port(out, set=given)
    assert len(weights(out)["lm_head.weight"]) == read_json(out / "config.json")["vocab_size"] == rows


def test_every_switch_and_name_without_a_counterpart_is_listed_at_once(case):
    checkpoint = case("megatron-qwen3-tied")
    switches = {"squared_relu": True, "rotary_percent": 0.5, "window_size": (8, 0), "normalization": "LayerNorm"}
    edit_megatron(
        checkpoint, lambda name: name.replace("linear_proj", "new_proj").replace("pre_mlp", "new_mlp"), **switches
    )
    problems = " ".join(porting.inspect(checkpoint.source).problems)
    assert all(word in problems for word in (*switches, "new_proj", "new_mlp"))


def test_megatrons_prediction_layers_are_never_dropped_unasked(case, out):
    checkpoint = case("megatron-qwen3-tied")
    edit_torch(
        checkpoint.file("mp_rank_00_001/*.pt"),
        lambda saved: saved["model"].update({"mtp.layers.0.eh_proj.weight": torch.ones(4, 4)}),
    )
    with pytest.raises(porting.BadInput, match=r"mtp\.layers\.0\.eh_proj"):
        checkpoint.port(out)
    assert checkpoint.port(out, drop=["mtp.*"]).dropped["mtp.layers.0.eh_proj.weight"] == "--drop"


def test_mindformers_megatron_style_names_reuse_megatrons_rules(tmp_path, out):
    checkpoint = Case(CASES / "megatron-qwen3-tied")
    porting.merge(checkpoint.source, tmp_path / "joined")
    held = {
        name: t.view(2, -1, 48).transpose(0, 1).reshape(t.shape) if "fc1" in name else t
        for name, t in weights(tmp_path / "joined").items()
    }
    (tmp_path / "source").mkdir()
    write_mindspore(tmp_path / "source/model.ckpt", held)
    settings = (
        "hidden_size: 48, intermediate_size: 88, num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2"
    )
    (tmp_path / "source/run.yml").write_text(
        f"model:\n  model_config: {{{settings}, rms_norm_eps: 2e-3, rope_theta: 30000, seq_length: 96}}"
    )
    assert porting.port(tmp_path / "source", out).map == "mindformers-mcore"
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize("version", [None, "1.5.0"])
def test_an_unknown_fused_layout_is_refused_or_settled_by_a_reference(case, out, version):
    checkpoint = case("mindspore-llama-concat-config-json")
    edit_json(checkpoint.file("config.json"), mindformers_version=version)
    assert "mindformers_version" in porting.inspect(checkpoint.source).open
    with pytest.raises(
        porting.BadInput, match=r"--set mindformers_version=1\.3\.2 or --set mindformers_version=1\.6\.0"
    ):
        checkpoint.port(out)
    assert checkpoint.port(out, reference=checkpoint.reference).config["mindformers_version"].origin == "tested"
    assert checkpoint.error(out) < 1e-4


def test_a_mindspore_file_cut_between_records_is_not_taken_for_tied(case, out):
    checkpoint = case("mindspore-llama-sliced")
    porting.merge(checkpoint.source, out)
    write_mindspore(
        checkpoint.file("*.ckpt"), {name: t for name, t in weights(out).items() if name != "lm_head.weight"}
    )
    assert "needs lm_head.weight" in porting.inspect(checkpoint.source).problems[0]


def test_a_trainers_steps_are_chosen_by_its_record_or_a_tag(case):
    source = case("mindspore-llama-training-crc").source
    (source / "llama_rank_0-1_10.ckpt").write_bytes(b"")
    assert "--tag" in porting.inspect(source).problems[0]
    assert porting.inspect(source, tag="2").ok
    (source / "meta.json").write_text('{"last_ckpt_file": "llama_rank_0-1_2.ckpt"}')
    assert porting.inspect(source).ok


def test_no_transformers_default_stands_in_for_paddles(case, out):
    checkpoint = case("paddle-ernie-moe-experts-by-rank")
    edit_json(checkpoint.file("config.json"), rms_norm_eps=None, rope_theta=None, tie_word_embeddings=None)
    checkpoint.port(out)
    config = read_json(out / "config.json")
    assert (config["rms_norm_eps"], config["rope_theta"], config["tie_word_embeddings"]) == (1e-6, 1e4, False)


def test_paddles_bfloat16_is_carried_as_bits(out):
    checkpoint = Case(CASES / "paddle-llama-unified-bf16")
    checkpoint.port(out)
    stored = load_file(checkpoint.file("model-*.safetensors"))["llama.embed_tokens.weight"]
    assert torch.equal(weights(out)["model.embed_tokens.weight"].view(torch.uint16), stored)


def test_a_paddle_model_without_a_map_is_never_taken_as_it_is(case):
    checkpoint = case("paddle-llama-unified-bf16")
    edit_json(checkpoint.file("config.json"), model_type="gemma")
    assert "no map fits" in porting.inspect(checkpoint.source).problems[0]


@pytest.mark.parametrize("container", ["ckpt", "npy"])
def test_codegeex_under_its_mindspore_names(tmp_path, out, container):
    checkpoint = Case(CASES / "codegeex-tp2")
    porting.merge(checkpoint.source, tmp_path / "joined")
    names = {"transformer.layers": "blocks", "transformer.topQueryLayer": "top_query_layer", "transformer.final_": ""}
    names |= {
        "input_layernorm": "layernorm1",
        "post_attention_layernorm": "layernorm2",
        "attention.dense": "attention.projection",
    }
    names |= {"attention.query": "attention.dense1", ".key": ".dense2", ".value": ".dense3", "topQueryEmbedding.": ""}
    names |= {
        "mlp.dense_h_to_4h": "output.mapping",
        "mlp.dense_4h_to_h": "output.projection",
        "embeddings.weight": "embedding.embedding_table",
    }
    held = {}
    for name, tensor in weights(tmp_path / "joined").items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        name = name.replace("weight", "gamma").replace("bias", "beta") if "norm" in name else name
        held["backbone." + name] = tensor.T if name.endswith(("projection.weight", "mapping.weight")) else tensor
    (source := tmp_path / "source").mkdir()
    for name, tensor in held.items() if container == "npy" else ():
        np.save(source / f"{name}.npy", tensor.numpy())
    if container == "ckpt":
        write_mindspore(source / "code.ckpt", held)
    config = porting.port(source, out, reference=checkpoint.reference).config
    assert [(config[key].value, config[key].origin) for key in ("num_attention_heads", "norm_after_top_layer")] == [
        (6, "tested"),
        (False, "tested"),
    ]
    assert checkpoint.error(out) < 1e-4


def test_codegeex_takes_its_heads_from_args_or_from_the_released_size(case, tmp_path):
    checkpoint = case("codegeex-tp2")
    with pytest.raises(porting.BadInput, match="--set num_attention_heads=6"):
        porting.port(checkpoint.source, tmp_path / "out")
    edit_torch(
        checkpoint.file("mp_rank_00*"), lambda saved: saved.update(args=argparse.Namespace(num_attention_heads=6))
    )
    assert porting.inspect(checkpoint.source).config["num_attention_heads"].value == 6
    released = porting.inspect(CASES / "codegeex-fused-qkv/source", set={"hidden_size": 5120})
    assert released.config["num_attention_heads"].value == 40 and not released.open


@pytest.mark.parametrize(
    ("meaning", "rope"),
    [("base", {"rope_theta": 8e4}), ("positions", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})],
)
def test_a_reference_settles_chatglms_rope_ratio(case, tmp_path, out, meaning, rope):
    checkpoint = case("codegeex2-chatglm")
    checkpoint.port(tmp_path / "truth", set=rope)
    edit_json(checkpoint.file("config.json"), rope_ratio=8)
    with pytest.raises(porting.BadInput, match="--set rope_ratio_scales="):
        checkpoint.port(out)
    assert checkpoint.port(out, reference=tmp_path / "truth").config["rope_ratio_scales"].value == meaning


@pytest.mark.parametrize(
    ("name", "sizes", "logits"),
    [
        ("BertForSequenceClassification", {}, "passed"),
        ("T5ForConditionalGeneration", {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0}, "passed"),
        ("GptOssForCausalLM", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}, "passed"),
        ("ViTForImageClassification", {"image_size": 8, "patch_size": 4}, "skipped"),
    ],
)
def test_any_transformers_architecture_passes_through(tmp_path, out, name, sizes, logits):
    model = tiny(name, **sizes)
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "last.pt")
    model.config.save_pretrained(tmp_path)
    report = porting.port(tmp_path / "last.pt", out)
    assert report.check("logits").status == logits
    assert same_weights(getattr(transformers, report.auto_class).from_pretrained(out).state_dict(), model.state_dict())


def test_a_fused_projection_is_taken_apart_on_each_rank_before_the_join(out):
    checkpoint = Case(CASES / "megatron-te-names-tp2")
    checkpoint.port(out)
    ranks = sorted(checkpoint.source.rglob("*.pt"))
    gates = [
        read_torch(LocalFile.at(rank))["model"]["decoder.layers.0.mlp.linear_fc1.weight"].read().chunk(2)[0]
        for rank in ranks
    ]
    assert len(gates) == 2 and torch.equal(weights(out)["model.layers.0.mlp.gate_proj.weight"], torch.cat(gates))


@pytest.mark.parametrize("name", ["megatron-mixtral-ep2", "megatron-llama-dist-v019"])
def test_both_of_megatrons_formats_are_read_without_megatron(name):
    assert porting.inspect(CASES / name / "source").ok and "megatron" not in sys.modules
