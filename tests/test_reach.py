"""The checks reach the whole model, and say so."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import CASES, Case, edit_json, edit_megatron, rewrite, tiny

import porting
from porting import maps
from porting.tensors import Constant, join


def rule_of(dialect, ending):
    return next(at for at, rule in enumerate(dialect.rules) if str(rule.source).endswith(ending))


@pytest.fixture
def mixtral_with_an_idle_expert(case):
    """Of its routers' first two scores one is positive, and the others are zero."""
    checkpoint = case("meta-mixtral")
    edit_json(checkpoint.file("params.json"), moe={"num_experts": 4, "num_experts_per_tok": 1})
    file = checkpoint.file("consolidated*")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith("gate.weight"):
            tensor[1] = -tensor[0]
            tensor[2:] = 0
    save_file(tensors, file)
    return checkpoint


def test_an_expert_that_the_probe_never_chooses_is_run(monkeypatch, mixtral_with_an_idle_expert, tmp_path, out):
    coverage = mixtral_with_an_idle_expert.port(tmp_path / "right").check("coverage").measures
    assert coverage["run"] == coverage["tensors"]
    meta = maps.chosen("meta")
    experts = meta.rules[rule_of(meta, "{matrix}")]
    swapped = [
        replace(
            experts,
            source=f"layers.{{n}}.feed_forward.experts.3.{ours}",
            target=experts.target.replace("{e}.{matrix}", f"3.{theirs}"),
        )
        for ours, theirs in (("w1", "w3"), ("w3", "w1"))
    ]
    monkeypatch.setattr(meta, "rules", swapped + meta.rules)
    with pytest.raises(porting.CheckFailed, match="expert 3 of routed layer 0, which the probe leaves idle"):
        mixtral_with_an_idle_expert.port(out)


def test_rows_of_the_embedding_outside_the_probe_are_compared(monkeypatch, out):
    def without_last_row(parts, facts):
        (table,) = parts
        return [join([table.narrow(0, 0, table.shape[0] - 1), Constant((1, table.shape[1]), table.dtype)])]

    meta = maps.chosen("meta")
    rules = [replace(rule, layout=without_last_row) if rule.source == "tok_embeddings" else rule for rule in meta.rules]
    monkeypatch.setattr(meta, "rules", rules)
    with pytest.raises(porting.CheckFailed, match="in rows outside the probe"):
        Case(CASES / "meta-llama2-mp2").port(out)


def test_a_tensor_that_no_pass_uses_is_compared_by_value(out):
    checkpoint = Case(CASES / "llava-15-lora")
    measures = checkpoint.port(out).check("coverage").measures
    assert measures["run"] + measures["by_value"] == measures["tensors"]
    rewrite(out, lambda name, tensor: tensor * 0 if "vision" in name and "patch_embedding" in name else tensor)
    with pytest.raises(porting.CheckFailed, match="the tower and the projector"):
        porting.verify(out, checkpoint.source, **checkpoint.options)


def gemma_3_with_a_tower():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    text = tiny("Gemma3ForCausalLM", head_dim=8).config.to_dict()
    ids = {"image_token_index": 95, "boi_token_index": 93, "eoi_token_index": 94}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **ids)
    )
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.3)
    return model


@pytest.mark.parametrize("against", ["source", "reference"])
@pytest.mark.parametrize("is_small", [True, False])
def test_a_tower_of_zeros_fails_whether_or_not_an_image_is_shown(monkeypatch, tmp_path, out, against, is_small):
    if not is_small:
        monkeypatch.setattr("porting.checks.probe.SMALL_PARAMETERS", 0)
    gemma_3_with_a_tower().save_pretrained(tmp_path / "source")
    porting.port(tmp_path / "source", out)
    porting.verify(out, **{against: tmp_path / "source"})
    rewrite(out, lambda name, tensor: tensor * 0 if "vision_tower" in name else tensor)
    with pytest.raises(porting.CheckFailed, match="off by" if is_small else "vision_tower.*differs"):
        porting.verify(out, **{against: tmp_path / "source"})


MEDIA = {
    "Wav2Vec2ForCTC": ({"conv_dim": [8] * 7}, {"input_values": (1, 3000)}),
    "ViTForImageClassification": ({"image_size": 8, "patch_size": 4}, {"pixel_values": (2, 3, 8, 8)}),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 8], "depths": [1, 1], "embedding_size": 4}, {"pixel_values": (1, 3, 32, 32)}),
    "WhisperForConditionalGeneration": (
        {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8,
         "max_source_positions": 20, "num_mel_bins": 6, "pad_token_id": 0, "begin_suppress_tokens": None},
        {"input_features": (1, 6, 40)},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MEDIA)
def test_images_and_sound_have_a_probe_and_a_reference_of_their_own(tmp_path, out, name):
    sizes, shapes = MEDIA[name]
    model, batch = tiny(name, **sizes), {key: torch.randn(shape) for key, shape in shapes.items()}
    if "Whisper" in name:
        batch["decoder_input_ids"] = torch.arange(5)[None]
    model.save_pretrained(tmp_path / "source")
    with torch.no_grad():
        np.savez(tmp_path / "ref.npz", logits=model(**batch).logits, **batch)
    report = porting.port(tmp_path / "source", out, reference=tmp_path / "ref.npz")
    assert report.check("logits").status == report.check("reference").status == "passed"
    rewrite(out, lambda name, tensor: tensor.flip(0) if tensor.ndim > 2 else tensor)
    with pytest.raises(porting.CheckFailed) as caught:
        porting.verify(out, tmp_path / "source", reference=tmp_path / "ref.npz")
    assert all("off by" in caught.value.report.check(name).detail for name in ("logits", "reference"))


def test_a_reference_file_with_an_input_that_the_model_lacks_is_refused_before_the_work(tmp_path, out):
    np.savez(tmp_path / "ref.npz", input_id=np.ones((1, 2), int), logits=np.ones((1, 2, 3)))
    with pytest.raises(porting.BadInput, match="Did you mean input_ids"):
        Case(CASES / "meta-tied").port(out, reference=tmp_path / "ref.npz")
    assert not list(tmp_path.glob("out*"))


def test_a_wider_reference_agrees_only_where_the_plan_cut_padding(case, tmp_path, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, vocab_size=117)
    assert checkpoint.port(out, reference=checkpoint.reference).config["padded_vocab_size"].value == 128
    assert porting.verify(out, reference=checkpoint.reference).ok
    (out / "port_report.json").unlink()
    with pytest.raises(porting.CheckFailed, match="not known to be padding"):
        porting.verify(out, reference=checkpoint.reference)


def test_a_map_that_cuts_real_tokens_off_as_padding_is_caught(monkeypatch, case, out):
    checkpoint = case("megatron-te-names-tp2")
    edit_megatron(checkpoint, vocab_size=117)
    monkeypatch.setitem(maps.chosen("megatron").config, "vocab_size", 116)
    with pytest.raises(porting.CheckFailed, match="not known to be padding"):
        checkpoint.port(out)


def test_the_last_line_says_whether_logits_were_compared(cli, tmp_path):
    source = CASES / "meta-tied/source"
    lines = cli(source, tmp_path / "checked")[1].splitlines()
    assert "Logits were compared" in lines[-1] and any("20 of 20 tensors" in line for line in lines)
    assert "NOT compared" in cli(source, tmp_path / "unchecked", "--no-verify")[1].splitlines()[-1]
    assert "NOT compared" in cli("verify", tmp_path / "checked")[1].splitlines()[-1]
