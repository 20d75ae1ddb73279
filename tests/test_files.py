"""Every file of an input is used, carried into the output, left behind for a reason, or stops the run."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import (
    CASES,
    Case,
    contents,
    edit_json,
    edit_torch,
    load,
    logits_of,
    read_json,
    refused,
    same_weights,
    tiny,
    trained,
    weights,
    write_meta,
    write_mindformers,
)

import porting


def fates(report):
    return {entry.name if entry.role == "source" else f"{entry.role}: {entry.name}": entry for entry in report.files}


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


@pytest.fixture
def source(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize(
    "name", ["zero3-gpt2", "llava-15-lora", "mindspore-llama-ranks-dp2-tp2-pp2", "zero2-universal"]
)
def test_the_report_lists_every_file(out, name):
    checkpoint = Case(CASES / name)
    report = checkpoint.port(out)
    listed = {entry.name for entry in report.files if entry.role == "source"}
    assert listed == set(contents(checkpoint.source))
    assert all(bool(entry.reason) == (entry.fate == "left behind") for entry in report.files)
    assert porting.Report.load(out).files == report.files


def test_what_a_trainer_leaves_stops_nobody(source, cli, out):
    state = {"state": {0: {"exp_avg": torch.ones(4, 4)}}}
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_3.pth", "training_args.bin", "my_adam.pt"):
        torch.save(state, source / name)
    torch.save({"features": torch.ones(4, 4)}, source / "cached.pt")
    (source / "runs/today").mkdir(parents=True)
    for name in ("runs/today/events.out.tfevents.1", "train.py", "model.onnx", "pytorch_model.bin"):
        (source / name).write_text("version https://git-lfs.github.com/spec/v1")
    (source / ".git").mkdir()
    listed = fates(porting.port(source, out))
    assert (
        listed["optimizer.pt"].reason == "training state"
        and listed["runs/today/events.out.tfevents.1"].reason == "a log"
    )
    assert {name for name, entry in listed.items() if entry.fate == "used"} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    assert ".git/" in listed and "train.py - a script" in cli("inspect", source)[1]


def test_an_adapter_beside_its_base_stops_the_run_until_the_user_chooses(source, tmp_path, out):
    base = weights(source)
    expected = logits_of(trained(tiny(), source, target_modules=["q_proj"]))
    with pytest.raises(porting.BadInput, match="adapter_model.safetensors lies beside.*--lora.*--drop"):
        porting.port(source, out)
    porting.port(source, out, lora=source)
    torch.testing.assert_close(logits_of(load(out)), expected, atol=1e-4, rtol=0)
    report = porting.port(source, tmp_path / "base", drop=["adapter_model.*"])
    assert (
        same_weights(weights(tmp_path / "base"), base) and fates(report)["adapter_model.safetensors"].reason == "--drop"
    )


@pytest.mark.parametrize("job", [porting.port, porting.merge])
@pytest.mark.parametrize("name", ["pytorch_model.bin", "ema.pt", "hf_model_0001_0.pt"])
def test_a_second_checkpoint_in_the_folder_stops_the_run(source, out, job, name):
    state = weights(source)
    state["model.layers.1.mlp.up_proj.weight"][7, 7] += 0.01
    torch.save(state, source / name)
    with pytest.raises(porting.BadInput, match=f"other weights in {name}"):
        job(source, out)
    job(source / name, out)
    assert same_weights(weights(out), state)


def test_a_head_in_a_file_of_its_own_stops_the_run(source, out):
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, source / "value_head.safetensors")
    with pytest.raises(porting.BadInput, match="value_head.safetensors"):
        porting.port(source, out)
    assert porting.port(source, out, drop=["v_head.*"]).ok


def test_copies_in_other_formats_stop_nobody(source, tmp_path, out):
    model = tiny()
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    save_file({name: t.half() for name, t in weights(source).items()}, source / "model.fp16.safetensors")
    write_meta(tmp_path / "meta", model.bfloat16().state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, 2)
    shutil.copytree(tmp_path / "meta", source, dirs_exist_ok=True)
    listed = fates(porting.port(source, out))
    assert all(
        "a copy" in listed[name].reason
        for name in ("pytorch_model.bin", "model.fp16.safetensors", "consolidated.01.pth")
    )


def test_a_tuned_file_beside_metas_base_stops_the_run(case, out):
    checkpoint = case("meta-tied")
    shutil.copy(checkpoint.file("*.pth"), tuned := checkpoint.source / "meta_model_0.pt")
    edit_torch(tuned, lambda saved: saved["layers.0.attention.wv.weight"].mul_(1.1))
    assert "meta_model_0.pt" in refused(checkpoint, out)


@pytest.mark.parametrize("records_step", [True, False])
def test_an_export_older_than_the_last_step_stops_the_run(source, out, records_step):
    if records_step:
        (source / "trainer_state.json").write_text('{"global_step": 2}')
    else:
        age(source)
    tiny().save_pretrained(source / "checkpoint-2")
    assert porting.port(source, out).ok
    (latest := tiny(seed=1)).save_pretrained(source / "checkpoint-10")
    (source / "checkpoint-12").mkdir()
    with pytest.raises(porting.BadInput, match="older than the run's last step.*--tag checkpoint-10"):
        porting.port(source, out, overwrite=True)
    porting.port(source, out, overwrite=True, tag="checkpoint-10")
    assert same_weights(weights(out), latest.state_dict())


def test_the_final_export_of_a_run_is_its_model(source, out):
    tiny(seed=1).save_pretrained(source / "checkpoint-10")
    age(source / "checkpoint-10")
    report = porting.port(source, out)
    assert same_weights(weights(out), weights(source))
    assert "another checkpoint" in fates(report)["checkpoint-10/model.safetensors"].reason


def test_an_export_above_a_marked_step_is_its_copy_or_older_or_stops_the_run(case, tmp_path, out):
    checkpoint = case("zero3-gpt2")
    porting.port(checkpoint.source, tmp_path / "export", dtype="bf16")
    export = shutil.copy(tmp_path / "export/model.safetensors", checkpoint.source)
    assert "a copy" in fates(checkpoint.port(out))["model.safetensors"].reason
    save_file({name: t + 1 for name, t in load_file(export).items()}, export)
    assert "--tag global_step1" in refused(checkpoint, tmp_path / "other")
    assert checkpoint.port(out, overwrite=True, tag="global_step1").ok
    os.utime(export, (1e9, 1e9))
    checkpoint.port(out, overwrite=True)
    assert checkpoint.error(out) < 1e-4


def test_unknown_weights_beside_an_adapter_stop_the_run(case, out):
    checkpoint = case("quiet-lora-trainable-params-file")
    checkpoint.file("trainable_params.bin").rename(checkpoint.folder / "lora/extra_layers.bin")
    assert "extra_layers.bin" in refused(checkpoint, out)


def test_an_adapters_own_config_is_applied(source, tmp_path, out):
    longer = tiny(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    longer.config.save_pretrained(tmp_path / "lora")
    expected = logits_of(trained(longer, tmp_path / "lora", target_modules=["q_proj"]))
    report = porting.port(source, out, lora=tmp_path / "lora")
    torch.testing.assert_close(logits_of(load(out)), expected, atol=1e-4, rtol=0)
    assert any("differs from the base's in rope_parameters" in note for note in report.notes)
    edit_json(tmp_path / "lora/config.json", model_type="gemma")
    assert "gemma" in porting.inspect(source, lora=tmp_path / "lora").problems[0]


def test_a_runs_frozen_base_is_left_out_only_if_it_is_the_source(tmp_path, out):
    run, base = Case(CASES / "zero3-lora"), tmp_path / "base"
    porting.merge(run.source, base, drop=["*.lora_*"])
    plain = {name.removeprefix("base_model.model.").replace("base_layer.", ""): t for name, t in weights(base).items()}
    save_file(plain, base / "model.safetensors")
    shutil.copy(run.file("config/config.json"), base)
    porting.port(base, out, lora=run.source, dtype="float32")
    assert run.error(out) < 1e-4
    plain["model.norm.weight"][3] += 1
    save_file(plain, base / "model.safetensors")
    with pytest.raises(porting.BadInput, match="does not have its model.norm.weight"):
        porting.port(base, out, lora=run.source, overwrite=True)


def test_a_trained_tower_is_kept_even_where_no_setting_says_so(case, out):
    checkpoint = case("quiet-llava-tower-tunable-parts")
    edit_json(checkpoint.source / "config.json", mm_tunable_parts="mm_language_model")
    checkpoint.port(out)
    assert checkpoint.error(out) < 1e-4


def test_a_frozen_tower_gives_way_to_the_unrounded_original(case, out):
    checkpoint = case("quiet-llava-tower-tunable-parts")
    edit_json(checkpoint.source / "config.json", mm_tunable_parts="mm_language_model")
    original, held = load_file(checkpoint.file("vision/model.safetensors")), weights(checkpoint.source)
    for name, tensor in held.items():
        if "vision_tower" in name and tensor.is_floating_point():
            held[name] = original[name.rpartition("vision_tower.")[2]].bfloat16().half()
    save_file(held, checkpoint.source / "model.safetensors")
    assert any("frozen copy" in reason for reason in checkpoint.port(out).dropped.values())
    name = "vision_model.encoder.layers.0.mlp.fc1.weight"
    assert torch.equal(weights(out)[f"vision_tower.{name}"], original[name])


@pytest.mark.parametrize("name", ["score.weight", "soft_prompt", "model.layers.0.key_cache.weight"])
def test_a_drop_takes_no_more_than_it_names(tmp_path, name, monkeypatch):
    import support

    model, write = tiny(), support.write_mindspore
    monkeypatch.setattr(support, "write_mindspore", lambda path, held: write(path, held | {name: torch.ones(2, 32)}))
    write_mindformers(tmp_path / "source", model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, "pairs")
    assert list(porting.inspect(tmp_path / "source").unmatched_source) == [name]


def test_each_inputs_licence_comes_along(case, out):
    checkpoint = case("lora-rslora-patterns")
    for name in ("LICENSE", "NOTICE.txt", "USE_POLICY.md", "MODEL_LICENSE"):
        (checkpoint.source / name).write_text(f"the base's {name}")
    (checkpoint.folder / "lora/LICENSE").write_text("the adapter's")
    (checkpoint.folder / "lora/NOTICE.txt").write_text("the base's NOTICE.txt")
    report = checkpoint.port(out)
    texts = {name: text for name, text in contents(out).items() if text.startswith(b"the ")}
    assert texts.keys() == {"LICENSE", "LICENSE-lora", "NOTICE.txt", "USE_POLICY.md", "MODEL_LICENSE"}
    assert texts["LICENSE-lora"] == b"the adapter's" and fates(report)["lora: LICENSE"].fate == "carried"


def test_the_tokenizers_own_files_come_along(tmp_path, out):
    Case(CASES / "meta-llama2-mp2").port(out)
    assert (out / "tokenizer.model").read_bytes() == (CASES / "meta-llama2-mp2/source/tokenizer.model").read_bytes()
    Case(CASES / "meta-llama3-mp2").port(tmp_path / "tiktoken")
    assert not (tmp_path / "tiktoken/tokenizer.model").exists()


def test_whispers_normaliser_comes_along(tmp_path, out):
    sizes = {"vocab_size": 8, "d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "begin_suppress_tokens": None}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **ids)).save_pretrained(
        tmp_path / "a"
    )
    transformers.WhisperTokenizer(vocab={"<|endoftext|>": 0, "a": 1}, merges=[]).save_pretrained(tmp_path / "a")
    (tmp_path / "a/normalizer.json").write_text('{"colour": "color"}')
    porting.port(tmp_path / "a", out)
    assert transformers.AutoTokenizer.from_pretrained(out).normalize("The colour") == "the color"


def test_a_sentence_transformer_keeps_its_other_modules(tmp_path, out):
    source = tmp_path / "source"
    tiny("BertModel").save_pretrained(source)
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    names = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/config.json"]
    for name in names:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(json.dumps(modules if name == "modules.json" else {}))
    save_file({"linear.weight": torch.randn(8, 32)}, source / "2_Dense/model.safetensors")
    porting.port(source, out)
    assert all(contents(out)[name] == contents(source)[name] for name in [*names, "2_Dense/model.safetensors"])
    for module in ({"path": "../x", "type": modules[1]["type"]}, {"path": "1_Pooling", "type": "custom_st.Pooling"}):
        (source / "modules.json").write_text(json.dumps([module]))
        assert porting.inspect(source).problems
    assert porting.inspect(source, drop=["modules.json"]).ok and read_json(out / "modules.json") == modules
