"""Safetensors shards, laid out from shapes and then filled at known offsets by several threads."""

from __future__ import annotations

import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from zlib_ng import zlib_ng

from porting.containers.safetensors_file import LABELS, header_for
from porting.errors import BadInput, CheckFailed
from porting.storage.file import GrowingFile
from porting.tensors import LazyTensor, Shape, blocks, dtype_name, finite, new_block, raw_bytes, stored, worker_pool
from porting.tensors.coverage import Coverage, Span
from porting.writer.trail import Trail

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: dict[str, LazyTensor]
    """In the order in which they are written."""

    @cached_property
    def _in_file_order(self) -> dict[str, LazyTensor]:
        """Wide types go first, which keeps every tensor aligned."""
        return dict(sorted(self.tensors.items(), key=lambda item: -item[1].dtype.itemsize))

    @cached_property
    def header(self) -> bytes:
        return header_for(self._in_file_order)

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (tensor.nbytes for tensor in self._in_file_order.values())
        return dict(zip(self._in_file_order, accumulate(sizes, initial=len(self.header))))

    def as_written(self, folder: Path) -> dict[str, LazyTensor]:
        """Its tensors in the file, each of which can be read as soon as it is written."""
        file = GrowingFile(Path(os.path.abspath(folder / self.name)), self.size, 0)
        return {name: stored(file, self.offsets[name], t.dtype, t.shape) for name, t in self.tensors.items()}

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
    shards = [Shard(file, {name: tensors[name] for name in names}) for file, names in split.filename_to_tensors.items()]
    place = {name: number for number, name in enumerate(tensors)}
    shards.sort(key=lambda shard: place[next(iter(shard.tensors))])
    index = {INDEX: {"metadata": split.metadata, "weight_map": split.tensor_to_filename}}
    return shards, index if split.is_sharded else {}


def fill_checked(name: str, tensor: LazyTensor, start: Shape, block: torch.Tensor, scan: bool) -> None:
    try:
        tensor.fill(start, block)
    except CheckFailed as error:
        raise CheckFailed(f"{name}: {error}") from error
    if scan and not finite(block):
        raise CheckFailed(
            f"{name} holds a NaN or an infinity. The run diverged or a file is damaged: try an earlier step."
        )


class BlockReader:
    """Reads blocks into one buffer, and checks them."""

    def __init__(self, scan: bool) -> None:
        self._scan, self._buffer = scan, torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, name: str, tensor: LazyTensor, start: Shape, size: Shape) -> memoryview:
        length = torch.Size(size).numel() * tensor.dtype.itemsize
        if length > len(self._buffer):
            self._buffer = new_block([length], torch.uint8)
        block = self._buffer[:length].view(tensor.dtype).view(size)
        fill_checked(name, tensor, start, block, self._scan)
        return raw_bytes(block)


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


@dataclass(frozen=True)
class _Block:
    name: str
    start: Shape
    size: Shape
    offset: int


def _blocks_of(shard: Shard) -> Iterator[_Block]:
    for name, tensor in shard.tensors.items():
        offset = shard.offsets[name]
        for start, size in blocks(tensor):
            yield _Block(name, start, size, offset)
            offset += math.prod(size) * tensor.dtype.itemsize


def write_shard(
    shard: Shard, folder: Path, threads: int, scan: bool, trail: Trail, advance: Callable[[int], None]
) -> int:
    """Gives the file's CRC. `advance` hears of each block, and may raise to stop the work."""
    pending, lock, stopped = _blocks_of(shard), threading.Lock(), threading.Event()
    written = Coverage()
    written.add(Span(0, len(shard.header), zlib_ng.crc32(shard.header)))

    def next_block() -> _Block | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def work() -> None:
        read = BlockReader(scan)
        try:
            while block := next_block():
                trail.before_write(block.name)
                data = read(block.name, shard.tensors[block.name], block.start, block.size)
                written.add(Span(block.offset, block.offset + len(data), zlib_ng.crc32(data)))
                _write_at(file.fileno(), data, block.offset)
                trail.after_write(block.name, folder / shard.name, len(data))
                with lock:
                    advance(len(data))
        except BaseException:
            stopped.set()
            raise

    with (folder / shard.name).open("wb", buffering=0) as file, worker_pool(threads) as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(threads)]):
                worker.result()
        except BaseException:
            stopped.set()
            trail.stop()
            raise
        _write_at(file.fileno(), memoryview(shard.header), 0)  # last, so that an unfinished shard does not load
    (whole,) = written.spans
    return whole.crc
