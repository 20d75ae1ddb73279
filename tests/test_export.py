"""Exports, read with torch and pickle alone, against the files that the real frameworks wrote."""

import errno
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import CASES, Case, contents, downloaded, read_json, rewrite, same_weights, tiny, trained, weights

import porting
from porting.containers import read_file
from porting.storage import LocalFile


def flat(value, at=""):
    if isinstance(value, dict):
        return {name: t for key, inner in value.items() for name, t in flat(inner, f"{at}/{key}").items()}
    if isinstance(value, np.ndarray) and value.dtype == np.uint16:
        return {at: torch.tensor(value.view(np.int16)).view(torch.bfloat16)}
    value = torch.tensor(value) if isinstance(value, np.ndarray) else value
    return {at: value} if isinstance(value, torch.Tensor) and value.is_floating_point() else {}


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return (lambda *_: None) if module.startswith("megatron") else super().find_class(module, name)


class Lenient:
    Unpickler = Unpickler


def stored(path):
    if path.name == ".metadata":
        entries = dcp.FileSystemReader(path.parent).read_metadata().state_dict_metadata
        state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
        dcp.load(state, checkpoint_id=path.parent, no_dist=True)
        return flat(state)
    if path.suffix == ".ckpt":
        return flat({name: tensor.read() for name, tensor in read_file(LocalFile.at(path)).items()})
    if path.suffix == ".pdparams":
        return flat(pickle.loads(path.read_bytes()))
    return flat(torch.load(path, weights_only=False, pickle_module=Lenient))


def weight_files(folder):
    patterns = ("*.pth", "mp_rank*/*.pt", "mp_rank*.pt", "*.pdparams", ".metadata", "model.ckpt", "checkpoint*.ckpt")
    return sorted(path for pattern in patterns for path in folder.rglob(pattern))


@pytest.fixture
def model(tmp_path):
    tiny(num_hidden_layers=4).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "name",
    [
        "meta-llama2-mp2",
        "meta-replicated-kv-mp4",
        "megatron-virtual-pipeline",
        "megatron-qwen3-tied",
        "megatron-qwen3-moe-dist",
        "stack-bridge-glm45-moe",
        "mindspore-llama-ranks-dp2-tp2-pp2",
        "mindspore-llama-concat-stacked-fp16",
        "paddle-qwen2-fused-tp2",
        "codegeex-tp2",
    ],
)
def test_like_gives_the_templates_files_with_the_sources_values(name, tmp_path, out):
    case = Case(CASES / name)
    case.port(tmp_path / "model", verify=False)
    rewrite(tmp_path / "model", lambda _, tensor: 2 * tensor)
    report = porting.export(tmp_path / "model", out, like=case.source, **case.options)
    assert report.check("logits").status == "passed" and weight_files(case.source)
    for path in weight_files(case.source):
        theirs, ours = stored(path), stored(out / path.relative_to(case.source))
        for key in (key for key in theirs if "freqs" not in key):
            assert ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], 2 * theirs[key]), key


@pytest.mark.parametrize(
    "name, to, ranks",
    [
        ("meta-llama3-mp2", "meta", {"tensor_parallel": 2}),
        ("megatron-llama-tp2-pp2", "megatron", {"tensor_parallel": 2, "pipeline_parallel": 2}),
        ("megatron-qwen3-tied", "megatron", {"pipeline_parallel": 2}),
        (
            "megatron-te-names-tp2",
            "megatron",
            {"tensor_parallel": 2, "set": {"transformer_impl": "transformer_engine"}},
        ),
        ("stack-megatron-qwen2-moe-ep2", "megatron", {"expert_parallel": 2}),
        ("stack-megatron-gpt2-tp2", "megatron", {"tensor_parallel": 2}),
        ("megatron-qwen3-moe-dist", "megatron-dist", {}),
        ("stack-megatron-deepseek-v3-dist", "megatron-dist", {"set": {"transformer_impl": "transformer_engine"}}),
        ("mindspore-llama-sliced", "mindspore", {}),
        ("paddle-llama-fortran-arrays", "paddle", {}),
    ],
)
def test_to_gives_the_tensors_that_the_framework_wrote(name, to, ranks, out):
    """But for Megatron's vocabulary, which the cases pad by a smaller step."""
    source = Case(CASES / name).source
    porting.export(source, out, to=to, **ranks)
    assert weight_files(source)
    for theirs, ours in zip(map(stored, weight_files(source)), map(stored, weight_files(out)), strict=True):
        assert ours.keys() == theirs.keys()
        for key in (key for key in ours if "word_embeddings" not in key and "output_layer" not in key):
            assert torch.equal(ours[key].float(), theirs[key].float()), key


