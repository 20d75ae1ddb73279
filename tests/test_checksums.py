"""Damage that the files can show is found in the read that converts them, and sound files are left alone."""

import os
import struct
import sys
import zipfile
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import edit_json, edit_torch, read_json, refused, same_weights, tiny, weights, without_checklist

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
