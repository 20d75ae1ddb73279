"""Dequantising, against each kind's own library. scripts/record_dequantised wrote the samples."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    CASES,
    ROOT,
    Case,
    assert_any_block_equals,
    edit_json,
    load,
    logits_of,
    read_json,
    refused,
    tiny,
    weights,
    write_meta,
)

import porting
from porting.inputs import open_inputs
from porting.options import Options

SAMPLES = ROOT / "tests/dequantised.safetensors"
CONFIGS = json.loads(safe_open(SAMPLES, "pt").metadata()["configs"])
UP = "model.layers.0.mlp.up_proj."


def sample(name, folder, without="", added=None, **changes):
    """A folder with one quantised weight, and the library's values for it."""
    held = load_file(SAMPLES)
    parts = {key: part for key, part in held.items() if key.startswith(f"{name}.") and key != f"{name}.{without}"}
    folder.mkdir(exist_ok=True)
    save_file(parts | {f"{name}.{key}": part for key, part in (added or {}).items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[name] | changes}))
    return held[f"expected/{name}"]


def lazy_weight(folder):
    (tensor,) = open_inputs(folder, Options(), names_stay=True).base.tensors.values()
    return tensor


@pytest.mark.parametrize("name", CONFIGS)
def test_any_block_equals_the_librarys(tmp_path, name):
    expected = sample(name, tmp_path)
    assert_any_block_equals(lazy_weight(tmp_path), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("codes", [range(256), [*range(0x7F), *range(0x80, 0xFF)]], ids=["all", "no NaN"])
def test_every_fp8_code_is_what_torch_makes_of_it(tmp_path, dtype, codes):
    codes = torch.tensor([list(codes)]).byte().view(dtype)
    sample("fp8-one-scale", tmp_path, added={"weight": codes, "weight_scale_inv": torch.tensor(1.0)})
    torch.testing.assert_close(lazy_weight(tmp_path).read(), codes.float(), rtol=0, atol=0, equal_nan=True)


def test_exponents_may_be_stored_as_bytes(tmp_path):
    exponents = load_file(SAMPLES)["fp8-powers-of-two.weight_scale_inv"].view(torch.uint8)
    expected = sample("fp8-powers-of-two", tmp_path, "weight_scale_inv", {"scale": exponents})
    assert torch.equal(lazy_weight(tmp_path).read(), expected)


def test_each_column_of_compressed_tensors_may_name_its_group(tmp_path):
    """No current release writes this. Columns that swap their groups swap their scales too."""
    name, groups = "ct-int8-packed", (torch.arange(32) < 16).int()
    in_order = sample(name, tmp_path, added={"weight_g_idx": groups})
    scales = load_file(SAMPLES)[f"{name}.weight_scale"]
    codes = (in_order / scales[:, 1 - groups.long()]).round()
    assert_any_block_equals(lazy_weight(tmp_path), codes * scales[:, groups.long()])


def test_each_layer_follows_its_own_group_of_settings(tmp_path):
    own, other = (CONFIGS[name]["config_groups"]["0"] for name in ("ct-int2", "ct-int8-packed"))
    groups = {"all": other, "some": own | {"targets": ["re:ct-int.$"]}}
    expected = sample("ct-int2", tmp_path, config_groups=groups, format="mixed-precision")
    assert torch.equal(lazy_weight(tmp_path).read(), expected)


def parts_of(name):
    return [key.removeprefix(f"{name}.") for key in safe_open(SAMPLES, "pt").keys() if key.startswith(f"{name}.")]  # noqa: SIM118


@pytest.mark.parametrize("name", CONFIGS)
def test_a_missing_part_is_refused_by_name(tmp_path, out, name):
    for part in set(parts_of(name)) - {"weight_format"}:
        sample(name, tmp_path / "source", without=part)
        with pytest.raises(porting.BadInput, match=rf"{name}\."):
            porting.merge(tmp_path / "source", out)


FLOAT_4 = {"0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 4, "strategy": "group"}}}


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("fp8-short-tiles", {"weight_block_size": [16, 16]}, "tiles of"),
        ("fp8-short-tiles", {"weight_block_size": None}, "tiles of"),
        ("fp8-short-tiles", {"quant_method": None}, "no config says how"),
        ("fp8-short-tiles", {"quant_method": "modelopt"}, "modelopt"),
        ("fp8-short-tiles", {"quant_method": "awq"}, "codes without their scale"),
        ("fp8-one-scale", {"added": {"weight": torch.ones(9, 11).char()}}, "int8"),
        ("fp8-one-scale", {"added": {"weight": torch.ones(9, 11)}}, "weight_scale_inv"),
        ("llm-int8", {"added": {"weight_format": torch.tensor(2).byte()}}, "weight_format"),
        ("gptq-v2", {"bits": 3}, "bits = 3"),
        ("gptq-v2", {"bits": 8}, "cannot be dequantised"),
        ("gptq-v2", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-v2", {"added": {"g_idx": torch.full((48,), 3).int()}}, "g_idx"),
        ("gptq-v2", {"added": {"weight": torch.ones(16, 48)}}, "and codes for it"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"zero_point": False}, "zero_point"),
        ("awq", {"group_size": 32}, "tiles of"),
        ("ct-int2", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("ct-int2", {"config_groups": FLOAT_4}, "num_bits"),
        ("ct-int2", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct-int2", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("ct-fp8-tensor", {"quantization_status": "frozen", "added": {"weight": torch.ones(9, 20)}}, "frozen"),
    ],
)
def test_what_is_not_handled_exactly_is_refused(tmp_path, out, name, changes, word):
    sample(name, tmp_path / "source", **changes)
    with pytest.raises(porting.BadInput, match=word):
        porting.merge(tmp_path / "source", out)
    assert not out.exists()


def test_a_quantised_part_can_be_dropped_unread(tmp_path, out):
    tiny().save_pretrained(source := tmp_path / "source")
    odd = {"draft.qweight": torch.ones(2, 2).int(), "draft.qzeros": torch.ones(1).int()}
    save_file(weights(source) | odd, source / "model.safetensors")
    assert porting.port(source, out, drop="draft.*").dropped.keys() == odd.keys()


@pytest.mark.parametrize(
    "name", ["quant-fp8-deepseek-v3", "quant-gptq-desc-act", "quant-mxfp4-gpt-oss", "quant-gguf-qwen2-q4km"]
)
def test_the_default_is_one_rounding_and_a_plain_model(out, name):
    case = Case(CASES / name)
    exact = porting.state_dict(case.source, dtype="float32")
    report = porting.port(case.source, out)
    assert report.dtype == ("float16" if "gptq" in name else "bfloat16")
    assert all(torch.equal(tensor, exact[key].to(tensor.dtype)) for key, tensor in weights(out).items())
    assert report.logits_were_compared
    assert "quant" not in (out / "config.json").read_text() and not list(out.glob("quant*"))
    assert "dequantised from" in report.inputs[0].format and "were dequantised" in (out / "README.md").read_text()


def test_prediction_layers_are_left_out_with_a_note(out):
    report = Case(CASES / "quant-fp8-deepseek-v3").port(out)
    assert "model.layers.2.eh_proj.weight" in report.dropped and "`port-model merge` keeps them" in str(report.notes)


@pytest.mark.parametrize(
    "stated", [{"quant_method": "bitsandbytes"}, {"load_in_4bit": True}, {"quant_method": "gptq", "bits": 3}]
)
def test_a_config_that_wrongly_says_quantised_is_mended(tmp_path, out, stated):
    tiny().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", quantization_config=stated)
    report = porting.port(tmp_path / "source", out)
    assert "weights are plain" in str(report.notes) and "quantization_config" not in read_json(out / "config.json")


def test_a_method_that_rounds_as_it_runs_is_not_taken_for_plain(tmp_path, out):
    tiny().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", quantization_config={"quant_method": "bitnet"})
    with pytest.raises(porting.BadInput, match="bitnet"):
        porting.port(tmp_path / "source", out)


def test_gptq_as_its_first_tools_wrote_it(case, out):
    checkpoint = case("quant-gptq-desc-act")
    held = weights(checkpoint.source)
    held |= {
        name.replace("scales", "bias"): torch.zeros_like(t[0]) for name, t in held.items() if name.endswith("scales")
    }
    (checkpoint.source / "model.safetensors").unlink()
    save_file(held, file := checkpoint.source / "gptq_model-4bit-32g.safetensors")
    edit_json(checkpoint.source / "config.json", quantization_config=None)
    (checkpoint.source / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "desc_act": true}')
    checkpoint.port(out)
    assert checkpoint.error(out) <= checkpoint.record["atol"]
    held[UP + "bias"][0] = 1
    save_file(held, file)
    assert UP + "bias" in refused(checkpoint, out.with_name("second"))


def in_fp8(state, tile=8):
    """The stored tensors, and the values that they stand for."""
    stored, values = dict(state), dict(state)
    for name, weight in state.items():
        if weight.ndim == 2 and "layers" in name:
            scales = torch.rand([-(-length // tile) for length in weight.shape]) + 0.5
            stored |= {name: weight.to(torch.float8_e4m3fn), name + "_scale_inv": scales}
            spread = scales.repeat_interleave(tile, 0).repeat_interleave(tile, 1)
            values[name] = stored[name].float() * spread[: len(weight), : weight.shape[1]]
    return stored, values


FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}


@pytest.fixture
def fp8_model(tmp_path):
    """A folder, and the plain model that it stands for."""
    model, source = tiny(), tmp_path / "fp8"
    model.save_pretrained(source)
    stored, values = in_fp8(model.state_dict())
    save_file(stored | {UP + "input_scale": torch.ones(1)}, source / "model.safetensors")
    edit_json(source / "config.json", quantization_config=FP8)
    model.load_state_dict(values)
    return source, model


def test_it_is_a_base_under_a_delta_and_a_reference(fp8_model, tmp_path, out):
    (source, model), tuned = fp8_model, tiny(seed=1)
    model.save_pretrained(tmp_path / "plain")
    assert porting.port(tmp_path / "plain", tmp_path / "copy", reference=source).check("reference").status == "passed"
    tuned.save_pretrained(tmp_path / "delta")
    with pytest.raises(porting.CheckFailed):
        porting.port(tmp_path / "delta", out, reference=source)
    report = porting.port(source, out, delta=tmp_path / "delta")
    assert all(torch.equal(t, model.state_dict()[name] + tuned.state_dict()[name]) for name, t in weights(out).items())
    assert "activations" in report.dropped[UP + "input_scale"]


def test_it_may_lie_inside_a_distributed_checkpoint(fp8_model, tmp_path, out):
    from torch.distributed import checkpoint

    source, model = fp8_model
    checkpoint.save({"model": weights(source)}, checkpoint_id=tmp_path / "run", no_dist=True)
    porting.port(tmp_path / "run", out, config=source)
    assert torch.equal(logits_of(load(out)), logits_of(model))


def test_each_rank_is_scaled_before_the_join(tmp_path, out):
    """A rank has 12 rows of the MLP's 24, so its second tile is short, and joined scales would not fit joined codes."""
    model = tiny(intermediate_size=24)
    config = model.config.to_dict() | {"rope_theta": 1e4}
    for folder in ("plain", "fp8"):
        write_meta(tmp_path / folder, model.state_dict(), config, ranks=2)
    for file in (tmp_path / "fp8").glob("*.pth"):
        stored, values = in_fp8(torch.load(file))
        torch.save(stored, file)
        torch.save(values, tmp_path / "plain" / file.name)
    (tmp_path / "fp8/config.json").write_text(json.dumps({"quantization_config": FP8}))
    assert porting.port(tmp_path / "fp8", out, dtype="float32").logits_were_compared
    expected = porting.state_dict(tmp_path / "plain")
    assert all(torch.equal(tensor, expected[name]) for name, tensor in weights(out).items())


def test_a_nan_code_fails(fp8_model, out):
    source, _ = fp8_model
    held = weights(source)
    held[UP + "weight"].view(torch.uint8)[3, 3] = 0xFF
    save_file(held, source / "model.safetensors")
    with pytest.raises(porting.CheckFailed, match="up_proj.*NaN"):
        porting.port(source, out)


@pytest.mark.parametrize("name", ["quant-fp8-deepseek-v3", "quant-gguf-qwen3-moe-q8"])
def test_a_rounded_output_is_checked_and_meets_an_exact_reference(monkeypatch, tmp_path, out, name):
    from porting.writer import filling

    case, fill = Case(CASES / name), filling.fill_checked
    assert porting.port(case.source, tmp_path / "right", reference=case.reference).check("reference").status == "passed"

    def miswrite(name, tensor, start, block, scan):
        fill(name, tensor, start, block, scan)
        if name.endswith("experts.1.up_proj.weight"):
            block.mul_(1.1)

    monkeypatch.setattr(filling, "fill_checked", miswrite)
    with pytest.raises(porting.CheckFailed, match="logits"):
        porting.port(case.source, out)


def test_scales_that_are_kept_in_parts_serve_any_block(monkeypatch):
    from porting.quantised import scaled

    monkeypatch.setattr(scaled, "KEPT_VALUES", 3)
    row = torch.rand(1, 20)
    kept = scaled.KeptRow.of(porting.tensors.InMemory((1, 20), torch.float32, row.numpy().tobytes()))
    assert_any_block_equals(kept, row)