@pytest.mark.parametrize("to", ["meta", "megatron", "megatron-dist", "mindspore", "paddle"])
def test_an_export_is_read_back_bit_for_bit(to, model, tmp_path, out):
    porting.export(model, out, to=to, tensor_parallel=2, pipeline_parallel=1 if to == "meta" else 2)
    porting.port(out, tmp_path / "back", reference=model)
    assert same_weights(weights(tmp_path / "back"), weights(model))
    assert porting.Report.load(out).check("logits").status == "passed"


@pytest.mark.slow
def test_a_trained_model_goes_to_three_megatron_ranks_and_back(tmp_path, out):
    source = downloaded("HuggingFaceTB/SmolLM2-135M")
    porting.export(source, out, to="megatron", tensor_parallel=3)
    porting.port(out, tmp_path / "back")
    assert same_weights(weights(tmp_path / "back"), weights(source))


def test_megatron_gets_a_padded_vocabulary_and_sound_archives(model, out):
    report = porting.export(model, out, to="megatron", tensor_parallel=2)
    first = out / "release/mp_rank_00/model_optim_rng.pt"
    saved = torch.load(first, weights_only=False, mmap=True)
    assert saved["args"].padded_vocab_size == 256 and len(saved["model"]["output_layer.weight"]) == 128
    assert "--num-query-groups 2" in report.notes[-1] and "--disable-bias-linear" in report.notes[-1]
    assert zipfile.ZipFile(first).testzip() is None


def test_a_mindspore_strategy_names_its_stage_in_an_operator(model, out):
    """`merge_pipeline_strategys` refuses a file without one."""
    porting.export(model, out, to="mindspore", pipeline_parallel=2)
    assert b"Default/stage\x12\x02\x08\x01" in (out / "strategy/ckpt_strategy_rank_1.ckpt").read_bytes()


def test_an_optimizer_is_left_out(tmp_path, out):
    source = Case(CASES / "mindspore-llama-training-crc").source
    porting.export(source, out, like=source)
    (path,) = out.glob("*.ckpt")
    assert all(name.startswith(("/model.", "/lm_head")) for name in stored(path))


def test_an_adapter_is_merged_on_the_way(model, tmp_path, out):
    merged = trained(tiny(num_hidden_layers=4), tmp_path / "lora", target_modules=["v_proj"]).merge_and_unload()
    porting.export(model, out, to="meta", lora=tmp_path / "lora")
    exported = stored(out / "consolidated.00.pth")["/layers.1.attention.wv.weight"]
    torch.testing.assert_close(exported, merged.model.layers[1].self_attn.v_proj.weight.data)


