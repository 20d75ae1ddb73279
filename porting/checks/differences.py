"""How far one tensor is from another, in one pass over both."""

import math

import torch

from porting.checks.parity import HUGE
from porting.findings import Difference
from porting.overlays.delta import has_new_tokens
from porting.tensors import LazyTensor, Shape, Workers, blocks, converted, new_block, same_bits

Sums = tuple[int, float, float, float]
"""Changed values, the largest change, the sum of the squared changes, and that of the first's squares."""


def _sums(first: torch.Tensor, second: torch.Tensor) -> Sums:
    wide = torch.promote_types(torch.promote_types(first.dtype, second.dtype), torch.float32)
    values = converted(first, wide).view(-1)
    if first.dtype == second.dtype and same_bits(first, second):
        return 0, 0, 0, values.dot(values).item()
    change = torch.sub(converted(second, wide).view(-1), values, out=new_block(values.shape, wide))
    largest = max(map(abs, map(float, torch.aminmax(change))))
    return int(change.count_nonzero()), _finite(largest), change.dot(change).item(), values.dot(values).item()


def _finite(value: float) -> float:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else HUGE


def difference(name: str, first: LazyTensor | None, second: LazyTensor | None, workers: Workers) -> Difference:
    if first is None or second is None:
        present = first or second
        return Difference("only in first" if first else "only in second", present.numel if present else 0)
    has_grown = has_new_tokens(name, first, second)
    if first.shape != second.shape and not has_grown:
        return Difference("other shape", second.numel)

    def compare(block: tuple[Shape, Shape]) -> Sums:
        return _sums(first.read(*block), second.read(*block))

    counts, largest, changes, sizes = zip((0, 0, 0, 0), *workers.each(compare, list(blocks(first))))
    relative = math.sqrt(sum(changes) / (sum(sizes) or sum(changes) or 1))
    measures = second.numel, sum(counts), max(largest), _finite(relative)
    if has_grown:
        return Difference("grown", *measures)
    return Difference("changed" if sum(counts) else "equal", *measures)


def unequal_values(first: LazyTensor, second: LazyTensor, workers: Workers) -> int:
    return sum(
        workers.each(
            lambda block: int((first.read(*block) != second.read(*block)).count_nonzero()), list(blocks(first))
        )
    )
