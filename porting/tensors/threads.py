"""We share out whole blocks among threads. That is faster than torch's own threads, and gives the same bits."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_lock = threading.Lock()
_callers_counts: list[int] = []
"""One entry for each call that is under way. All hold the count that the first one found."""


@contextmanager
def single_threaded() -> Iterator[None]:
    # Once glibc has freed a block of this size, it reuses smaller ones, and does not map and fault in each anew.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
    with _lock:
        count = torch.get_num_threads()
        _callers_counts.append(_callers_counts[0] if _callers_counts else count)
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_callers_counts.pop())


def _start_worker() -> None:
    torch.get_num_threads()  # a thread's first call takes the process's count, which would undo the next line
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


@contextmanager
def worker_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Its threads have none of the caller's modes, such as autocast."""
    with single_threaded():
        pool = ThreadPoolExecutor(threads, initializer=_start_worker)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Workers:
    """The calling thread, and as many of a pool's as make `count`."""

    pool: Executor
    count: int

    def each[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """In no fixed order. A thread takes its whole share at once, since each handover costs as much as a block."""
        count = min(self.count, len(items))
        others = [self.pool.submit(lambda share: list(map(function, share)), items[n::count]) for n in range(1, count)]
        try:
            results = list(map(function, items[:: count or 1]))
        finally:
            wait(others)
        return results + [result for other in others for result in other.result()]
