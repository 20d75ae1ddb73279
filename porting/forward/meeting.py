"""Passes that run side by side meet at each matrix that they share, so that it is read and dequantised once."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

from porting.forward.chores import Chore, Crew, reads_for
from porting.tensors import LazyTensor


@dataclass(eq=False)
class Seat:
    """One pass's."""

    meeting: Meeting
    reads: set[LazyTensor]
    step: int = 0
    waits_with: Chore | None = None
    party: Party | None = None


@dataclass(frozen=True)
class Party:
    """Those who met. The first fills all their chores."""

    chores: dict[Seat, Chore]
    filled: Future[None] = field(default_factory=Future)


class Meeting:
    def __init__(self) -> None:
        self._seats: list[Seat] = []
        self._changed = threading.Condition()

    @contextmanager
    def seat(self, weights: Iterable[LazyTensor]) -> Iterator[Seat]:
        seat = Seat(self, reads_for(weights))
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

    def fill(self, seat: Seat, chore: Chore, crew: Crew) -> None:
        """Together with the chores of all who want the same blocks."""
        party = self._wait_for_party(seat, chore)
        # Always the same pass does the work, since each thread keeps the memory that its blocks once needed.
        if seat is next(iter(party.chores)):
            try:
                crew.fill(list(party.chores.values()))
            except BaseException as error:
                party.filled.set_exception(error)
                raise
            party.filled.set_result(None)
        party.filled.result()

    def _wait_for_party(self, seat: Seat, chore: Chore) -> Party:
        with self._changed:
            seat.waits_with, seat.party = chore, None
            self._changed.wait_for(lambda: seat.party or self._have_all_come(seat, chore))
            if seat.party:
                return seat.party
            party = Party(self._linked_with(chore)[0])
            for member in party.chores:
                member.waits_with, member.party = None, party
            if len(party.chores) > 1:
                self._changed.notify_all()
            return party

    def _linked_with(self, chore: Chore) -> tuple[dict[Seat, Chore], set[LazyTensor]]:
        """The waiting chores that share a read with this one or with each other, and all that they read."""
        waiting = {seat: seat.waits_with for seat in self._seats if seat.waits_with}
        reads = chore.reads
        while True:
            linked = {seat: other for seat, other in waiting.items() if other.reads & reads}
            all_reads = {read for other in linked.values() for read in other.reads}
            if all_reads == reads:
                return linked, reads
            reads = all_reads

    def _have_all_come(self, seat: Seat, chore: Chore) -> bool:
        linked, reads = self._linked_with(chore)

        def may_yet_come(other: Seat) -> bool:
            is_busy_in_this_step = other.step == seat.step and other.waits_with is None
            return bool(other.reads & reads) and (other.step < seat.step or is_busy_in_this_step)

        return not any(may_yet_come(other) for other in self._seats if other not in linked)
