"""Deltas, LoRA against peft's own forward pass, and LLaVA."""

import json
import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from support import (
    CASES,
    Case,
    edit_json,
    load,
    logits_of,
    read_json,
    same_weights,
    tiny,
    trained,
    weights,
    write_meta,
)

import porting


def as_meta(folder, model):
    return write_meta(folder, model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, ranks=2)


@pytest.mark.parametrize(("base_format", "delta_format"), [("meta", "folder"), ("folder", "meta"), ("meta", "meta")])
def test_either_side_of_a_delta_may_be_in_any_format(tmp_path, out, base_format, delta_format):
    base, delta = tiny().half(), tiny(seed=1).half()
    for name, model, kind in (("base", base, base_format), ("delta", delta, delta_format)):
        as_meta(tmp_path / name, model) if kind == "meta" else model.save_pretrained(tmp_path / name)
    report = porting.port(tmp_path / "base", out, delta=tmp_path / "delta")
    assert same_weights(weights(out), {name: t + delta.state_dict()[name] for name, t in base.state_dict().items()})
    assert bool(report.check("base logits")) == (delta_format == "folder")


@pytest.mark.parametrize(
    ("base", "misfit"),
    [
        ({"num_hidden_layers": 1}, "only the delta has"),
        ({"vocab_size": 99}, r"\[99, 32\]"),
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, "heads"),
    ],
)
def test_a_base_that_does_not_fit_is_refused(tmp_path, out, base, misfit):
    tiny(**base).save_pretrained(tmp_path / "base")
    tiny().save_pretrained(tmp_path / "delta")
    with pytest.raises(porting.BadInput, match=f"is not the base.*{misfit}"):
        porting.port(tmp_path / "base", out, delta=tmp_path / "delta")


def test_a_delta_given_as_the_source_is_spotted(out):
    with pytest.raises(porting.BadInput, match="this is a delta"):
        porting.port(CASES / "delta-vicuna-v0-pad/delta", out, verify=False)


