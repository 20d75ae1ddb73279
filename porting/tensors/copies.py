"""Tensors that a checkpoint stores more than once. The copies are compared as the blocks go by."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from porting.errors import Damaged, ShapeError
from porting.tensors.coverage import Coverage
from porting.tensors.lazy import LazyTensor, Shape, run_of
from porting.tensors.memory import converted, raw_bytes

FEWEST_ROUNDED_VALUES = 32
"""Training code clamps some small tensors in place, such as a logit scale, and only the rounded copy sees that."""


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    word = np.uint8 if first.nbytes % 8 or second.nbytes % 8 else np.uint64
    ours, theirs = (np.frombuffer(raw_bytes(block.contiguous()), word) for block in (first, second))
    return np.array_equal(ours, theirs)


def same_but_for_rounding(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one is the other, or the other after a stay in 16 bits."""
    if not (first.is_floating_point() and second.is_floating_point()):
        return torch.equal(first, second)
    for original, copy in ((first, second), (second, first)):
        for way in (copy.dtype, torch.bfloat16, torch.float16):
            if same_bits(original.to(way).to(copy.dtype), copy):
                return True
    return False


@dataclass(frozen=True, eq=False, repr=False)
class Agreed(LazyTensor):
    """A tensor of which several ranks hold a copy."""

    base: LazyTensor
    copies: tuple[LazyTensor, ...]
    holders: tuple[str, ...]

    @classmethod
    def among(cls, copies: Sequence[tuple[str, LazyTensor]]) -> LazyTensor:
        holders, (base, *others) = zip(*copies)
        for holder, other in zip(holders[1:], others):
            if (other.shape, other.dtype) != (base.shape, base.dtype):
                raise ShapeError(f"the copies in {holders[0]} and {holder} differ in shape or dtype")
        return cls(base.shape, base.dtype, base, tuple(others), holders) if others else base

    @cached_property
    def compared(self) -> Coverage:
        """The values, counted in row-major order, on which the copies are known to agree."""
        return Coverage()

    def agree(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        return same_bits(ours, theirs)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.fill(start, out)
        size = tuple(out.shape)
        run = run_of(self.shape, start, size)
        gaps = self.compared.gaps(*run) if run else []  # scattered blocks are left to the audit
        if not gaps:
            return
        for holder, other in zip(self.holders[1:], self.copies):
            if not self.agree(out, other.read(start, size)):
                raise Damaged(
                    f"{self.holders[0]} and {holder} should hold the same values and do not. "
                    "They come from different steps or runs, or one is damaged: use the files of one save."
                )
        for gap in gaps:
            self.compared.add(gap)


@dataclass(frozen=True, eq=False, repr=False)
class Master(Agreed):
    """A float32 weight of which the checkpoint also keeps a rounded copy."""

    @classmethod
    def of(cls, master: LazyTensor, rounded: LazyTensor, holders: tuple[str, str]) -> LazyTensor:
        if rounded.shape != master.shape or master.numel < FEWEST_ROUNDED_VALUES:
            return master
        return cls(master.shape, master.dtype, master, (rounded,), holders)

    def agree(self, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        if same_bits(converted(ours, theirs.dtype), theirs):
            return True
        # An offloaded optimizer may truncate where torch rounds, and flush the smallest values to zero.
        limits = torch.finfo(theirs.dtype)
        return torch.allclose(theirs.to(ours.dtype), ours, rtol=limits.eps, atol=limits.tiny, equal_nan=True)
