"""The lazy tensor, and the views that rearrange one without reading it."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar

import torch

from porting.errors import CheckFailed, ShapeError
from porting.tensors.memory import new_block

Shape = tuple[int, ...]
WIDENED_BYTES = 4 << 20


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def finite(block: torch.Tensor) -> bool:
    if not block.is_floating_point() or not block.numel():
        return True
    # A sum is the cheapest pass, and only one that overflows needs a second look.
    return math.isfinite(block.sum()) or all(math.isfinite(extreme) for extreme in torch.aminmax(block))


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def run_of(shape: Shape, start: Shape, size: Shape) -> tuple[int, int] | None:
    """Where a block begins and ends in row-major order. None if it is not one unbroken run of elements."""
    axis = next((axis for axis, length in enumerate(size) if length > 1), len(shape))
    if size[axis + 1 :] != shape[axis + 1 :]:
        return None
    first = sum(index * stride for index, stride in zip(start, row_major(shape)))
    return first, first + math.prod(size)


@dataclass(frozen=True, eq=False, repr=False)
class LazyTensor(ABC):
    shape: Shape
    dtype: torch.dtype
    is_its_operand: ClassVar[bool] = False
    """It only stands for one other tensor, which it finds when it is first read."""

    @abstractmethod
    def fill(self, start: Shape, out: torch.Tensor) -> None:
        """Write the block that begins at `start` into `out`, which has our dtype, any strides, and is not empty."""

    def read(self, start: Shape | None = None, size: Shape | None = None) -> torch.Tensor:
        out = new_block(self.shape if size is None else size, self.dtype)
        if out.numel():
            self.fill(start or (0,) * self.ndim, out)
        return out

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def by_columns(self) -> bool:
        """Whether a row is scattered over the file, so that tall blocks are cheaper to read."""
        base = getattr(self, "base", None)
        return base is not None and base.by_columns

    def operands(self) -> Iterator[LazyTensor]:
        """The lazy tensors that this one reads."""
        for field in fields(self):
            value = getattr(self, field.name)
            for item in value if isinstance(value, tuple) else (value,):
                if isinstance(item, LazyTensor):
                    yield item

    @cached_property
    def digest(self) -> str:
        """Equal for tensors that compute the same values from the same, unchanged files."""
        recipe = [type(self).__name__, *(getattr(self, field.name) for field in fields(self))]
        return hashlib.sha256(repr(recipe).encode()).hexdigest()

    def __repr__(self) -> str:
        return f"<{dtype_name(self.dtype)}{list(self.shape)} {self.digest}>"

    def narrow(self, axis: int, start: int, length: int) -> LazyTensor:
        axis %= self.ndim
        if not 0 <= start <= start + length <= self.shape[axis]:
            raise ShapeError(f"elements {start} to {start + length} lie outside a tensor of shape {list(self.shape)}")
        if length == self.shape[axis]:
            return self
        return Narrowed(replaced(self.shape, axis, length), self.dtype, self, axis, start)

    def split(self, sizes: Sequence[int], axis: int = 0) -> list[LazyTensor]:
        if sum(sizes) != self.shape[axis]:
            raise ShapeError(f"{self.shape[axis]} rows cannot be cut into {list(sizes)}")
        parts, start = [], 0
        for size in sizes:
            parts.append(self.narrow(axis, start, size))
            start += size
        return parts

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        return Squeezed(self.shape[:axis] + self.shape[axis + 1 :], self.dtype, self.narrow(axis, index, 1), axis)

    def reshape(self, shape: Sequence[int]) -> LazyTensor:
        if -1 in shape:
            shape = [self.numel // -math.prod(shape) if size == -1 else size for size in shape]
        if math.prod(shape) != self.numel or min(shape, default=0) < 0:
            raise ShapeError(f"{self.numel} elements do not make a tensor of shape {list(shape)}")
        return self if tuple(shape) == self.shape else Reshaped(tuple(shape), self.dtype, self)

    def transpose(self, first: int = 0, second: int = 1) -> LazyTensor:
        first, second = first % self.ndim, second % self.ndim
        return SwappedAxes(_swapped(self.shape, first, second), self.dtype, self, first, second)

    def reorder_rows(self, period: int, picks: Sequence[int]) -> LazyTensor:
        """From each run of `period` rows, take the rows `picks` in that order."""
        if self.shape[0] % period:
            raise ShapeError(f"{self.shape[0]} rows are no multiple of {period}")
        shape = replaced(self.shape, 0, self.shape[0] // period * len(picks))
        return Reordered(shape, self.dtype, self, period, tuple(picks))

    def cast(self, dtype: torch.dtype) -> LazyTensor:
        return self if dtype == self.dtype else Cast(self.shape, dtype, self)


def walk(tensors: Iterable[LazyTensor], seen: set[LazyTensor] | None = None) -> Iterator[LazyTensor]:
    """These tensors and all that they read, each once. Those in `seen` are skipped, and the others are added to it."""
    seen = set() if seen is None else seen
    pending = list(tensors)
    while pending:
        tensor = pending.pop()
        if tensor not in seen:
            seen.add(tensor)
            pending.extend(tensor.operands())
            yield tensor


def _swapped(values: Shape, first: int, second: int) -> Shape:
    return replaced(replaced(values, first, values[second]), second, values[first])


@dataclass(frozen=True, eq=False, repr=False)
class Narrowed(LazyTensor):
    base: LazyTensor
    axis: int
    offset: int

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.fill(replaced(start, self.axis, start[self.axis] + self.offset), out)


@dataclass(frozen=True, eq=False, repr=False)
class Squeezed(LazyTensor):
    base: LazyTensor
    axis: int

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.fill((*start[: self.axis], 0, *start[self.axis :]), out.unsqueeze(self.axis))


@dataclass(frozen=True, eq=False, repr=False)
class SwappedAxes(LazyTensor):
    base: LazyTensor
    first: int
    second: int

    @property
    def by_columns(self) -> bool:
        return not self.base.by_columns

    def transpose(self, first: int = 0, second: int = 1) -> LazyTensor:
        undoes = {first % self.ndim, second % self.ndim} == {self.first, self.second}
        return self.base if undoes else super().transpose(first, second)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.fill(_swapped(start, self.first, self.second), out.transpose(self.first, self.second))


@dataclass(frozen=True, eq=False, repr=False)
class Reordered(LazyTensor):
    base: LazyTensor
    period: int
    picks: tuple[int, ...]

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        rows = torch.arange(start[0], start[0] + len(out))
        wanted = rows // len(self.picks) * self.period + torch.tensor(self.picks)[rows % len(self.picks)]
        first, last = int(wanted.min()), int(wanted.max())
        around = self.base.read((first, *start[1:]), (last - first + 1, *out.shape[1:]))
        torch.index_select(around, 0, wanted - first, out=out)


@dataclass(frozen=True, eq=False, repr=False)
class Reshaped(LazyTensor):
    base: LazyTensor

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        only_adds_this_axis = (index, axis) == (0, 0) and self.shape == (1, *self.base.shape)
        return self.base if only_adds_this_axis else super().select(index, axis)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        run = run_of(self.shape, start, tuple(out.shape))
        if run and out.is_contiguous():
            flat = out.view(-1)
            for corner, size in _boxes(self.base.shape, *run):
                self.base.fill(corner, flat[: math.prod(size)].view(size))
                flat = flat[math.prod(size) :]
            return
        # Not one run of elements: read whole rows, a few at a time, and keep the wanted part.
        axis = next((axis for axis, size in enumerate(out.shape) if size > 1), self.ndim)
        tail = self.shape[axis + 1 :]
        step = WIDENED_BYTES // (math.prod(tail) * self.dtype.itemsize)
        for done in range(0, out.shape[axis], step or 1):
            part = out.narrow(axis, done, min(step or 1, out.shape[axis] - done))
            corner = replaced(start, axis, start[axis] + done)
            if not step:
                self.fill(corner, part)
                continue
            rows = self.read(corner[: axis + 1] + (0,) * len(tail), (*part.shape[: axis + 1], *tail))
            for inner in range(axis + 1, self.ndim):
                rows = rows.narrow(inner, start[inner], out.shape[inner])
            part.copy_(rows)


def _boxes(shape: Shape, first: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The few boxes that cover elements `first` to `stop` of a tensor, in order."""
    if not shape:
        yield (), ()
        return
    strides = row_major(shape)
    while first < stop:
        corner = tuple(first // stride % size for stride, size in zip(strides, shape))
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= stop - first)
        count = min((stop - first) // strides[axis], shape[axis] - corner[axis])
        yield corner, (1,) * axis + (count, *shape[axis + 1 :])
        first += count * strides[axis]


def overflow(dtype: torch.dtype) -> CheckFailed:
    wider = "float32" if dtype != torch.float16 else "bfloat16 or float32"
    return CheckFailed(f"a value is too large for {dtype_name(dtype)}. Use --dtype {wider}.")


@dataclass(frozen=True, eq=False, repr=False)
class Cast(LazyTensor):
    base: LazyTensor

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        return self.base.select(index, axis).cast(self.dtype)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        values = self.base.read(start, tuple(out.shape))
        out.copy_(values)
        narrower = torch.finfo(self.dtype).max < torch.finfo(values.dtype).max
        if narrower and not finite(out) and (out.isinf() & values.isfinite()).any():
            raise overflow(self.dtype)
