"""Comparing two checkpoints, and the delta between them."""

import json

import pytest
import torch
from support import CASES, Case, edit_json, rewrite, same_weights, tiny, weights

import porting

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def pair(tmp_path):
    def saved(first, second):
        first.save_pretrained(tmp_path / "first"), second.save_pretrained(tmp_path / "second")
        return tmp_path / "first", tmp_path / "second"

    return saved


def test_a_change_is_found_and_measured_across_formats(cli, tmp_path, out):
    case = Case(CASES / "megatron-llama-tp2-pp2")
    case.port(out, verify=False)
    assert {entry.status for entry in porting.diff(case.source, out).differences.values()} == {"equal"}
    largest = weights(out)[UP].abs().max().item()
    rewrite(out, lambda name, tensor: 2 * tensor if name == UP else tensor)
    changed = json.loads(cli("diff", case.source, out, "--json")[1])["differences"][UP]
    assert (changed["status"], changed["largest"], changed["relative"]) == ("changed", largest, pytest.approx(1))
    status, said, _ = cli("diff", case.source, out, "--plot", tmp_path / "plot.png")
    assert status == 0 and (tmp_path / "plot.png").stat().st_size
    assert "1 changed" in said and "layers 2 to 3" in said and "mlp.up_proj.weight" in said


def test_missing_tensors_other_shapes_and_settings_are_listed(pair):
    first, second = pair(tiny(), tiny(num_hidden_layers=1, intermediate_size=40))
    edit_json(second / "config.json", rms_norm_eps=0.5)
    report = porting.diff(first, second)
    assert report.differences[UP].status == "only in first"
    assert report.differences[UP.replace("1", "0")].status == "other shape"
    assert any(note.startswith("rms_norm_eps") for note in report.notes)


def test_a_delta_is_the_difference_and_holds_new_tokens_whole(pair, tmp_path, out):
    first, second = pair(tiny(), tiny(seed=1, vocab_size=99))
    report = porting.diff(first, second, tmp_path / "delta")
    base, tuned, delta = map(weights, (first, second, tmp_path / "delta"))
    assert report.differences["lm_head.weight"].status == "grown"
    assert torch.equal(delta[UP], tuned[UP] - base[UP])
    assert torch.equal(delta["lm_head.weight"][96:], tuned["lm_head.weight"][96:])
    assert porting.port(first, out, delta=tmp_path / "delta", reference=second).check("reference").status == "passed"


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_count_of_inexact_values_is_what_applying_the_delta_loses(dtype, pair, tmp_path, out):
    first, second = pair(tiny().bfloat16(), tiny(seed=1).bfloat16())
    report = porting.diff(first, second, tmp_path / "delta", dtype=dtype)
    porting.port(first, out, delta=tmp_path / "delta")
    lost = sum(int((weights(out)[name] != tensor).sum()) for name, tensor in weights(second).items())
    assert sum(entry.inexact_values for entry in report.differences.values()) == lost
    assert f"{lost:,} of" in report.notes[-1]
    assert same_weights(weights(out), weights(second)) == (dtype == "float32")


def test_no_delta_is_written_between_other_shapes(pair, out):
    with pytest.raises(porting.BadInput, match="only a vocabulary may grow"):
        porting.diff(*pair(tiny(vocab_size=99), tiny()), out)
    assert not out.exists()


def test_settings_are_not_passed_over_where_no_config_is_known(pair):
    first, second = pair(tiny(), tiny(seed=1))
    for folder in (first, second):
        (folder / "config.json").unlink()
    assert "No config is known" in porting.diff(first, second).notes[0]
    with pytest.raises(porting.BadInput, match="--config"):
        porting.diff(first, second, set={"rms_norm_eps": 0.5})
