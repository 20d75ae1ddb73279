"""Tensors that lie in a file. No page of it stays mapped."""

from __future__ import annotations

import bisect
import math
import mmap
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

TILE_BYTES = 2 << 20
"""Stays in the processor's cache while it is transposed or spread."""
WINDOW_BYTES = 8 << 20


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
        return cls(Path(os.path.abspath(path)), status.st_size, status.st_mtime_ns)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
                raise BadInput(f"{self.path}: the file changed while it was read. Wait until it is saved, then retry.")
            yield descriptor
        finally:
            os.close(descriptor)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            while (count := os.preadv(descriptor, [buffer], offset)) < len(buffer):
                if not count:
                    raise damaged(self.path, "the file ends too early")
                offset, buffer = offset + count, buffer[count:]

    def mapped(self, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A small window, for picking columns: a read for each row would cost more than the copying."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with self._opened() as descriptor:
            length = skipped + count * dtype.itemsize
            window = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=offset - skipped)
        return torch.frombuffer(window, dtype=dtype, offset=skipped)

    def bytes_at(self, offset: int, length: int) -> bytearray:
        if not 0 <= offset <= offset + length <= self.size:
            raise damaged(self.path, "the file ends too early")
        data = bytearray(length)
        self.read_into(offset, memoryview(data))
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

    def read_into(self, offset: int, buffer: memoryview) -> None:
        counts, places = self._marks
        first, last = bisect.bisect_right(counts, offset) - 1, bisect.bisect_left(counts, offset + len(buffer))
        try:
            data = self.file.bytes_at(places[first], places[last] - places[first]).decode().encode("latin-1")
        except UnicodeError as error:
            raise damaged(self.path, "an array's bytes are garbled") from error
        buffer[:] = data[offset - counts[first] :][: len(buffer)]


@dataclass(frozen=True)
class Crc:
    """The CRC-32 that a file records for a range of its bytes."""

    file: File
    start: int
    stop: int
    expected: int


def stored(
    file: File | Latin1Text,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    stop: int | None = None,
    crc: Crc | None = None,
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
    return Stored(tuple(shape), dtype, file, offset, strides, crc)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@dataclass(frozen=True, eq=False, repr=False)
class Stored(LazyTensor):
    file: File | Latin1Text
    offset: int
    strides: Shape
    crc: Crc | None

    @cached_property
    def watchers(self) -> list[Callable[[int, memoryview], None]]:
        """Each is shown the offset and the bytes of every read, so that checking them needs no read of its own."""
        return []

    @property
    def by_columns(self) -> bool:
        return self.ndim > 1 and self.strides[-1] > self.strides[-2]

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        offset = self.offset + sum(index * stride for index, stride in zip(start, self.strides)) * self.dtype.itemsize
        axes = sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=lambda axis: -self.strides[axis])
        in_file_order = out.as_strided([out.shape[axis] for axis in axes], [out.stride(axis) for axis in axes])
        self._gather(offset, tuple(self.strides[axis] for axis in axes), in_file_order)

    def _gather(self, offset: int, strides: Shape, out: torch.Tensor) -> None:
        """`strides` fall from the first axis to the last."""
        is_one_run = strides == row_major(out.shape)
        if is_one_run and out.is_contiguous():
            self.file.read_into(offset, raw_bytes(out))
            self._show(offset, out)
            return
        item, step = out.itemsize, strides[0]
        row = _span(out.shape[1:], strides[1:])
        if row * item > WINDOW_BYTES:
            for index in range(len(out)):
                self._gather(offset + index * step * item, strides[1:], out[index])
            return
        height = max(1, min(TILE_BYTES // (out[0].numel() * item), WINDOW_BYTES // (max(step, 1) * item)))
        for first in range(0, len(out), height):
            part, start = out[first : first + height], offset + first * step * item
            count = (len(part) - 1) * step + row
            if is_one_run or not isinstance(self.file, File):
                window = torch.empty(count, dtype=out.dtype, device="cpu")
                self.file.read_into(start, raw_bytes(window))
            else:
                window = self.file.mapped(start, count, out.dtype)
            self._show(start, window)
            _spread(window.as_strided(part.shape, strides), part)

    def _show(self, offset: int, values: torch.Tensor) -> None:
        for watcher in self.watchers:
            watcher(offset, raw_bytes(values))


def _spread(tile: torch.Tensor, out: torch.Tensor) -> None:
    if tile.ndim == 2 and out.stride(0) == 1 and tile.stride(0) * tile.itemsize % 256 == 0:
        # A column of such rows falls into a few cache sets, which makes transposing five times slower.
        width = tile.shape[1]
        tile = tile.new_empty(len(tile), width + -width % 128 + 32)[:, :width].copy_(tile)
    out.copy_(tile)
