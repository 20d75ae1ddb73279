"""Ranks that were swapped or doubled."""

import shutil
import zipfile

import pytest
import torch
from support import edit_torch, refused, without_checklist

import porting


def swap(first, second):
    aside = first.with_name("aside")
    first.rename(aside)
    second.rename(first)
    aside.rename(second)


NAMED_RANKS = [
    ("meta-llama2-mp2", "consolidated.*.pth"),
    ("zero3-gpt2", "*optim_states.pt"),
    ("zero3-gpt2", "*model_states.pt"),
    ("codegeex-tp2", "mp_rank_*.pt"),
    ("fsdp-verl-fsdp1", "model_world_size_*.pt"),
]


@pytest.mark.parametrize("mistake", [shutil.copyfile, swap])
@pytest.mark.parametrize(("name", "pattern"), NAMED_RANKS)
def test_a_file_under_another_ranks_name_is_refused(case, out, name, pattern, mistake):
    checkpoint = without_checklist(case(name))
    mistake(*sorted(checkpoint.source.rglob(pattern))[:2])
    assert "it was saved as" in refused(checkpoint, out)


def test_ranks_that_were_all_renamed_are_sound(case, out):
    checkpoint = without_checklist(case("meta-llama2-mp2"))
    for rank, file in enumerate(sorted(checkpoint.source.glob("*.pth"))):
        torch.save(torch.load(file), other := file.with_name(f"part{rank + 1}.pth"))
        other.replace(file)
    checkpoint.port(out)
    assert checkpoint.error(out) <= checkpoint.record["atol"]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("meta-llama2-mp2", "consolidated.00.pth", "consolidated.01.pth"),
        ("zero3-subgroups", "*rank_0_*optim_states.pt", "*rank_1_*optim_states.pt"),
        ("megatron-te-names-tp2", "mp_rank_00/*.pt", "mp_rank_01/*.pt"),
        ("megatron-mixtral-ep2", "mp_rank_00_000/*.pt", "mp_rank_00_001/*.pt"),
        ("paddle-qwen2-fused-tp2", "*.tp00.pdparams", "*.tp01.pdparams"),
        ("mindspore-llama-ranks-dp2-tp2-pp2", "checkpoint_0.ckpt", "checkpoint_1.ckpt"),
    ],
)
def test_equal_values_where_shares_must_differ_are_refused(case, out, name, first, second):
    checkpoint = without_checklist(case(name))
    first, second = checkpoint.file(first), checkpoint.file(second)
    shutil.copyfile(first, second)
    if zipfile.is_zipfile(second):
        edit_torch(second, lambda saved: None)  # now it bears its own name
    assert f"{first} and {second} hold the same values" in refused(checkpoint, out)


@pytest.mark.parametrize("mistake", [swap, lambda first, last: shutil.copyfile(last, first)])
def test_a_first_stage_without_the_embedding_is_refused(case, out, mistake):
    checkpoint = case("megatron-llama-tp2-pp2")
    for rank in ("00", "01"):
        mistake(checkpoint.file(f"mp_rank_{rank}_000/*.pt"), checkpoint.file(f"mp_rank_{rank}_001/*.pt"))
    assert "first stage, and has no embedding" in refused(checkpoint, out)


@pytest.mark.parametrize("name", ["megatron-te-names-tp2", "megatron-mixtral-ep2"])
def test_megatrons_ranks_must_lie_where_their_files_say(case, out, name):
    checkpoint = case(name)
    files = sorted(checkpoint.source.rglob("model_optim_rng.pt"))
    for rank, file in enumerate(files):
        edit_torch(file, lambda saved, rank=rank: setattr(saved["args"], "rank", rank))
    assert porting.inspect(checkpoint.source).ok
    swap(*files)
    assert "written by rank" in refused(checkpoint, out)


def test_mindspores_ranks_must_lie_where_their_names_say(case, out):
    checkpoint = case("mindspore-llama-ranks-dp2-tp2-pp2")
    for file in list(checkpoint.source.rglob("checkpoint_*.ckpt")):
        file.rename(file.with_name(f"llama_{file.parent.name}-1_2.ckpt"))
    assert porting.inspect(checkpoint.source).ok
    first, second = checkpoint.file("llama_rank_0-*"), checkpoint.file("llama_rank_1-*")
    first.rename(second.with_name(first.name))
    second.rename(first.with_name(second.name))
    assert "belongs to rank 1" in refused(checkpoint, out)
