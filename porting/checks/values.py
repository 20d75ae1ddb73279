"""Comparing tensors value by value, where no forward pass is needed or none reached them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from porting.checks.machine import Machine, reach
from porting.forward.chores import Band, Chore
from porting.forward.meeting import Seat
from porting.modeling.meta_model import Loaded
from porting.tensors import LazyTensor, blocks, walk

Tensors = Mapping[str, LazyTensor]
Same = Callable[[torch.Tensor, torch.Tensor], bool]


@dataclass(eq=False)
class _ComparisonChore(Chore):
    same: Same
    differs: bool = False

    def take(self, band: Band) -> None:
        if not self.same(*map(band.read, self.weights)):
            self.differs = True


def _is_same(theirs: LazyTensor, ours: LazyTensor, same: Same, machine: Machine, seat: Seat | None) -> bool:
    """Of several processes, each compares its share of the blocks."""
    if seat and ours.ndim == 2:  # a pass may want the same blocks
        chore = _ComparisonChore((theirs, ours), same)
        machine.fill(chore, seat)
        return not chore.differs
    hardest_to_read = max(theirs, ours, key=lambda tensor: (tensor.by_columns, tensor.dtype.itemsize))
    ranges = machine.processes.own_share(list(blocks(hardest_to_read)))
    return all(machine.workers.each(lambda block: same(theirs.read(*block), ours.read(*block)), ranges))


def _pieces(name: str, theirs: LazyTensor, ours: LazyTensor) -> Iterator[tuple[str, LazyTensor, LazyTensor]]:
    """A stack of experts is compared expert by expert, since each is a tensor of its own on the disk."""
    if ours.ndim != 3 or "experts" not in name:
        yield name, theirs, ours
        return
    for number in range(ours.shape[0]):
        yield f"{name}[{number}]", theirs.select(number), ours.select(number)


def differing(
    ours: Loaded,
    theirs: Mapping[str, LazyTensor],
    same: Same,
    machine: Machine,
    unreached: Collection[LazyTensor] | None = None,
) -> list[str]:
    """The names whose values differ. With `unreached`, only what reads one of those tensors is compared."""
    if unreached is not None and not unreached:
        return []
    wanted = set(ours.tensors.values()) if unreached is None else unreached
    advance = machine.progress("Comparing values", sum(tensor.nbytes for tensor in wanted))
    names = []
    compared = set()
    with machine.seat([*theirs.values(), *ours.tensors.values()]) as seat:
        for name, whole in ours.tensors.items():
            other = theirs.get(name)
            if (whole, other) in compared:  # a tied alias
                continue
            compared.add((whole, other))
            reach(ours.origins[name], seat)
            if other is None or other.shape != whole.shape:
                names.append(name)
                continue
            for label, their_piece, piece in _pieces(name, other, whole):
                if unreached is None or any(tensor in unreached for tensor in walk([piece])):
                    if not _is_same(their_piece, piece, same, machine, seat):
                        names.append(label)
                    advance(piece)
    return list(dict.fromkeys(name for found in machine.processes.gather(names) for name in found))


def cut_to_fit(theirs: Tensors, ours: Tensors) -> Tensors:
    """The logits were judged for their width already, so a vocabulary is compared on the rows that both have."""
    fitted = dict(theirs)
    for name, tensor in ours.items():
        other = theirs.get(name)
        if other is not None and other.ndim == tensor.ndim == 2 and other.shape[0] > tensor.shape[0]:
            fitted[name] = other.narrow(0, 0, tensor.shape[0])
    return fitted
