"""`merge`, which keeps the source's names."""

import zipfile

import pytest
import torch
from support import CASES, Case, same_weights, weights

import porting


def test_ranks_join_into_a_file_nested_as_the_source_was(tmp_path, out):
    checkpoint, file = Case(CASES / "codegeex-tp2"), tmp_path / "codegeex_13b.pt"
    porting.merge(checkpoint.source, file)
    assert zipfile.ZipFile(file).testzip() is None
    ranks = [torch.load(path)["module"]["language_model"] for path in sorted(checkpoint.source.iterdir())]
    whole = torch.load(file, mmap=True)["module"]["language_model"]
    assert whole["transformer"].keys() == ranks[0]["transformer"].keys()
    key = "layers.1.attention.dense.weight"
    assert torch.equal(whole["transformer"][key], torch.cat([rank["transformer"][key] for rank in ranks], 1))
    assert whole["embedding"]["word_embeddings"]["weight"].data_ptr() % 64 == 0
    porting.port(file, out, **checkpoint.options)
    assert checkpoint.error(out) < 1e-4


def test_a_model_that_transformers_does_not_know_is_cast_and_prefixed(tmp_path, out):
    torch.save({"w": torch.full((2, 2), 1 / 3), "count": torch.tensor(7), "none": torch.ones(0)}, tmp_path / "odd.pth")
    porting.merge(tmp_path / "odd.pth", out, dtype="bf16", prefix="model.lang_encoder.")
    expected = {"w": torch.full((2, 2), 1 / 3).bfloat16(), "count": torch.tensor(7), "none": torch.ones(0).bfloat16()}
    assert same_weights(weights(out), {f"model.lang_encoder.{name}": tensor for name, tensor in expected.items()})


def test_deepspeeds_spellings_are_accepted(cli, tmp_path, out):
    source = CASES / "zero3-release-0.14/source"
    status, *_ = cli(
        "merge",
        source,
        out,
        "--max_shard_size",
        "20KB",
        "--safe_serialization",
        "-t",
        "global_step1",
        "--exclude_frozen_parameters",
        "-d",
        "--dtype",
        "fp32",
    )
    porting.merge(source, tmp_path / "all.bin", dtype="float32")
    everything = torch.load(tmp_path / "all.bin")
    assert status == 0 and same_weights(
        weights(out), {name: t for name, t in everything.items() if "layers.0.mlp" not in name}
    )
    assert everything["lm_head.weight"].data_ptr() == everything["model.embed_tokens.weight"].data_ptr()


def test_ernies_prediction_tensors_stay_recoverable(out):
    porting.merge(CASES / "paddle-ernie-moe-tp2-mtp/source", out)
    held = weights(out)
    assert held["ernie.mtp_linear_proj.0.weight"].shape == (96, 48)
    for name in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.up_gate_proj", "input_layernorm"):
        assert held[f"ernie.mtp_block.0.{name}.weight"].shape == held[f"ernie.layers.0.{name}.weight"].shape


def test_a_join_that_needs_a_fact_names_the_set(case, tmp_path, out):
    source = case("paddle-ernie-moe-tp2-mtp").source
    porting.merge(source, tmp_path / "with config")
    (source / "config.json").unlink()
    with pytest.raises(porting.BadInput, match="--set num_attention_heads="):
        porting.merge(source, out)
    porting.merge(
        source,
        out,
        set={"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 120, "tie_word_embeddings": True},
    )
    assert same_weights(weights(out), weights(tmp_path / "with config"))


def test_a_delta_is_applied_under_the_sources_names(tmp_path, out):
    folder = CASES / "llava-v1-delta"
    porting.merge(folder / "source", out, delta=folder / "delta")
    Case(folder).port(tmp_path / "ported")
    ours, ported = weights(out), weights(tmp_path / "ported")
    assert torch.equal(ours["lm_head.weight"], ported["language_model.lm_head.weight"][:323])
    assert torch.equal(ours["model.mm_projector.weight"], ported["multi_modal_projector.linear_1.weight"])


def test_an_existing_file_needs_overwrite(tmp_path):
    (tmp_path / "mine.pt").write_text("mine")
    with pytest.raises(porting.BadInput, match="--overwrite"):
        porting.merge(CASES / "meta-tied/source", tmp_path / "mine.pt")
    assert (tmp_path / "mine.pt").read_text() == "mine"
