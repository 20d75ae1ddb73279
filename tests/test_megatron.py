"""Megatron's layouts that no bundled case has, made by rearranging one that does."""

import sys

import pytest
import torch
from support import (
    CASES,
    Case,
    edit_megatron,
    edit_torch,
    read_json,
    weights,
)

import porting
from porting.containers import read_torch
from porting.storage import LocalFile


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


def test_megatrons_prediction_layers_are_left_out_with_a_note_and_kept_by_merge(case, tmp_path, out):
    checkpoint = case("megatron-qwen3-tied")
    edit_torch(
        checkpoint.file("mp_rank_00_001/*.pt"),
        lambda saved: saved["model"].update({"mtp.layers.0.eh_proj.weight": torch.ones(4, 4)}),
    )
    report = checkpoint.port(out)
    assert "mtp.layers.0.eh_proj.weight" in report.dropped
    assert any("`port-model merge` keeps them" in note for note in report.notes)
    porting.merge(checkpoint.source, tmp_path / "merged")
    assert torch.equal(weights(tmp_path / "merged")["mtp.layers.0.eh_proj.weight"], torch.ones(4, 4))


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
def test_a_megatron_that_is_installed_is_not_imported(monkeypatch, tmp_path, name):
    """The files name its classes, so an ordinary unpickler would import it."""
    (tmp_path / "megatron.py").write_text("from pathlib import Path\nPath(__file__).with_name('imported').touch()")
    monkeypatch.syspath_prepend(tmp_path)
    assert porting.inspect(CASES / name / "source").ok
    assert not (tmp_path / "imported").exists()
    import megatron

    del sys.modules[megatron.__name__]
    assert (tmp_path / "imported").exists()
