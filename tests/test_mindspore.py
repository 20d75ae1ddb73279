"""MindSpore's layouts that no bundled case has, and mindformers' settings."""

import pytest
import torch
from support import (
    CASES,
    Case,
    edit_json,
    in_blocks,
    refused,
    weights,
    write_mindformers_core,
    write_mindspore,
)

import porting


def test_mindformers_megatron_style_names_reuse_megatrons_rules(tmp_path, out):
    checkpoint = Case(CASES / "megatron-qwen3-tied")
    write_mindformers_core(checkpoint, tmp_path)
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
    assert any("llama_rank_0-1_10.ckpt is unfinished" in note for note in porting.inspect(source).notes)
    assert "empty" in porting.inspect(source, tag="10").problems[0]
    assert porting.inspect(source, tag="2").ok
    (source / "meta.json").write_text('{"last_ckpt_file": "llama_rank_0-1_2.ckpt"}')
    assert porting.inspect(source).ok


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
