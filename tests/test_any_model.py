"""Sources in transformers' names, whatever their architecture."""

import pytest
import torch
import transformers
from support import (
    same_weights,
    tiny,
)

import porting


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("BertForSequenceClassification", {}),
        ("T5ForConditionalGeneration", {"d_kv": 8, "d_ff": 16, "decoder_start_token_id": 0}),
        ("GptOssForCausalLM", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
        ("ViTForImageClassification", {"image_size": 8, "patch_size": 4}),
    ],
)
def test_any_transformers_architecture_passes_through(tmp_path, out, name, sizes):
    model = tiny(name, **sizes)
    torch.save({"model": model.state_dict(), "epoch": 3}, tmp_path / "last.pt")
    model.config.save_pretrained(tmp_path)
    report = porting.port(tmp_path / "last.pt", out)
    assert report.check("logits").status == "passed"
    assert same_weights(getattr(transformers, report.auto_class).from_pretrained(out).state_dict(), model.state_dict())
