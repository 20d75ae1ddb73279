"""Tensors that lie in a file, read with positional reads so that no page stays mapped."""

from __future__ import annotations

import bisect
import math
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from porting import limits
from porting.errors import BadInput, damaged
from porting.tensors.lazy import LazyTensor, Shape, raw_bytes, row_major

Read = Callable[[int, memoryview], None]
TILE_BYTES = 512 << 10
SKIPPED_BYTES = 256
"""A gap of this size is cheaper to read through than to ask for another read."""


@dataclass(frozen=True)
class File:
    """A file as it was when we first saw it. It is opened anew for each block, so any number of ranks fit."""

    path: Path
    size: int
    modified: int

    @classmethod
    def at(cls, path: Path) -> File:
        if not path.exists():
            raise damaged(path, "this file is missing")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(f"{path}: this is not an ordinary file. Give the checkpoint's own files.")
        return cls(path.absolute(), status.st_size, status.st_mtime_ns)

    @contextmanager
    def reader(self) -> Iterator[Read]:
        def read(offset: int, buffer: memoryview) -> None:
            while (count := os.preadv(descriptor, [buffer], offset)) < len(buffer):
                if not count:
                    raise damaged(self.path, "the file ends too early")
                offset, buffer = offset + count, buffer[count:]

        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise BadInput(f"{self.path}: the file changed while it was read. Wait until it is saved, then retry.")
            yield read
        finally:
            os.close(descriptor)

    def bytes_at(self, offset: int, length: int) -> bytearray:
        if not 0 <= offset <= offset + length <= self.size:
            raise damaged(self.path, "the file ends too early")
        data = bytearray(length)
        with self.reader() as read:
            read(offset, memoryview(data))
        return data

    def pieces(self, start: int = 0, stop: int | None = None, step: int = 1 << 20) -> Iterator[bytearray]:
        stop = self.size if stop is None else stop
        return (self.bytes_at(offset, min(step, stop - offset)) for offset in range(start, stop, step))


@dataclass(frozen=True)
class Latin1Text:
    """Bytes that pickle's protocol 2 stored as UTF-8 text, one character for each."""

    file: File
    start: int
    stop: int
    size: int

    @property
    def path(self) -> Path:
        return self.file.path

    @cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """Counts of characters, and the places in the file at which they are reached."""
        counts, places, end = [0], [self.start], self.start
        for piece in self.file.pieces(self.start, self.stop, 1 << 16):
            counts.append(counts[-1] + int(np.count_nonzero(np.frombuffer(piece, np.uint8) & 0xC0 != 0x80)))
            end += len(piece)
            places.append(end + (piece[-1] >= 0xC0))  # a two-byte character may straddle the cut
        if counts[-1] != self.size:
            raise damaged(self.path, f"an array holds {counts[-1]} bytes where its shape needs {self.size}")
        return counts, places

    @contextmanager
    def reader(self) -> Iterator[Read]:
        def read(offset: int, buffer: memoryview) -> None:
            counts, places = self._marks
            first, last = bisect.bisect_right(counts, offset) - 1, bisect.bisect_left(counts, offset + len(buffer))
            try:
                data = self.file.bytes_at(places[first], places[last] - places[first]).decode().encode("latin-1")
            except UnicodeError as error:
                raise damaged(self.path, "an array's bytes are garbled") from error
            buffer[:] = data[offset - counts[first] :][: len(buffer)]

        yield read


def stored(
    file: File | Latin1Text,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    stop: int | None = None,
) -> Stored:
    """A tensor at a byte offset, once its numbers are known to stay inside the file and before `stop`."""
    if len(shape) > limits.AXES or not all(type(n) is int and 0 <= n < 2**48 for n in (offset, *shape)):
        raise ValueError("a tensor has an impossible shape or offset")
    if math.prod(size or 1 for size in shape) >= 2**48:
        raise ValueError("a tensor has an impossible shape")
    strides = row_major(shape) if strides is None else tuple(strides)
    if len(strides) != len(shape) or not all(type(n) is int and 0 <= n < 2**48 for n in strides):
        raise ValueError("a tensor has impossible strides")
    count = math.prod(shape)
    span = _span(shape, strides) if count else 0
    if count and offset + span * dtype.itemsize > min(file.size, file.size if stop is None else stop):
        raise damaged(file.path, "a tensor reaches past the end of its data, so the file is truncated or damaged")
    if count > max(span, 1 << 20):
        raise ValueError("a tensor is far larger than its data")
    return Stored(tuple(shape), dtype, file, offset, strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@dataclass(frozen=True, eq=False, repr=False)
class Stored(LazyTensor):
    file: File | Latin1Text
    offset: int
    strides: Shape

    @property
    def by_columns(self) -> bool:
        return self.ndim > 1 and self.strides[-1] > self.strides[-2]

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        offset = self.offset + sum(index * stride for index, stride in zip(start, self.strides)) * self.dtype.itemsize
        axes = sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=lambda axis: -self.strides[axis])
        in_file_order = out.as_strided([out.shape[axis] for axis in axes], [out.stride(axis) for axis in axes])
        with self.file.reader() as read:
            _gather(read, offset, tuple(self.strides[axis] for axis in axes), in_file_order)


def _gather(read: Read, offset: int, strides: Shape, out: torch.Tensor) -> None:
    if strides == row_major(out.shape) and out.is_contiguous():
        return read(offset, raw_bytes(out))
    item, step = out.itemsize, strides[0]
    row = _span(out.shape[1:], strides[1:])
    if row * item > TILE_BYTES or (row - out[0].numel()) * item > SKIPPED_BYTES:
        for index in range(len(out)):
            _gather(read, offset + index * step * item, strides[1:], out[index])
        return None
    # A tile stays in the processor's cache while it is transposed or spread into `out`.
    one_read = (step - row) * item <= SKIPPED_BYTES
    pitch = step if one_read else row
    height = min(len(out), max(1, TILE_BYTES // (max(pitch, 1) * item)))
    tile = torch.empty((height - 1) * pitch + row, dtype=out.dtype, device="cpu")
    buffer = raw_bytes(tile)
    for first in range(0, len(out), height):
        part = out[first : first + height]
        if one_read:
            read(offset + first * step * item, buffer[: ((len(part) - 1) * pitch + row) * item])
        else:
            for index in range(len(part)):
                read(offset + (first + index) * step * item, buffer[index * row * item : (index + 1) * row * item])
        part.copy_(tile.as_strided(part.shape, (pitch, *strides[1:])))
    return None
