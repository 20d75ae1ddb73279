"""Tensors that lie in a file. No page of it stays mapped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from porting import limits
from porting.errors import damaged
from porting.storage import File
from porting.tensors.lazy import LazyTensor, Shape, row_major, run_of
from porting.tensors.memory import new_block, raw_bytes
from porting.tensors.transposing import transpose_into

TILE_BYTES = 2 << 20
"""Stays in the processor's cache while it is transposed or spread."""
WINDOW_BYTES = 8 << 20


@dataclass(frozen=True)
class Crc:
    """The CRC-32 that is recorded for a file, which is often a part of another."""

    file: File
    expected: int


def stored(
    file: File,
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
        raise damaged(file, "a tensor reaches past the end of its data, so the file is truncated or damaged")
    if count > max(span, 1 << 20):
        raise ValueError("a tensor is far larger than its data")
    return Stored(tuple(shape), dtype, file, offset, strides, crc)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


@dataclass(frozen=True, eq=False, repr=False)
class Stored(LazyTensor):
    file: File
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
        size = tuple(out.shape)
        if self._is_row_major and out.is_contiguous() and run_of(self.shape, start, size):
            self._read_run(offset, out)
            return
        axes = sorted((axis for axis, size in enumerate(out.shape) if size > 1), key=lambda axis: -self.strides[axis])
        in_file_order = out.as_strided([out.shape[axis] for axis in axes], [out.stride(axis) for axis in axes])
        self._gather(offset, tuple(self.strides[axis] for axis in axes), in_file_order)

    @cached_property
    def _is_row_major(self) -> bool:
        return self.strides == row_major(self.shape)

    def _read_run(self, offset: int, out: torch.Tensor) -> None:
        data = raw_bytes(out)
        self.file.read_into(offset, data)
        self._show(offset, data)

    def _gather(self, offset: int, strides: Shape, out: torch.Tensor) -> None:
        """`strides` fall from the first axis to the last."""
        is_one_run = strides == row_major(out.shape)
        if is_one_run and out.is_contiguous():
            self._read_run(offset, out)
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
            if is_one_run:
                window = new_block([count], out.dtype)
                self.file.read_into(start, raw_bytes(window))
            else:
                window = torch.frombuffer(self.file.window(start, count * item), dtype=out.dtype)
            self._show(start, raw_bytes(window))
            _spread(window.as_strided(part.shape, strides), part)

    def _show(self, offset: int, data: memoryview) -> None:
        for watcher in self.watchers:
            watcher(offset, data)


def _spread(tile: torch.Tensor, out: torch.Tensor) -> None:
    if tile.ndim == 2 and tile.stride(1) == out.stride(0) == 1:
        transpose_into(tile, out.T)
    else:
        out.copy_(tile)
