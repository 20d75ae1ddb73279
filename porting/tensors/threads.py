"""We share out whole blocks among threads. That is faster than torch's own threads, and gives the same bits."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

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
