"""Sources in transformers' names, whatever their architecture."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import ROOT, edit_json, load, logits_of, read_json, same_weights, tiny, weights

import porting

SEQ_TO_SEQ = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}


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


def saved_with(folder, model, change):
    model.save_pretrained(folder)
    save_file(change(weights(folder)), folder / "model.safetensors", {"format": "pt"})
    return folder


def without(ending):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if not name.endswith(ending)}


def test_a_pooler_and_a_pretraining_head_are_left_out_and_listed(tmp_path, out):
    tiny("BertForPreTraining").save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", architectures=["BertForMaskedLM"])
    report = porting.port(tmp_path / "source", out)
    assert {"bert.pooler.dense.weight", "cls.seq_relationship.bias"} <= report.dropped.keys()


@pytest.mark.parametrize(
    ("name", "sizes", "absent"),
    [
        ("Wav2Vec2ForCTC", {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}, "masked_spec_embed"),
        ("BartForConditionalGeneration", SEQ_TO_SEQ, "final_logits_bias"),
        ("MarianMTModel", SEQ_TO_SEQ | {"pad_token_id": 1, "decoder_start_token_id": 1}, "embed_positions.weight"),
    ],
)
def test_a_tensor_that_the_class_may_lack_is_listed(tmp_path, out, name, sizes, absent):
    report = porting.port(saved_with(tmp_path / "source", tiny(name, **sizes), without(absent)), out)
    assert report.logits_were_compared and any(absent in note for note in report.notes)
    assert not any(name.endswith(absent) for name in weights(out))


def test_any_other_lost_tensor_stops_the_run(tmp_path, out):
    source = saved_with(tmp_path / "source", tiny("BertForSequenceClassification"), without("pooler.dense.bias"))
    with pytest.raises(porting.BadInput, match="pooler.dense.bias"):
        porting.port(source, out)


def test_the_advice_on_a_trained_head_gets_there(tmp_path, out, cli):
    model = tiny("LlamaForSequenceClassification", num_labels=1, pad_token_id=0)
    model.save_pretrained(tmp_path / "source")
    config = read_json(tmp_path / "source/config.json") | {"architectures": ["LlamaForCausalLM"]}
    (tmp_path / "source/config.json").write_text(json.dumps({k: v for k, v in config.items() if "label" not in k}))
    status, _, said = cli(tmp_path / "source", out)
    advice = re.search(r"--set architectures=LlamaForSequenceClassification --set num_labels=1", " ".join(said.split()))
    assert status == 2 and cli(tmp_path / "source", out, *advice[0].split())[0] == 0
    assert same_weights(weights(out), model.state_dict())


def test_old_spellings_of_the_source_stay(tmp_path, out):
    tiny("ModernBertForMaskedLM", pad_token_id=0, num_hidden_layers=4).save_pretrained(tmp_path / "source")
    old = {"global_rope_theta": 700.0, "local_rope_theta": 50.0, "global_attn_every_n_layers": 3}
    config = read_json(tmp_path / "source/config.json") | old
    (tmp_path / "source/config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k != "rope_parameters"})
    )
    porting.port(tmp_path / "source", out)
    written = read_json(out / "config.json")
    assert written.items() >= old.items() and "rope_theta" not in written


@pytest.mark.skipif("OLD_READER" not in os.environ, reason="scripts/test sets it")
def test_longrope_in_both_releases(tmp_path, out):
    rope = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0, 9.0]}
    model = tiny(
        "Phi3ForCausalLM", pad_token_id=0, original_max_position_embeddings=16, rope_scaling=rope, rope_theta=70.0
    )
    model.save_pretrained(tmp_path / "source")
    porting.port(tmp_path / "source", out)
    script = f"import torch, support; torch.save(support.logits_of(support.load('{out}')), '{tmp_path}/old.pt')"
    env = os.environ | {"PYTHONPATH": f"{os.environ['OLD_READER']}:{ROOT / 'tests'}"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    for logits in (torch.load(tmp_path / "old.pt"), logits_of(load(out))):
        assert torch.allclose(logits, logits_of(model), atol=1e-4)
