"""Passes that run side by side on one base meet at each of its matrices, so that it is read and dequantised once."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from porting.tensors import Amended, LazyTensor


def amendments(weight: LazyTensor) -> list[Amended]:
    """What turns the float32 block of a weight's foundation into its own, in that order."""
    if isinstance(weight, Amended) and weight.dtype == torch.float32:
        return [*amendments(weight.base), weight]
    return []


def foundation(weight: LazyTensor) -> LazyTensor:
    steps = amendments(weight)
    return steps[0].base if steps else weight


@dataclass(eq=False)
class ProductOrder:
    """For `inputs @ weight.T`."""

    inputs: torch.Tensor
    weight: LazyTensor
    outputs: Future[torch.Tensor] = field(default_factory=Future)


@dataclass(eq=False)
class Seat:
    """One pass's."""

    meeting: Meeting
    foundations: set[LazyTensor]
    step: int = 0
    waits_with: ProductOrder | None = None
    to_fill: list[ProductOrder] = field(default_factory=list)


class Meeting:
    def __init__(self) -> None:
        self._seats: list[Seat] = []
        self._changed = threading.Condition()

    @contextmanager
    def seat(self, weights: Iterable[LazyTensor]) -> Iterator[Seat]:
        seat = Seat(self, set(map(foundation, weights)))
        with self._changed:
            self._seats.append(seat)
        try:
            yield seat
        finally:
            with self._changed:
                self._seats.remove(seat)
                self._changed.notify_all()

    def move(self, seat: Seat, step: int) -> None:
        """Call this before the pass waits for that step, or it could wait for another that waits for it."""
        if step > seat.step:
            with self._changed:
                seat.step = step
                self._changed.notify_all()

    def place(self, seat: Seat, order: ProductOrder) -> list[ProductOrder]:
        """Waits for the others. One of them gets all orders on that foundation, and must fill them."""
        shared = foundation(order.weight)

        def may_yet_come(other: Seat) -> bool:
            is_busy_in_this_step = other.step == seat.step and other.waits_with is None
            return shared in other.foundations and (other.step < seat.step or is_busy_in_this_step)

        with self._changed:
            seat.waits_with = order
            self._changed.wait_for(lambda: seat.waits_with is None or not any(map(may_yet_come, self._seats)))
            if seat.waits_with:
                self._hand_out(shared)
            orders, seat.to_fill = seat.to_fill, []
            return orders

    def _hand_out(self, shared: LazyTensor) -> None:
        """Always to the pass with the most to do, since each thread keeps the memory that its blocks once needed."""
        waiting = {seat: seat.waits_with for seat in self._seats if seat.waits_with}
        met = {seat: order for seat, order in waiting.items() if foundation(order.weight) is shared}
        max(met, key=lambda seat: len(amendments(met[seat].weight))).to_fill = list(met.values())
        for seat in met:
            seat.waits_with = None
        if len(met) > 1:
            self._changed.notify_all()
