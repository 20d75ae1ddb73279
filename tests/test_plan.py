"""Accounting for tensors and config values."""

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import CASES, Case, edit_json, load, logits_of, read_json, tiny, weights

import porting


def source_of(folder, model, state=None):
    model.config.save_pretrained(folder)
    save_file({name: t.clone() for name, t in (state or model.state_dict()).items()}, folder / "model.safetensors")
    return folder


def test_all_problems_are_reported_at_once_and_nothing_is_written(tmp_path, out):
    model = tiny()
    state = model.state_dict() | {"v_head.weight": torch.ones(1, 32), "model.norm.weight": torch.ones(7)}
    del state["lm_head.weight"]
    with pytest.raises(porting.BadInput) as caught:
        porting.port(source_of(tmp_path / "source", model, state), out)
    shape, extra, missing = caught.value.problems
    assert "[7]" in shape and "v_head.weight" in extra and "needs lm_head.weight" in missing
    assert not list(tmp_path.glob("out*"))


def test_a_prefix_that_fits_nothing_is_the_first_cause_given(tmp_path):
    model = tiny()
    state = {name.replace("model.", "bert."): tensor for name, tensor in model.state_dict().items()}
    report = porting.inspect(source_of(tmp_path, model, state))
    assert "bert." in " ".join(report.notes + report.problems)


def test_inspect_reads_no_weights_and_gives_the_size_of_the_output(monkeypatch, out):
    from porting.tensors.stored import Stored

    checkpoint = Case(CASES / "paddle-ernie-moe-tp2-mtp")
    checkpoint.port(out)
    monkeypatch.setattr(Stored, "fill", None)
    plan = porting.inspect(checkpoint.source)
    assert "lm_head.weight" in plan.open
    assert plan.bytes - 120 * 48 * 2 == sum(tensor.nbytes for tensor in weights(out).values())
    assert "multi-token" in plan.dropped["ernie.mtp_linear_proj.0.weight"]


def test_shards_follow_the_limit_and_the_index_lists_every_tensor(out):
    checkpoint = Case(CASES / "megatron-qwen3-moe-dist")
    checkpoint.port(out, max_shard_size="40kb")
    index = read_json(out / "model.safetensors.index.json")
    assert index["weight_map"].keys() == weights(out).keys() and len(set(index["weight_map"].values())) == 4
    assert checkpoint.error(out) < 1e-4


@pytest.mark.parametrize("name", ["zero2-frozen-buffers", "paddle-ernie-moe-tp2-mtp"])
def test_a_cast_keeps_in_float32_what_the_architecture_keeps_so(out, name):
    Case(CASES / name).port(out, dtype="bf16")
    wide = {name.split(".")[-1] for name, tensor in weights(out).items() if tensor.dtype == torch.float32}
    assert "e_score_correction_bias" in wide and weights(out)["model.norm.weight"].dtype == torch.bfloat16
    assert read_json(out / "config.json")["dtype"] == "bfloat16"


def test_by_default_the_masters_are_kept_and_the_config_says_so(out):
    porting.port(CASES / "zero3-release-0.14/source", out)
    assert {tensor.dtype for tensor in weights(out).values()} == {torch.float32, torch.bfloat16}
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


def test_a_tied_config_over_a_different_head_is_untied(tmp_path, out):
    model = tiny()
    source = source_of(tmp_path / "source", model)
    edit_json(source / "config.json", tie_word_embeddings=True)
    with pytest.raises(porting.BadInput, match="would lose"):
        porting.port(source, out, set={"tie_word_embeddings": True})
    assert "untied" in porting.port(source, out).notes[0]
    assert not read_json(out / "config.json")["tie_word_embeddings"]
    assert torch.equal(logits_of(load(out)), logits_of(model))


@pytest.mark.parametrize("name", ["zero3-subgroups", "meta-tied"])
def test_a_set_rope_theta_is_in_force_under_both_spellings(out, name):
    report = Case(CASES / name).port(out, set={"rope_theta": 77.0})
    assert load(out).config.rope_parameters["rope_theta"] == read_json(out / "config.json")["rope_theta"] == 77
    assert report.config["rope_theta"].origin == "given"


@pytest.mark.parametrize(
    ("name", "options", "advice"),
    [
        ("zero3-subgroups", {"set": {"rope_teta": 1}}, "Did you mean rope_theta"),
        ("meta-tied", {"set": {"mindformers_version": "1.6"}}, "neither the model's config nor the map"),
        ("llava-16-anyres", {"set": {"rope_theta": 1}}, "Did you mean text_config.rope_theta"),
        ("meta-tied", {"set": {"rms_norm_eps": "small"}}, "rms_norm_eps"),
        ("meta-tied", {"drop": ["nothing.*"]}, "matches no tensor"),
        ("zero3-subgroups", {"config": None}, "--config"),
    ],
)
def test_a_mistaken_option_is_refused(out, name, options, advice):
    with pytest.raises(porting.BadInput, match=advice):
        Case(CASES / name).port(out, **options)


def test_a_given_config_wins_and_the_report_says_so(tmp_path, out):
    checkpoint = Case(CASES / "meta-llama2-mp2")
    checkpoint.port(tmp_path / "first")
    edit_json(tmp_path / "first/config.json", rms_norm_eps=0.5, eos_token_id=7)
    report = checkpoint.port(out, config=tmp_path / "first/config.json")
    assert "rms_norm_eps is 0.5 from --config, where the source has 0.001." in report.notes
    assert (
        read_json(out / "generation_config.json")["eos_token_id"] == read_json(out / "config.json")["eos_token_id"] == 7
    )


def test_a_config_without_a_class_gets_the_one_that_fits(tmp_path, out):
    source = source_of(tmp_path / "source", tiny("LlamaForSequenceClassification", pad_token_id=0))
    edit_json(source / "config.json", architectures=None)
    assert porting.port(source, out).architecture == "LlamaForSequenceClassification"


def test_the_sources_tokenizer_wins_over_one_beside_a_given_config(tmp_path, out):
    folder = CASES / "delta-vicuna-v0-pad"
    porting.port(folder / "source", tmp_path / "base")
    porting.port(folder / "source", out, delta=folder / "delta", config=tmp_path / "base", set={"vocab_size": 321})
    assert transformers.AutoTokenizer.from_pretrained(out).pad_token == "[PAD]"
