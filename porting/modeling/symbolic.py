"""A stand-in for a torch tensor, so that transformers' own weight conversions can run on lazy tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from porting.tensors import Constant, LazyTensor, join


@dataclass(frozen=True, eq=False)
class Symbolic:
    lazy: LazyTensor
    sources: tuple[str, ...] = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.cat, torch.stack):
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            parts = [part.unsqueeze(axis) if function is torch.stack else part for part in args[0]]
            dtype = reduce(torch.promote_types, {part.dtype for part in parts})
            sources = tuple(dict.fromkeys(name for part in parts for name in part.sources))
            return cls(join([part.lazy.cast(dtype) for part in parts], axis), sources)
        return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))

    def _as(self, lazy: LazyTensor) -> Symbolic:
        return Symbolic(lazy, self.sources)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The conversions tell a tensor from a list of them with `isinstance`."""
        return torch.Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.lazy.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.lazy.dtype

    @property
    def ndim(self) -> int:
        return self.lazy.ndim

    def size(self, dim: int) -> int:
        return self.lazy.shape[dim]

    def contiguous(self) -> Symbolic:
        return self

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list[Symbolic]:
        if isinstance(sizes, int):
            sizes = [min(sizes, self.size(dim) - start) for start in range(0, self.size(dim), sizes)]
        return [self._as(part) for part in self.lazy.split(sizes, dim)]

    def chunk(self, chunks: int, dim: int = 0) -> list[Symbolic]:
        return self.split(-(-self.size(dim) // chunks), dim)

    def squeeze(self, dim: int) -> Symbolic:
        return self._as(self.lazy.select(0, dim % self.ndim)) if self.size(dim) == 1 else self

    def unsqueeze(self, dim: int) -> Symbolic:
        dim %= self.ndim + 1
        return self.reshape(*self.shape[:dim], 1, *self.shape[dim:])

    def transpose(self, dim0: int, dim1: int) -> Symbolic:
        return self._as(self.lazy.transpose(dim0, dim1))

    def reshape(self, *shape: Any) -> Symbolic:
        return self._as(self.lazy.reshape(shape if isinstance(shape[0], int) else tuple(shape[0])))

    view = reshape

    def flatten(self, first: int = 0, last: int = -1) -> Symbolic:
        return self.reshape(*self.shape[:first], -1, *self.shape[last % self.ndim + 1 :])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Symbolic:
        return self.reshape(*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def new_zeros(self, *shape: int) -> Symbolic:
        return self._as(Constant(shape, self.dtype))

    def to(self, dtype: torch.dtype) -> Symbolic:
        """The plan chooses the dtype."""
        return self

    def __getitem__(self, index: Any) -> Symbolic:
        """By ranges and by lists of positions."""
        lazy = self.lazy
        for axis, part in enumerate(index if isinstance(index, tuple) else (index,)):
            if isinstance(part, list):
                lazy = join([lazy.narrow(axis, position, 1) for position in part], axis)
                continue
            wanted = range(lazy.shape[axis])[part]
            if not isinstance(wanted, range) or wanted.step != 1:
                raise NotImplementedError(f"the index {part}")
            lazy = lazy.narrow(axis, wanted.start, len(wanted))
        return self._as(lazy)
