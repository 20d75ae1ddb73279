"""Safetensors shards, laid out from shapes and then filled at known offsets by several threads."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from zlib_ng import zlib_ng

from porting.containers.safetensors_file import LABELS, header_for
from porting.errors import BadInput, CheckFailed
from porting.tensors import LazyTensor, Shape, blocks, dtype_name, finite, raw_bytes
from porting.tensors.coverage import Coverage, Span

RELEASE_BYTES = 64 << 20
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: dict[str, LazyTensor]

    @cached_property
    def header(self) -> bytes:
        return header_for(self.tensors)

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.header + "".join(t.digest for t in self.tensors.values()).encode()).hexdigest()


def lay_out(tensors: Mapping[str, LazyTensor], limit: int) -> tuple[list[Shard], dict[str, Any]]:
    """The shards, and their index by file name if there are several."""
    if odd := next((name for name, tensor in tensors.items() if tensor.dtype not in LABELS), None):
        raise BadInput(f"safetensors cannot hold {odd}, which is {dtype_name(tensors[odd].dtype)}. Use --drop.")
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    # Wide types go first, which keeps every tensor aligned.
    shards = [
        Shard(file, {name: tensors[name] for name in sorted(names, key=lambda name: -tensors[name].dtype.itemsize)})
        for file, names in split.filename_to_tensors.items()
    ]
    index = {INDEX: {"metadata": split.metadata, "weight_map": split.tensor_to_filename}}
    return shards, index if split.is_sharded else {}


class BlockReader:
    """Reads blocks into one buffer, and checks them."""

    def __init__(self, scan: bool) -> None:
        self._scan, self._buffer = scan, torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, name: str, tensor: LazyTensor, start: Shape, size: Shape) -> memoryview:
        length = torch.Size(size).numel() * tensor.dtype.itemsize
        if length > len(self._buffer):
            self._buffer = self._buffer.new_empty(length)
        block = self._buffer[:length].view(tensor.dtype).view(size)
        try:
            tensor.fill(start, block)
        except CheckFailed as error:
            raise CheckFailed(f"{name}: {error}") from error
        if self._scan and not finite(block):
            raise CheckFailed(
                f"{name} holds a NaN or an infinity. The run diverged or a file is damaged: try an earlier step."
            )
        return raw_bytes(block)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _hand_to_disk(descriptor: int, start: int, stop: int, will_be_read: bool) -> None:
    """Start the disk on a block now, not at the sync. Pages that have reached it are freed unless checks want them."""
    if hasattr(os, "posix_fadvise"):
        if not will_be_read and start // RELEASE_BYTES != stop // RELEASE_BYTES:
            start = 0
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


def _jobs(shard: Shard) -> Iterator[tuple[int, str, LazyTensor, Shape, Shape]]:
    offset = len(shard.header)
    for name, tensor in shard.tensors.items():
        for start, size in blocks(tensor):
            yield offset, name, tensor, start, size
            offset += torch.Size(size).numel() * tensor.dtype.itemsize


def write_shard(shard: Shard, folder: Path, threads: int, scan: bool, advance: Callable[[int], None]) -> int:
    """Gives the file's CRC. `advance` hears of each block, and may raise to stop the work."""
    jobs, lock, stopped = _jobs(shard), threading.Lock(), threading.Event()
    written = Coverage()
    written.add(Span(0, len(shard.header), zlib_ng.crc32(shard.header)))

    def work() -> None:
        read = BlockReader(scan)
        try:
            while not stopped.is_set():
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                data = read(*job[1:])
                written.add(Span(job[0], job[0] + len(data), zlib_ng.crc32(data)))
                _write_at(file.fileno(), data, job[0])
                _hand_to_disk(file.fileno(), job[0], job[0] + len(data), will_be_read=scan)
                with lock:
                    advance(len(data))
        except BaseException:
            stopped.set()
            raise

    with (folder / shard.name).open("wb", buffering=0) as file, ThreadPoolExecutor(threads) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(threads)]:
                worker.result()
        finally:
            stopped.set()
        _write_at(file.fileno(), memoryview(shard.header), 0)  # last, so that an unfinished shard does not load
    (whole,) = written.spans
    return whole.crc
