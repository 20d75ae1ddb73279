"""Lazy tensors whose values are computed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch

from porting.errors import ShapeError
from porting.tensors.blocks import blocks
from porting.tensors.lazy import LazyTensor, Shape, finite, overflow
from porting.tensors.memory import converted


def _window(start: Shape, out: torch.Tensor) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(start, out.shape))


@dataclass(frozen=True, eq=False, repr=False)
class InMemory(LazyTensor):
    data: bytes

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        out.copy_(torch.frombuffer(bytearray(self.data), dtype=self.dtype).view(self.shape)[_window(start, out)])


@dataclass(frozen=True, eq=False, repr=False)
class Constant(LazyTensor):
    value: float = 0

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        out.fill_(self.value)


@dataclass(frozen=True, eq=False, repr=False)
class Identity(LazyTensor):
    def fill(self, start: Shape, out: torch.Tensor) -> None:
        out.zero_().diagonal(start[0] - start[1]).fill_(1)


@dataclass(frozen=True, eq=False, repr=False)
class MeanRow(LazyTensor):
    """Rows that each hold the mean of a matrix's rows."""

    matrix: LazyTensor

    @cached_property
    def _mean(self) -> torch.Tensor:
        total = torch.zeros(self.shape[1], dtype=torch.float64)
        for start, size in blocks(self.matrix):
            total[start[1] : start[1] + size[1]] += self.matrix.read(start, size).double().sum(0)
        return total / self.matrix.shape[0]

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        out.copy_(self._mean[_window(start, out)[1]])


@dataclass(frozen=True, eq=False, repr=False)
class Normalised(LazyTensor):
    """A matrix with each row scaled to length 1."""

    base: LazyTensor

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        rows = self.base.read((start[0], 0), (len(out), self.shape[1])).float()
        out.copy_(torch.nn.functional.normalize(rows)[:, start[1] : start[1] + out.shape[1]])


@dataclass(frozen=True, eq=False, repr=False)
class Sum(LazyTensor):
    """`base + scale * other`, rounded once."""

    base: LazyTensor
    other: LazyTensor
    scale: float = 1

    @classmethod
    def of(cls, base: LazyTensor, other: LazyTensor, scale: float = 1) -> Sum:
        if base.shape != other.shape:
            raise ShapeError(f"shapes {list(base.shape)} and {list(other.shape)} cannot be added")
        return cls(base.shape, torch.promote_types(base.dtype, torch.float32), base, other, scale)

    def cast(self, dtype: torch.dtype) -> LazyTensor:
        # torch adds 16-bit values in float32 and rounds once, so such a sum needs no wide copy.
        if self.base.dtype == self.other.dtype == dtype and self.scale == 1:
            return self if dtype == self.dtype else Sum(self.shape, dtype, self.base, self.other)
        return super().cast(dtype)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        size = tuple(out.shape)
        self.base.cast(self.dtype).fill(start, out)
        out.add_(self.other.read(start, size), alpha=self.scale)
        if not finite(out) and finite(self.base.read(start, size)) and finite(self.other.read(start, size)):
            raise overflow(self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class WithDelta(Sum):
    """A base plus its delta. The checks know it by its class, and run the two side by side until it is rounded."""

    def transpose(self, first: int = 0, second: int = 1) -> LazyTensor:
        return self.of(self.base.transpose(first, second), self.other.transpose(first, second)).cast(self.dtype)

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        return self.of(self.base.select(index, axis), self.other.select(index, axis)).cast(self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Adapted(LazyTensor):
    """`base + scale * up @ down` in float32. With `lengths` (DoRA), each row is then scaled to its length."""

    base: LazyTensor
    up: LazyTensor
    down: LazyTensor
    scale: float
    lengths: LazyTensor | None = None

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        (row, column), (height, width) = start, out.shape
        first, count = (column, width) if self.lengths is None else (0, self.shape[1])
        rank = self.down.shape[0]
        up = self.up.read((row, 0), (height, rank)).float()
        down = self.down.read((0, first), (rank, count)).float()
        if self.lengths is None:
            self.base.cast(self.dtype).fill(start, out)
            out.addmm_(up, down, alpha=self.scale)
            return
        merged = converted(self.base.read((row, 0), (height, count)), torch.float32).addmm_(up, down, alpha=self.scale)
        merged *= (self.lengths.read((row,), (height,)).float() / merged.norm(dim=1))[:, None]
        out.copy_(merged[:, column : column + width])
