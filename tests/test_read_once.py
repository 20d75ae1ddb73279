"""The default run, checks and all, reads its source from the disk once and does not read the output back."""

import os
import threading
from collections import Counter, OrderedDict

import pytest
import torch
from support import CASES, Case, tiny, trained, write_meta, write_mindformers, write_zero

import porting
from porting import pace
from porting.checks.folder import FolderCheck
from porting.storage.file import LocalFile
from porting.writer import source_pages, trail

PAGE = 4096
LAYERS = 48


class PageCache:
    """The system's cache, with room for a part of the model. It counts the bytes that had to come from the disk."""

    def __init__(self, monkeypatch, capacity):
        self.pages, self.room, self.misses, self.lock = OrderedDict(), capacity // PAGE, Counter(), threading.Lock()
        read_into, window, pwrite = LocalFile.read_into, LocalFile.window, os.pwrite

        def counted_read(file, offset, buffer):
            self.touch(os.stat(file.path).st_ino, offset, len(buffer), is_read=True)
            read_into(file, offset, buffer)

        def counted_window(file, offset, length):
            self.touch(os.stat(file.path).st_ino, offset, length, is_read=True)
            return window(file, offset, length)

        def counted_write(descriptor, data, offset):
            self.touch(os.fstat(descriptor).st_ino, offset, len(data), is_read=False)
            return pwrite(descriptor, data, offset)

        monkeypatch.setattr(LocalFile, "read_into", counted_read)
        monkeypatch.setattr(LocalFile, "window", counted_window)
        monkeypatch.setattr(os, "pwrite", counted_write)
        monkeypatch.setattr(trail, "free_pages", self.free)
        monkeypatch.setattr(trail, "RELEASE_BYTES", 1 << 20)

    def free(self, path, ranges):
        inode = os.stat(path).st_ino
        with self.lock:
            for start, stop in ranges:
                for page in range(-(-start // PAGE), stop // PAGE):
                    self.pages.pop((inode, page), None)

    def share_held(self, files):
        inodes = {path.stat().st_ino for path in files}
        return PAGE * sum(inode in inodes for inode, _ in list(self.pages)) / sum(path.stat().st_size for path in files)

    def touch(self, inode, offset, length, is_read):
        with self.lock:
            for page in range(offset // PAGE, -(-(offset + length) // PAGE)):
                if self.pages.pop((inode, page), None) is None and is_read:
                    self.misses[inode] += PAGE
                self.pages[inode, page] = True
                if len(self.pages) > self.room:
                    self.pages.popitem(last=False)

    def share_missed(self, folder):
        statuses = [path.stat() for path in folder.rglob("*") if path.is_file()]
        return sum(self.misses[status.st_ino] for status in statuses) / sum(status.st_size for status in statuses)


def deep_model(seed=0, **changes):
    """Its matrices are small in value, since a pass is repeated for a model that blows up noise."""
    model = tiny(seed=seed, num_hidden_layers=LAYERS, hidden_size=256, intermediate_size=768, **changes)
    for parameter in model.parameters():
        parameter.data *= 0.1
    return model


def meta(folder):
    model = deep_model()
    write_meta(folder / "base", model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, ranks=2)
    return {}


def zero(folder):
    model = deep_model()
    write_zero(folder / "base", model.state_dict(), stage=3, world=2)
    model.config.save_pretrained(folder / "base")
    return {"dtype": "bf16"}


def delta(folder):
    deep_model().bfloat16().save_pretrained(folder / "base")
    deep_model(seed=1).bfloat16().save_pretrained(folder / "delta")
    return {"delta": folder / "delta"}


def lora(folder):
    deep_model().bfloat16().save_pretrained(folder / "base")
    trained(deep_model(), folder / "lora", target_modules=["q_proj", "down_proj"])
    return {"lora": folder / "lora"}


def open_choice(folder):
    """With a tokenizer, both orders of the RoPE rows are tried."""
    model = deep_model(vocab_size=1024)
    write_mindformers(folder / "base", model.state_dict(), model.config.to_dict() | {"rope_theta": 1e4}, "halves")
    return {"tokenizer": Case(CASES / "meta-llama2-mp2").file("tokenizer.model"), "allow_untrained": True}


def shares_missed(monkeypatch, tmp_path, write):
    options = write(tmp_path / "inputs")
    monkeypatch.setattr(pace, "LEAD_BYTES", 2 << 20)
    cache = PageCache(monkeypatch, capacity=40 << 20)
    assert porting.port(tmp_path / "inputs/base", tmp_path / "out", **options).logits_were_compared
    return cache.share_missed(tmp_path / "inputs"), cache.share_missed(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("write", [meta, zero, delta, lora, open_choice])
def test_a_source_larger_than_the_cache_is_read_once(monkeypatch, tmp_path, write):
    of_source, of_output = shares_missed(monkeypatch, tmp_path, write)
    assert 0.99 < of_source < 1.1 and of_output < 0.02


@pytest.mark.slow
def test_checks_that_wait_for_the_writers_end_would_read_both_again(monkeypatch, tmp_path):
    monkeypatch.setattr(FolderCheck, "early_tasks", lambda check, on_disk: [])
    of_source, of_output = shares_missed(monkeypatch, tmp_path, meta)
    assert of_source > 1.5 and of_output > 0.5


@pytest.mark.parametrize("verify", [True, False])
def test_written_pages_are_freed_without_waiting_for_the_disk(monkeypatch, tmp_path, out, verify):
    meta(tmp_path)
    monkeypatch.setattr(pace, "LEAD_BYTES", 2 << 20)
    cache, syncs = PageCache(monkeypatch, capacity=1 << 30), Counter()
    monkeypatch.setattr(os, "fsync", lambda descriptor: syncs.update([os.fstat(descriptor).st_ino]))
    porting.port(tmp_path / "base", out, verify=verify, max_shard_size="10MB")
    assert cache.share_held(list(out.glob("*.safetensors"))) < 0.5
    assert max(syncs.values()) <= 2  # a shard's end, and the folder's


@pytest.mark.parametrize(("room", "is_freed"), [(0, True), (1e12, False)])
def test_a_source_that_does_not_fit_the_cache_is_freed_behind_the_checks(monkeypatch, out, room, is_freed):
    freed = []
    monkeypatch.setattr(source_pages, "cache_room", lambda: room)
    monkeypatch.setattr(source_pages, "free_pages", lambda path, ranges: freed.extend((path, *span) for span in ranges))
    checkpoint = Case(CASES / "meta-llama2-mp2")
    checkpoint.port(out)
    first_rank = checkpoint.file("consolidated.00.pth")
    content = first_rank.read_bytes()
    passed = b"".join(content[start:stop] for path, start, stop in freed if path == first_rank)
    matrix = torch.load(first_rank)["layers.0.attention.wq.weight"]
    assert (matrix.view(torch.uint8).numpy().tobytes() in passed) == is_freed
