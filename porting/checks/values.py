"""Comparing tensors value by value, where no forward pass is needed or none reached them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Executor

import torch

from porting.tensors import LazyTensor, blocks, walk

Same = Callable[[torch.Tensor, torch.Tensor], bool]
Weights = Mapping[str, LazyTensor]


def _is_same(theirs: LazyTensor | None, ours: LazyTensor, same: Same, pool: Executor) -> bool:
    if theirs is None or theirs.shape != ours.shape:
        return False
    widest = max(theirs, ours, key=lambda tensor: (tensor.by_columns, tensor.dtype.itemsize))
    ranges = list(blocks(widest))
    compare_all = pool.map if len(ranges) > 1 else map
    return all(compare_all(lambda block: same(theirs.read(*block), ours.read(*block)), ranges))


def _pieces(
    name: str, theirs: LazyTensor | None, ours: LazyTensor
) -> Iterator[tuple[str, LazyTensor | None, LazyTensor]]:
    """A stack of experts is compared expert by expert, since each is a tensor of its own on the disk."""
    if theirs is None or theirs.shape != ours.shape or ours.ndim != 3 or "experts" not in name:
        yield name, theirs, ours
        return
    for number in range(ours.shape[0]):
        yield f"{name}[{number}]", theirs.select(number), ours.select(number)


def differing(
    ours: Weights,
    theirs: Weights,
    same: Same,
    pool: Executor,
    advance: Callable[[LazyTensor], None],
    unreached: Collection[LazyTensor] | None = None,
) -> list[str]:
    """The names whose values differ. With `unreached`, only what reads one of those tensors is compared."""
    names = []
    compared = set()
    for name, whole in ours.items():
        pair = (whole, theirs.get(name))
        if pair in compared:  # a tied alias
            continue
        compared.add(pair)
        for label, their_piece, piece in _pieces(name, theirs.get(name), whole):
            if unreached is not None and not any(tensor in unreached for tensor in walk([piece])):
                continue
            if not _is_same(their_piece, piece, same, pool):
                names.append(label)
            advance(piece)
    return names
