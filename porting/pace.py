"""Keeping a writer and the readers that follow it close together, so that all of them find the same pages cached."""

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

LEAD_BYTES = 128 << 20
"""How far anyone may be ahead of the slowest reader. The next step is always allowed, however large."""


class Stopped(Exception):
    """The job failed elsewhere, or was interrupted."""


class Pace:
    """The work has steps, such as a model's layers, which everyone goes through in order."""

    def __init__(
        self, step_bytes: Sequence[int], left_behind: Callable[[int], None], threads: int, is_written: bool = False
    ) -> None:
        """`left_behind` hears of each step once, when it is written and all readers have passed it."""
        self.turn = threading.Semaphore(threads)
        """Held while computing. More threads than cores would fight for Python's lock and for the processor's cache."""
        self._unwritten = [0 if is_written else count for count in step_bytes]
        self._ends = list(accumulate(step_bytes))
        self._left_behind = left_behind
        self._steps_left_behind = 0
        self._positions: dict[Reader, int] = {}
        self._changed = threading.Condition()
        self._is_stopped = False

    def _slowest(self) -> int:
        return min(self._positions.values(), default=len(self._ends))

    def _is_near(self, step: int) -> bool:
        slowest = self._slowest()
        return step <= slowest + 1 or self._ends[step] - self._ends[slowest] <= LEAD_BYTES

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._is_stopped or condition())
        if self._is_stopped:
            raise Stopped

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()
            # A reader may still look back into the step before its own.
            while self._steps_left_behind < self._slowest() - 1 and not self._unwritten[self._steps_left_behind]:
                self._left_behind(self._steps_left_behind)
                self._steps_left_behind += 1

    def wait_to_write(self, step: int) -> None:
        with self._changed:
            self._wait_until(lambda: self._is_near(step))

    def wrote(self, step: int, count: int) -> None:
        with self._changed:
            if count < self._unwritten[step]:  # nobody waits for a part of a step
                self._unwritten[step] -= count
                return
        with self._changing():
            self._unwritten[step] = 0

    def new_reader(self) -> Reader:
        reader = Reader(self)
        with self._changed:
            self._positions[reader] = 0
        return reader

    def wait_to_read(self, reader: Reader, step: int) -> None:
        if step > self._positions[reader]:
            with self._changing():
                self._positions[reader] = step
        with self._changed:
            self._wait_until(lambda: not self._unwritten[step] and self._is_near(step))

    def step_at(self, share: float) -> int:
        """The step that this share of all the bytes reaches into."""
        return min(bisect.bisect_left(self._ends, share * self._ends[-1]), len(self._ends) - 1)

    def remove(self, reader: Reader) -> None:
        with self._changing():
            del self._positions[reader]

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()


class Reader:
    def __init__(self, pace: Pace) -> None:
        self.pace = pace

    def wait_for(self, step: int) -> None:
        self.pace.wait_to_read(self, step)
