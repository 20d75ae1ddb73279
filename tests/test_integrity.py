"""Damage that the files can show is found in the read that converts them, and sound files are left alone."""

import os
import shutil
import struct
import sys
import zipfile
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import edit_json, edit_torch, read_json, refused, same_weights, tiny, weights

import porting
from porting.storage import LocalFile
from porting.tensors.coverage import Coverage, Span


def flip(file, at):
    """One bit, and the file's time stays."""
    content, status = bytearray(file.read_bytes()), file.stat()
    content[at] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def middle_of_member(file, ending=None):
    members = [m for m in zipfile.ZipFile(file).infolist() if "/data/" in m.filename]
    member = (
        next(m for m in members if m.filename.endswith(ending)) if ending else max(members, key=lambda m: m.file_size)
    )
    lengths = struct.unpack_from("<HH", file.read_bytes(), member.header_offset + 26)
    return member.header_offset + 30 + sum(lengths) + member.file_size // 8 * 4


def without_checklist(checkpoint):
    (checkpoint.source / "checklist.chk").unlink(missing_ok=True)
    return checkpoint


@given(st.binary(min_size=1, max_size=200), st.lists(st.tuples(st.integers(0, 200), st.integers(1, 80))))
def test_blocks_in_any_order_give_the_crc_of_the_whole(data, blocks):
    coverage = Coverage()
    for start, length in [*blocks, (0, len(data))]:
        for gap in coverage.gaps(start, min(start + length, len(data))):
            coverage.add(Span(gap.start, gap.stop, zlib.crc32(data[gap.start : gap.stop])))
    assert coverage.spans == [Span(0, len(data), zlib.crc32(data))]


ZIPS = [
    ("meta-llama2-mp2", "consolidated.01.pth"),
    ("codegeex-tp2", "mp_rank_01_model_states.pt"),
    ("megatron-llama-tp2-pp2", "mp_rank_01_001/*.pt"),
    ("fsdp-verl-fsdp1", "model_world_size_4_rank_1.pt"),
    ("zero2-universal", "model.embed_tokens.weight/fp32.pt"),
    ("llava-v1-delta", "delta/pytorch_model*.bin"),
]


@pytest.mark.parametrize(("name", "pattern"), ZIPS)
def test_one_changed_bit_in_a_torch_file_is_found(case, out, name, pattern):
    checkpoint = without_checklist(case(name))
    file = checkpoint.file(pattern)
    flip(file, middle_of_member(file))
    message = refused(checkpoint, out)
    assert file.name in message and ("CRC" in message or "same values" in message)


def test_one_changed_bit_in_a_distributed_checkpoint_is_found(case, out):
    checkpoint = case("megatron-qwen3-moe-dist")
    embedding = porting.state_dict(checkpoint.source)["model.embed_tokens.weight"]
    values = bytes(embedding[1].view(torch.uint8).tolist())
    file = next(file for file in checkpoint.folder.rglob("*.distcp") if values in file.read_bytes())
    flip(file, file.read_bytes().index(values))
    assert f"{file.name}: 6,144 of its bytes do not match their CRC" in refused(checkpoint, out)


@pytest.fixture
def pickled(tmp_path):
    """A transformers folder with one torch file."""
    model = tiny()
    model.config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source/pytorch_model.bin")
    return tmp_path / "source/pytorch_model.bin"


JOBS = {
    "merge": porting.merge,
    "merge into a file": lambda source, out: porting.merge(source, out.with_suffix(".pt")),
    "load": lambda source, out: porting.load(source),
    "state_dict": lambda source, out: dict(porting.state_dict(source)),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_every_job_verifies_the_crcs(pickled, out, job):
    flip(pickled, middle_of_member(pickled))
    with pytest.raises(porting.BadInput, match="CRC"):
        job(pickled.parent, out)


def test_no_verify_skips_the_crcs(pickled, out):
    flip(pickled, middle_of_member(pickled))
    assert porting.port(pickled.parent, out, verify=False).ok


def test_shards_of_a_damaged_file_are_not_reused_once_it_is_mended(pickled, out):
    at = middle_of_member(pickled)
    flip(pickled, at)
    with pytest.raises(porting.BadInput, match="CRC"):
        porting.merge(pickled.parent, out)
    flip(pickled, at)
    assert porting.merge(pickled.parent, out).resumed_shards == 0
    assert same_weights(weights(out), torch.load(pickled))


def test_the_crcs_cost_no_second_read(pickled, out, monkeypatch):
    sizes, read_into = [], LocalFile.read_into
    monkeypatch.setattr(
        LocalFile, "read_into", lambda self, at, buffer: (sizes.append(len(buffer)), read_into(self, at, buffer))
    )
    porting.merge(pickled.parent, out.with_name("unchecked"), verify=False)
    unchecked = sum(sizes)
    report = porting.merge(pickled.parent, out)
    assert report.check("source").detail == "21 checksums in its files verified"
    assert sum(sizes) == 2 * unchecked


def test_a_torch_file_without_crcs_is_sound(pickled, out):
    state = torch.load(pickled)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state, pickled)
    finally:
        torch.serialization.set_crc32_options(True)
    assert porting.port(pickled.parent, out).check("source") is None
    assert same_weights(weights(out), state)


def test_mindspores_crc_is_verified_unless_checks_are_off(case, out):
    checkpoint = case("mindspore-llama-training-crc")
    flip(checkpoint.file("*.ckpt"), -5000)  # in the optimizer's state, which is not converted
    assert "CRC" in refused(checkpoint, out)
    assert checkpoint.port(out, verify=False).ok


def test_metas_checklist_covers_the_params_and_a_change_can_be_given(case, out):
    checkpoint = case("meta-llama2-mp2")
    edit_json(checkpoint.file("params.json"), norm_eps=1e-4)
    assert "params.json: its MD5" in refused(checkpoint, out)
    assert checkpoint.port(out, config=checkpoint.file("params.json")).check("source").status == "passed"
    assert read_json(out / "config.json")["rms_norm_eps"] == 1e-4


def test_metas_checklist_covers_the_weights(case, out):
    checkpoint = case("meta-llama2-mp2")
    edit_torch(checkpoint.file("consolidated.01.pth"), lambda saved: saved["output.weight"].neg_())
    assert "consolidated.01.pth: its MD5" in refused(checkpoint, out)


def test_one_master_weight_that_its_rounded_copy_contradicts_is_found(case, out):
    checkpoint = case("zero2-param-alignment")

    def change(saved):
        masters = saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][0].data
        masters[int(masters[100:-100].abs().argmax()) + 100] *= 1.05

    edit_torch(checkpoint.file("*rank_1_*optim_states.pt"), change)
    assert "should hold the same values" in refused(checkpoint, out)


@pytest.mark.parametrize("verify", [True, False])
def test_copies_are_compared_to_their_last_value(case, out, monkeypatch, verify):
    monkeypatch.setattr(sys.modules["porting.tensors.blocks"], "BLOCK_BYTES", 256)
    checkpoint = without_checklist(case("meta-replicated-kv-mp4"))
    edit_torch(checkpoint.file("*.03.pth"), lambda saved: saved["layers.1.attention.wk.weight"][-1, -1:].add_(1))
    assert "should hold the same values" in refused(checkpoint, out, verify=verify)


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
