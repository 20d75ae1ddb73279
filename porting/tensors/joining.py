"""Whole tensors from the pieces that ranks hold."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from porting.errors import ShapeError
from porting.tensors.lazy import LazyTensor, Shape, dtype_name, replaced


def join(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    axis %= first.ndim
    for part in parts:
        if part.dtype != first.dtype or replaced(part.shape, axis, 0) != replaced(first.shape, axis, 0):
            sizes = " and ".join(f"{dtype_name(piece.dtype)}{list(piece.shape)}" for piece in (first, part))
            raise ShapeError(f"pieces {sizes} cannot be joined")
    starts = (0, *accumulate(part.shape[axis] for part in parts))
    return Joined(replaced(first.shape, axis, starts[-1]), first.dtype, tuple(parts), axis, starts)


def paste(shape: Shape, pieces: Sequence[tuple[Shape, LazyTensor]], axis: int = 0) -> LazyTensor:
    """The tensor that pieces at the given corners cover, each element exactly once."""
    if axis == len(shape):
        if len(pieces) != 1:
            raise ShapeError("its pieces overlap" if pieces else "its pieces leave a hole")
        return pieces[0][1]
    if any(len(at) != len(shape) or piece.ndim != len(shape) for at, piece in pieces):
        raise ShapeError("a piece has the wrong number of axes")
    cuts = sorted({0, shape[axis], *(at[axis] + n for at, piece in pieces for n in (0, piece.shape[axis]))})
    if (cuts[0], cuts[-1]) != (0, shape[axis]):
        raise ShapeError("a piece lies outside it")
    slabs: list[list[tuple[Shape, LazyTensor]]] = [[] for _ in pairwise(cuts)]
    for at, piece in pieces:
        first, last = (bisect.bisect_left(cuts, at[axis] + n) for n in (0, piece.shape[axis]))
        for slab in range(first, last):
            slabs[slab].append((at, piece.narrow(axis, cuts[slab] - at[axis], cuts[slab + 1] - cuts[slab])))
    return join([paste(shape, slab, axis + 1) for slab in slabs], axis)


@dataclass(frozen=True, eq=False, repr=False)
class Joined(LazyTensor):
    parts: tuple[LazyTensor, ...]
    axis: int
    starts: Shape

    @property
    def by_columns(self) -> bool:
        return self.parts[0].by_columns

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        """One expert of a stack then reads, and depends on, only its own tensors."""
        if axis == self.axis and 0 <= index < self.shape[axis]:
            number = bisect.bisect_right(self.starts, index) - 1
            return self.parts[number].select(index - self.starts[number], axis)
        if axis < self.axis:
            return join([part.select(index, axis) for part in self.parts], self.axis - 1)
        return super().select(index, axis)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        first = position = start[self.axis]
        stop = first + out.shape[self.axis]
        while position < stop:
            index = bisect.bisect_right(self.starts, position) - 1
            length = min(stop, self.starts[index + 1]) - position
            corner = replaced(start, self.axis, position - self.starts[index])
            part = out if length == stop - first else out.narrow(self.axis, position - first, length)
            self.parts[index].fill(corner, part)
            position += length