TIED = {"tie_word_embeddings": True}
VARIANTS = {
    "dora": ("LlamaForCausalLM", {}, {"target_modules": "all-linear", "use_dora": True}),
    "one of eleven layers": (
        "LlamaForCausalLM",
        {"num_hidden_layers": 12},
        {"target_modules": ["up_proj"], "alpha_pattern": {"1.mlp.up_proj": 1}},
    ),
    "tied embedding": ("LlamaForCausalLM", TIED, {"target_modules": ["embed_tokens"]}),
    "tied head": ("LlamaForCausalLM", TIED, {"target_modules": ["lm_head"]}),
    "kept tied": (
        "LlamaForCausalLM",
        TIED,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "biases": ("Qwen2ForCausalLM", {}, {"target_modules": ["q_proj"], "bias": "all", "lora_bias": True}),
    "conv1d": ("GPT2LMHeadModel", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "conv1d dora": ("GPT2LMHeadModel", {}, {"target_modules": ["c_proj"], "use_dora": True}),
    "renamed on disk": ("GPTNeoXForCausalLM", {}, {"target_modules": ["dense", "lm_head"]}),
}


@pytest.mark.parametrize(("name", "sizes", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_a_merged_lora_equals_pefts_unmerged_one(tmp_path, out, name, sizes, settings):
    model = tiny(name, **sizes)
    model.save_pretrained(tmp_path / "base")
    expected = logits_of(trained(model, tmp_path / "lora", **settings))
    porting.port(tmp_path / "base", out, lora=tmp_path / "lora")
    torch.testing.assert_close(logits_of(load(out)), expected, atol=1e-4, rtol=0)


def test_a_lora_that_grew_the_vocabulary_applies_to_metas_files(tmp_path, out):
    model = tiny()
    as_meta(tmp_path / "base", model)
    model.resize_token_embeddings(99)
    expected = logits_of(trained(model, tmp_path / "lora", target_modules=["q_proj", "embed_tokens", "lm_head"]), 99)
    porting.port(tmp_path / "base", out, lora=tmp_path / "lora")
    torch.testing.assert_close(logits_of(load(out), 99), expected, atol=1e-4, rtol=0)


def test_an_adapter_inside_a_checkpoint_is_merged_and_counted(out):
    assert "6 of 21 tensors were changed by the overlay." in Case(CASES / "zero3-lora").port(out).notes
    notes = porting.inspect(CASES / "zero3-lora-adapter-only/source").notes
    assert any("Its base is the one that it records" in note for note in notes)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"use_next_years_trick": True},
    ],
)
def test_a_variant_that_the_sum_would_get_wrong_is_refused(case, out, setting):
    checkpoint = case("lora-rslora-patterns")
    edit_json(checkpoint.file("adapter_config.json"), **setting)
    with pytest.raises(porting.BadInput, match=next(iter(setting))):
        checkpoint.port(out)


@pytest.mark.parametrize("name", ["llava-15-lora", "llava-16-anyres", "llava-v1-delta", "kin-llava-siglip-flat"])
def test_llavas_processor_takes_an_image_and_a_prompt_through_generate(out, name):
    checkpoint = Case(CASES / name)
    checkpoint.port(out)
    processor = transformers.AutoProcessor.from_pretrained(out)
    images = [Image.open(checkpoint.folder / file) for file in checkpoint.record["images"]]
    inputs = processor(images=images, text=["<image>\nwhat is it?", "say <image>"], padding=True, return_tensors="pt")
    torch.testing.assert_close(inputs["pixel_values"], load_file(checkpoint.reference)["pixel_values"])
    generated = load(out).generate(**inputs, max_new_tokens=3, min_new_tokens=3, do_sample=False)
    assert generated.shape[1] == inputs["input_ids"].shape[1] + 3


@pytest.mark.parametrize("option", ["lora", "delta"])
def test_a_projector_alone_is_laid_on_its_base(tmp_path, out, option):
    folder, stage = CASES / "llava-15-lora", tmp_path / "stage-1"
    stage.mkdir()
    projector = torch.load(folder / "lora/non_lora_trainables.bin")
    torch.save({name.removeprefix("base_model.model."): t for name, t in projector.items()}, stage / "mm_projector.bin")
    shutil.copy(folder / "lora/config.json", stage)
    assert "this with --lora" in porting.inspect(stage).problems[0]
    report = porting.port(folder / "source", out, vision_tower=folder / "vision", **{option: stage})
    assert report.check("logits").status == "passed"
    assert torch.equal(
        weights(out)["multi_modal_projector.linear_2.weight"], projector["base_model.model.model.mm_projector.2.weight"]
    )
    assert read_json(out / "config.json")["image_token_index"] == 320


@pytest.mark.parametrize(
    "setting", [{"mm_projector_type": "mlp3x_gelu"}, {"mm_patch_merge_type": "flat"}, {"model_type": "llava_mpt"}]
)
def test_a_llava_that_transformers_cannot_hold_is_refused(case, out, setting):
    checkpoint = case("llava-16-anyres")
    edit_json(checkpoint.source / "config.json", **setting)
    with pytest.raises(porting.BadInput, match=next(iter(setting.values()))):
        checkpoint.port(out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reference_from_another_tools_rounded_sum_raises_no_false_alarm(out, dtype):
    checkpoint = Case(CASES / "delta-legacy-nonzip")
    assert checkpoint.port(out, dtype=dtype, reference=checkpoint.reference).check("reference").status == "passed"


def test_a_lora_in_transformers_names_is_not_laid_on_paddles_transposed_matrices(case, tmp_path, out):
    paddle = case("paddle-llama-unified-bf16")
    paddle.port(tmp_path / "plain")
    held = {name.replace("llama.", "model."): t for name, t in load_file(paddle.file("model-*")).items()}
    for file in paddle.source.glob("model*"):
        file.unlink()
    save_file(held, paddle.source / "model.safetensors", {"format": "np"})
    expected = logits_of(trained(load(tmp_path / "plain"), tmp_path / "lora", target_modules=["o_proj"]))
    paddle.port(out, lora=tmp_path / "lora", dtype="float32")
    torch.testing.assert_close(logits_of(load(out)), expected, atol=1e-4, rtol=0)
    with pytest.raises(porting.BadInput, match="base's names"):
        porting.merge(paddle.source, tmp_path / "merged", lora=tmp_path / "lora")


@pytest.mark.parametrize(
    ("name", "embedding"),
    [
        ("LlamaForCausalLM", "model.embed_tokens"),
        ("GemmaForCausalLM", "model.embed_tokens"),
        ("GPT2LMHeadModel", "transformer.wte"),
    ],
)
def test_merge_parts_a_tied_head_from_an_adapted_embedding(tmp_path, out, name, embedding):
    model = tiny(name, **TIED)
    model.save_pretrained(tmp_path / "base")
    if name != "LlamaForCausalLM":  # these tie by default, and older releases then leave the key out
        config = read_json(tmp_path / "base/config.json")
        config.pop("tie_word_embeddings", None)
        (tmp_path / "base/config.json").write_text(json.dumps(config))
    before = model.lm_head.weight.clone()
    trained(model, tmp_path / "lora", target_modules=[embedding.rpartition(".")[2]])
    report = porting.merge(tmp_path / "base", out, lora=tmp_path / "lora")
    assert torch.equal(weights(out)["lm_head.weight"], before)
    assert not torch.equal(weights(out)[f"{embedding}.weight"], before)
    assert "tie_word_embeddings false" in report.notes[-1]


def test_a_delta_brings_new_rows_and_tensors_of_its_own_as_final_values(out):
    folder = CASES / "llava-v1-delta"
    Case(folder).port(out)
    delta = {name: t for file in (folder / "delta").glob("*.bin") for name, t in torch.load(file).items()}
    assert torch.equal(weights(out)["language_model.lm_head.weight"][320:323], delta["lm_head.weight"][320:])
    assert torch.equal(weights(out)["multi_modal_projector.linear_1.bias"], delta["model.mm_projector.bias"])