@pytest.mark.parametrize(
    "architecture, changes, options, message",
    [
        ("Llama", {}, {"to": "megatron", "tensor_parallel": 3}, "nearest that works is --tensor-parallel 2"),
        ("Llama", {}, {"to": "meta", "pipeline_parallel": 2}, "nearest that works is --pipeline-parallel 1"),
        ("Llama", {}, {"to": "megatron", "expert_parallel": 2}, "nearest that works is --expert-parallel 1"),
        ("Qwen3", {}, {"to": "meta"}, "Qwen3ForCausalLM.*--to megatron"),
        ("Gemma", {}, {"to": "paddle"}, "No other format"),
        ("Llama", {"head_dim": 16}, {"to": "meta"}, "head_dim"),
        ("Llama", {"attention_bias": True}, {"to": "paddle"}, "attention_bias"),
        ("Llama", {"hidden_act": "gelu"}, {"to": "mindspore"}, "hidden_act is gelu"),
        ("Mistral", {"sliding_window": 10}, {"to": "megatron"}, "sliding_window is 10.*--to meta"),
        ("Llama", {}, {"like": CASES / "meta-llama3-mp2/source"}, "hidden_size is 32 in SOURCE, and would be 64"),
        ("Llama", {}, {"like": CASES / "zero3-gpt2/source"}, "a template must be"),
        ("Llama", {}, {"to": "megatorn"}, "megatron"),
        ("Llama", {}, {}, "either --like"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(architecture, changes, options, message, tmp_path, out):
    tiny(f"{architecture}ForCausalLM", **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(porting.BadInput, match=message):
        porting.export(tmp_path / "model", out, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("victim", ["linear_qkv", "linear_proj", "local_experts.3.linear_fc2", "word_embeddings"])
def test_a_rank_that_is_written_wrongly_fails_the_check(victim, monkeypatch, tmp_path, out):
    from porting.writer import filling

    fill = filling.fill_checked

    def miswrite(name, tensor, start, block, scan):
        fill(name, tensor, start, block, scan)
        if victim in name and "mp_rank_00" in name:
            block.mul_(1.1)

    monkeypatch.setattr(filling, "fill_checked", miswrite)
    tiny("MixtralForCausalLM", num_local_experts=8).save_pretrained(tmp_path / "model")
    with pytest.raises(porting.CheckFailed, match="logits"):
        porting.export(tmp_path / "model", out, to="megatron", tensor_parallel=2)
    assert not out.exists()


def test_a_wrong_rule_fails_although_it_would_come_back_unchanged(monkeypatch, model, out):
    monkeypatch.setattr(porting.rules.RopePairs, "__call__", lambda self, tensors, facts: tensors)
    with pytest.raises(porting.CheckFailed, match="logits"):
        porting.export(model, out, to="meta")


def test_an_export_resumes_after_a_full_disk(monkeypatch, model, tmp_path, out):
    write, calls = os.pwrite, iter(range(40))

    def pwrite(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(porting.EnvironmentFailure):
        patch.setattr(os, "pwrite", pwrite)
        porting.export(model, out, to="megatron", tensor_parallel=2)
    assert not out.exists()
    assert porting.export(model, out, to="megatron", tensor_parallel=2).resumed_shards
    porting.export(model, tmp_path / "at-once", to="megatron", tensor_parallel=2)
    assert contents(out / "release") == contents(tmp_path / "at-once/release")


def test_overwrite_removes_further_ranks_and_nothing_else(model, out):
    porting.export(model, out, to="meta", tensor_parallel=2)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(porting.BadInput, match="--overwrite"):
        porting.export(model, out, to="meta")
    porting.export(model, out, to="meta", overwrite=True)
    assert [path.name for path in weight_files(out)] == ["consolidated.00.pth"] and (out / "notes.txt").exists()


def test_a_template_is_never_overwritten(case):
    source = case("meta-tied").source
    before = contents(source)
    with pytest.raises(porting.BadInput):
        porting.export(CASES / "meta-tied/source", source, like=source, overwrite=True)
    assert contents(source) == before


def test_a_narrower_dtype_is_noted_and_checked(cli, model, out):
    status, said, _ = cli("export", model, out, "--to", "paddle", "--dtype", "bf16")
    assert status == 0 and "rounded to bfloat16" in said and "from_pretrained" in said
    assert read_json(out / "config.json")["dtype"] == "bfloat16"
    assert torch.equal(
        stored(out / "model_state.pdparams")["/lm_head.weight"], weights(model)["lm_head.weight"].T.bfloat16()
    )


def test_merge_writes_a_pdparams_file(tmp_path):
    source = Case(CASES / "paddle-ernie-moe-tp2-mtp").source
    porting.merge(source, tmp_path / "whole.pdparams"), porting.merge(source, tmp_path / "whole")
    expected = {f"/{name}": tensor for name, tensor in weights(tmp_path / "whole").items()}
    assert same_weights(stored(tmp_path / "whole.pdparams"), expected)


def test_a_sum_that_is_rounded_raises_no_false_alarm(tmp_path, out):
    for seed, name in enumerate(("base", "delta")):
        tiny(seed=seed).bfloat16().save_pretrained(tmp_path / name)
    report = porting.export(tmp_path / "base", out, delta=tmp_path / "delta", to="meta")
    assert report.check("logits").status == "passed"


LLAMA_3_2 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_2 |= {"original_max_position_embeddings": 8192}


@pytest.mark.parametrize("scaling", [LLAMA_3_2, {"rope_type": "linear", "factor": 4.0}])
def test_a_rope_factor_that_megatron_would_ignore_must_be_confirmed(scaling, tmp_path, out):
    source, factor = tmp_path / "model", int(scaling["factor"])
    tiny(rope_parameters=scaling | {"rope_theta": 1e4}, max_position_embeddings=16384).save_pretrained(source)
    with pytest.raises(porting.BadInput, match=f"wrong model.* --set rope_factor={factor}"):
        porting.export(source, out, to="megatron")
    with pytest.raises(porting.BadInput, match=f"SOURCE's factor, which is {factor}"):
        porting.export(source, out, to="megatron", set={"rope_factor": 8})
    assert not out.exists()
    assert porting.export(source, out, to="megatron", set={"rope_factor": factor}).logits_were_compared
    assert porting.port(out, tmp_path / "back", reference=source).ok


def test_a_rope_factor_that_metas_code_would_ignore_is_refused(tmp_path, out):
    tiny(rope_parameters=LLAMA_3_2 | {"rope_theta": 1e4}, max_position_embeddings=16384).save_pretrained(tmp_path / "m")
    with pytest.raises(porting.BadInput, match="scales RoPE by 32.* llama-models applies 8"):
        porting.export(tmp_path / "m", out, to="meta")
    assert not out.exists()


class Call:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize("to", ["megatron", "megatron-dist"])
def test_a_templates_calls_do_not_pass_into_the_export(to, model, tmp_path, out):
    template = tmp_path / "template"
    porting.export(model, template, to=to)
    (template / "port_report.json").unlink()
    file = next(template.rglob("*.pt"))
    torch.save(torch.load(file, weights_only=False) | {"rng_state": [Call()]}, file)
    with pytest.raises(porting.BadInput, match=f"{file.name}: loading it would run posix.getcwd"):
        porting.export(model, out, like=template)
    assert not out.exists()
    assert porting.export(model, out, like=template, trust_remote_code=True).ok


def test_a_distributed_export_has_the_five_properties_that_older_torch_unpacks(monkeypatch, model, out):
    porting.export(model, out, to="megatron-dist", verify=False)
    lengths = set()
    monkeypatch.setattr(dcp.metadata.TensorProperties, "__setstate__", lambda _, state: lengths.add(len(state)))
    pickle.loads(next(out.rglob(".metadata")).read_bytes())
    assert lengths == {5}


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_missing_tokenizer_is_named_since_the_load_line_needs_one(tmp_path, out, has_tokenizer):
    tiny(vocab_size=1024).save_pretrained(tmp_path / "source")
    options = {"tokenizer": Case(CASES / "meta-llama2-mp2").file("tokenizer.model")} if has_tokenizer else {}
    report = porting.export(tmp_path / "source", out, to="megatron", **options)
    assert (out / "tokenizer.json").exists() == has_tokenizer
    assert any("no tokenizer" in note for note in report.notes) != has_tokenizer
