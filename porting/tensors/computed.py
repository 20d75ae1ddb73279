"""Lazy tensors whose values are computed."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch

from porting.errors import ShapeError
from porting.tensors.blocks import blocks
from porting.tensors.lazy import LazyTensor, Shape, finite, overflow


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
class Amended(LazyTensor):
    """Its base's values, changed in place. So whoever holds a block of the base need not read that again."""

    base: LazyTensor

    @property
    def beside(self) -> tuple[LazyTensor, ...]:
        """The other tensors of this shape that the change needs."""
        return ()

    @abstractmethod
    def amend(self, start: Shape, out: torch.Tensor, *beside: torch.Tensor) -> None:
        """Turn the base's block in `out` into ours."""

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.cast(self.dtype).fill(start, out)
        self.amend(start, out, *(tensor.read(start, tuple(out.shape)) for tensor in self.beside))


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Amended):
    """`base + scale * other`, rounded once."""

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

    @property
    def beside(self) -> tuple[LazyTensor, ...]:
        return (self.other,)

    def amend(self, start: Shape, out: torch.Tensor, *beside: torch.Tensor) -> None:
        (other,) = beside
        out.add_(other, alpha=self.scale)
        if not finite(out) and finite(other) and finite(self.base.read(start, tuple(out.shape))):
            raise overflow(self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class WithDelta(Sum):
    """A base plus its delta. The checks know it by its class, and run the two side by side until it is rounded."""

    def transpose(self, first: int = 0, second: int = 1) -> LazyTensor:
        return self.of(self.base.transpose(first, second), self.other.transpose(first, second)).cast(self.dtype)

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        return self.of(self.base.select(index, axis), self.other.select(index, axis)).cast(self.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Adapted(Amended):
    """`base + scale * up @ down` in float32. With `lengths` (DoRA), each row is then scaled to its length."""

    up: LazyTensor
    down: LazyTensor
    scale: float
    lengths: LazyTensor | None = None

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        if self.lengths is None or out.shape[1] == self.shape[1]:
            super().fill(start, out)
            return
        whole_rows = self.read((start[0], 0), (len(out), self.shape[1]))
        out.copy_(whole_rows.narrow(1, start[1], out.shape[1]))

    def amend(self, start: Shape, out: torch.Tensor, *beside: torch.Tensor) -> None:
        """With `lengths`, the block must have whole rows."""
        (row, column), (height, width) = start, out.shape
        rank = self.down.shape[0]
        up = self.up.read((row, 0), (height, rank)).float()
        down = self.down.read((0, column), (rank, width)).float()
        out.addmm_(up, down, alpha=self.scale)
        if self.lengths is not None:
            out *= (self.lengths.read((row,), (height,)).float() / out.norm(dim=1))[:, None]
