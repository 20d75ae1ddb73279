"""Filling tensors into files at known offsets, block by block, on several threads."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass
from pathlib import Path

import torch
from zlib_ng import zlib_ng

from porting.errors import CheckFailed
from porting.tensors import LazyTensor, Shape, blocks, finite, new_block, raw_bytes, worker_pool
from porting.tensors.coverage import Coverage, Span
from porting.writer.trail import Trail


@dataclass(frozen=True)
class Placed:
    name: str
    tensor: LazyTensor
    path: Path
    offset: int
    scan: bool
    """For NaN and infinity."""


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

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, name: str, tensor: LazyTensor, start: Shape, size: Shape, scan: bool) -> memoryview:
        length = torch.Size(size).numel() * tensor.dtype.itemsize
        if length > len(self._buffer):
            self._buffer = new_block([length], torch.uint8)
        block = self._buffer[:length].view(tensor.dtype).view(size)
        fill_checked(name, tensor, start, block, scan)
        return raw_bytes(block)


def write_at(path: Path, data: memoryview, offset: int) -> None:
    """The file is opened anew each time, so any number of ranks fit."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    finally:
        os.close(descriptor)


def _blocks_of(tensors: Sequence[Placed]) -> Iterator[tuple[Placed, Shape, Shape, int]]:
    for placed in tensors:
        offset = placed.offset
        for start, size in blocks(placed.tensor):
            yield placed, start, size, offset
            offset += math.prod(size) * placed.tensor.dtype.itemsize


def fill_in(tensors: Sequence[Placed], threads: int, trail: Trail, advance: Callable[[int], None]) -> dict[str, int]:
    """Gives the CRC of each. `advance` hears of each block, and may raise to stop the work."""
    pending, lock, stopped = _blocks_of(tensors), threading.Lock(), threading.Event()
    written = {placed.name: Coverage() for placed in tensors}

    def next_block() -> tuple[Placed, Shape, Shape, int] | None:
        with lock:
            return None if stopped.is_set() else next(pending, None)

    def work() -> None:
        read = BlockReader()
        try:
            while block := next_block():
                placed, start, size, offset = block
                trail.before_write(placed.name)
                with trail.turn:
                    data = read(placed.name, placed.tensor, start, size, placed.scan)
                written[placed.name].add(Span(offset, offset + len(data), zlib_ng.crc32(data)))
                write_at(placed.path, data, offset)
                trail.after_write(placed.name, placed.path, len(data))
                with lock:
                    advance(len(data))
        except BaseException:
            stopped.set()
            raise

    with worker_pool(threads) as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(threads)]):
                worker.result()
        except BaseException:
            stopped.set()
            trail.stop()
            raise
    return {name: coverage.spans[0].crc if coverage.spans else 0 for name, coverage in written.items()}
