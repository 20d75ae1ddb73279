"""Work on matrices, a few rows at a time. Chores that are filled together share each read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from porting.processes import ProcessGroup
from porting.tensors import Amended, LazyTensor, Workers, converted

BLOCK_VALUES = 1 << 21
TALL_BLOCK_VALUES = 1 << 22


def _amendments(weight: LazyTensor) -> list[Amended]:
    """What turns the float32 block of the innermost base into the weight's own, in that order."""
    if isinstance(weight, Amended) and weight.dtype == torch.float32:
        return [*_amendments(weight.base), weight]
    return []


def reads_for(weights: Iterable[LazyTensor]) -> set[LazyTensor]:
    """The tensors whose blocks make up those of the weights."""
    reads = set()
    for weight in weights:
        amendments = _amendments(weight)
        reads.add(amendments[0].base if amendments else weight)
        reads.update(tensor for amendment in amendments for tensor in amendment.beside)
    return reads


def row_ranges(weight: LazyTensor, block_values: int) -> list[slice]:
    if not weight.numel:
        return []
    height = weight.shape[0]
    count = -(-weight.numel // block_values)
    if count > 1:
        count += count % 2  # an even number keeps two threads busy
    step = -(-height // count)
    return [slice(first, min(first + step, height)) for first in range(0, height, step)]


class Band:
    """The same rows of any matrix, each of which is read and widened once."""

    def __init__(self, span: slice, by_columns: bool) -> None:
        self.span = span
        self._by_columns = by_columns
        self._read: dict[LazyTensor, torch.Tensor] = {}
        self._widened: dict[LazyTensor, torch.Tensor] = {}
        self.are_wanted_later = True
        """If not, a block may be amended in place."""

    def read(self, weight: LazyTensor) -> torch.Tensor:
        if weight not in self._read:
            part = weight.narrow(0, self.span.start, self.span.stop - self.span.start)
            self._read[weight] = part.transpose().read().T if self._by_columns else part.read()
        return self._read[weight]

    def in_float32(self, weight: LazyTensor) -> torch.Tensor:
        amendments = _amendments(weight)
        if not amendments:
            return self._widen(weight)
        block = self._widen(amendments[0].base)
        if self.are_wanted_later:
            block = block.clone()
        for amendment in amendments:
            amendment.amend((self.span.start, 0), block, *map(self.read, amendment.beside))
        return block

    def _widen(self, weight: LazyTensor) -> torch.Tensor:
        if weight not in self._widened:
            block = self.read(weight)
            wide = converted(block.T, torch.float32).T if self._by_columns else converted(block, torch.float32)
            self._widened[weight] = wide
        return self._widened[weight]


@dataclass(eq=False)
class Chore(ABC):
    weights: Sequence[LazyTensor]
    """Matrices of one shape, of which only the last may be amended."""
    is_partial: bool = field(default=False, init=False)
    """Other processes took some of the rows."""

    @cached_property
    def reads(self) -> set[LazyTensor]:
        return reads_for(self.weights)

    @abstractmethod
    def take(self, band: Band) -> None:
        """Several threads call this at once, each with another band."""


@dataclass(frozen=True)
class Crew:
    """Those who fill chores."""

    workers: Workers
    """For one chore."""
    most_threads: int
    processes: ProcessGroup
    turn: AbstractContextManager[object]

    def fill(self, chores: Sequence[Chore]) -> None:
        *earlier, last = sorted(chores, key=lambda chore: len(_amendments(chore.weights[-1])))
        weights = [weight for chore in chores for weight in chore.weights]
        by_columns = all(weight.by_columns for weight in weights)
        is_tall = any(weight.by_columns for weight in weights)

        def visit(span: slice) -> None:
            band = Band(span, by_columns)
            with self.turn:
                for chore in earlier:
                    chore.take(band)
                band.are_wanted_later = False
                last.take(band)

        block_values = TALL_BLOCK_VALUES if is_tall else BLOCK_VALUES
        if len(reads_for(weights)) > 1:
            block_values //= 2  # so that all their blocks stay in the processor's cache
        spans = row_ranges(weights[0], block_values)
        own_spans = self.processes.own_share(spans) if len(spans) > 1 else spans
        for chore in chores:
            chore.is_partial = len(own_spans) < len(spans)
        threads = min(self.workers.count * len(chores), self.most_threads)
        replace(self.workers, count=threads).each(visit, own_spans)
