"""Taking the rounding out of a written tensor, so that the mapping can be judged in float32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from porting.plan import Plan
from porting.tensors import (
    Amended,
    LazyTensor,
    MeanRow,
    Normalised,
    Shape,
    Sum,
    converted,
    same_bits,
    same_but_for_rounding,
    walk,
)

PRODUCT_NOISE = 1e-6
"""A product may differ in its last bit with the shape of the block, and then round the other way."""


def where_rounded(exact: torch.Tensor, written: torch.Tensor) -> torch.Tensor | None:
    """Which written values are the rounding of the exact ones. None if all are."""
    if same_bits(converted(exact, written.dtype), written):
        return None
    if not (exact.is_floating_point() and written.is_floating_point()):
        return exact == written
    limits, size = torch.finfo(written.dtype), exact.abs().double()
    slack = limits.eps * size.clamp(min=limits.tiny) + PRODUCT_NOISE * size.max()
    return (exact.double() - written.double()).abs() <= slack


def is_rounding(exact: torch.Tensor, written: torch.Tensor) -> bool:
    mask = where_rounded(exact, written)
    return mask is None or bool(mask.all())


@dataclass(frozen=True, eq=False, repr=False)
class Unrounded(Amended):
    """The exact value wherever the written one is its rounding. Any other written value stays, and so shows."""

    written: LazyTensor

    @classmethod
    def of(cls, exact: LazyTensor, written: LazyTensor) -> Unrounded:
        return cls(exact.shape, exact.dtype, exact, written)

    @property
    def by_columns(self) -> bool:
        return False

    def select(self, index: int, axis: int = 0) -> LazyTensor:
        return self.of(self.base.select(index, axis), self.written.select(index, axis))

    @property
    def beside(self) -> tuple[LazyTensor, ...]:
        return (self.written,)

    def amend(self, start: Shape, out: torch.Tensor, *beside: torch.Tensor) -> None:
        (written,) = beside
        mask = where_rounded(out, written)
        if mask is not None:
            out.copy_(torch.where(mask, out, written))


def _is_narrower(written: LazyTensor, exact: LazyTensor) -> bool:
    if written.shape != exact.shape or not written.dtype.is_floating_point:
        return False
    return torch.promote_types(exact.dtype, written.dtype) != written.dtype


def without_rounding(written: Mapping[str, LazyTensor], exact: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Only the tensors that were rounded."""
    rounded = [name for name in exact if name in written and _is_narrower(written[name], exact[name])]
    return {name: Unrounded.of(exact[name], written[name]) for name in rounded}


def same_after_any_rounding(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    """Either side may have been merged in float32 and rounded by another tool."""
    if same_but_for_rounding(theirs, ours):
        return True
    narrow, wide = sorted((theirs, ours), key=lambda block: block.itemsize)
    return is_rounding(wide, narrow)


def with_rounded_codes(plan: Plan) -> Plan:
    """Both sides of a check share the dequantiser, so they may share its rounding too, which saves a pass.

    That holds where a weight is only moved on its way to the output.
    """
    checkpoint = plan.checkpoint
    if not checkpoint.raw.dequantised or checkpoint.changes or plan.bases or len(checkpoint.raw.ranks) > 1:
        return plan
    steps = walk((planned.exact for planned in plan.tensors.values()), seen=set(checkpoint.tensors.values()))
    if any(isinstance(step, Sum | Normalised | MeanRow) for step in steps):
        return plan
    tensors, sources = dict(plan.tensors), dict(checkpoint.tensors)
    for name, planned in plan.tensors.items():
        if not checkpoint.raw.dequantised.keys().isdisjoint(planned.sources):
            tensors[name] = replace(planned, exact=planned.stored)
            sources |= {source: checkpoint.tensors[source].cast(planned.dtype) for source in planned.sources}
    return replace(plan, tensors=tensors, checkpoint=replace(checkpoint, tensors=sources))
