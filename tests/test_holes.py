"""Zeros that an unfinished copy leaves, and zeros that a model is meant to have."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny

import porting


@pytest.fixture
def folder(tmp_path):
    tiny().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def blank(file, start, stop):
    content = bytearray(file.read_bytes())
    content[start:stop] = bytes(len(content[start:stop]))
    file.write_bytes(content)


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5, 0.51, 0.77, 0.9])
@pytest.mark.parametrize("verify", [True, False])
def test_a_file_that_was_preallocated_and_partly_copied_is_refused(folder, out, share, verify):
    file = folder / "model.safetensors"
    blank(file, int(file.stat().st_size * share), None)
    with pytest.raises(porting.BadInput, match="model.safetensors: it holds only zeros"):
        porting.port(folder, out, verify=verify)


@pytest.mark.parametrize("start", [4096, 8192, 16384, 40960])
def test_a_hole_in_the_middle_of_a_file_is_refused(folder, out, start):
    blank(folder / "model.safetensors", start, start + 4096)
    with pytest.raises(porting.BadInput, match="only zeros from the middle of a row"):
        porting.port(folder, out)


def zero_where(*parts):
    def change(name, tensor):
        return tensor * 0 if any(part in name for part in parts) else tensor

    return change


def widened(name, tensor):
    if tensor.ndim == 2:
        tensor[len(tensor) // 2 :] = 0
        tensor[:, 20:] = 0
    return tensor


def pruned(name, tensor):
    if tensor.ndim == 2:
        tensor[tensor.abs() < 0.2] = 0
        tensor[::5] = 0
    return tensor


def padded(name, tensor):
    if len(tensor) == 96:
        tensor[90:] = 0
    return tensor


MEANT = {
    "an inserted layer": zero_where("1.self_attn.o_proj", "1.mlp.down_proj"),
    "a whole layer": zero_where("layers.1."),
    "the last matrix and norm": zero_where("1.self_attn.v_proj", "model.norm"),
    "a widened model": widened,
    "a pruned model": pruned,
    "padding rows": padded,
}


@pytest.mark.parametrize("change", MEANT.values(), ids=MEANT)
def test_zeros_that_are_meant_are_no_damage(folder, out, change):
    file = folder / "model.safetensors"
    save_file({name: change(name, tensor).abs() for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    assert porting.port(folder, out).ok


def test_a_delta_may_end_in_zeros(folder, tmp_path, out):
    delta = shutil.copytree(folder, tmp_path / "delta") / "model.safetensors"
    save_file({name: t if "lm_head" in name else torch.zeros_like(t) for name, t in load_file(delta).items()}, delta)
    assert porting.port(folder, out, delta=delta.parent).ok
