"""Meta's releases, and what their settings leave unsaid."""

import shutil

import pytest
import torch
from support import (
    edit_json,
    edit_torch,
    load,
    logits_of,
    tiny,
    write_meta,
)

import porting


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
