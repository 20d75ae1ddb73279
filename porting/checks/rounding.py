"""Taking the rounding out of a written tensor, so that the mapping can be judged in float32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from porting.tensors import LazyTensor, Shape, same_bits


@dataclass(frozen=True, eq=False, repr=False)
class Unrounded(LazyTensor):
    """The exact value wherever the written one is its rounding. Any other written value stays, and so shows."""

    base: LazyTensor
    written: LazyTensor

    @property
    def by_columns(self) -> bool:
        return False

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self.base.fill(start, out)
        written = self.written.read(start, tuple(out.shape))
        if not same_bits(out.to(written.dtype, memory_format=torch.contiguous_format), written):
            limits = torch.finfo(written.dtype)
            # A product may differ in its last bit with the shape of the block, and then round the other way.
            slack = limits.eps * out.abs().clamp(min=limits.tiny) + 1e-6 * out.abs().max()
            out.copy_(torch.where((out - written).abs() <= slack, out, written))


def without_rounding(written: Mapping[str, LazyTensor], exact: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Only the tensors that were rounded."""
    return {
        name: Unrounded(wide.shape, wide.dtype, wide, written[name])
        for name, wide in exact.items()
        if name in written
        and wide.shape == written[name].shape
        and written[name].dtype.is_floating_point
        and torch.promote_types(wide.dtype, written[name].dtype) != written[name].dtype
    }
