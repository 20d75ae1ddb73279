"""A local copy of the bytes that were last fetched from a bucket, for the passes that follow the writer."""

import bisect
import os
import tempfile
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class _Kept:
    start: int
    stop: int
    position: int


class _Reel:
    """A nameless file that is filled from its start. It is gone when its last reader lets go of it."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.length = 0
        self.kept: dict[Hashable, list[_Kept]] = {}

    def __del__(self) -> None:
        self.file.close()

    def holding(self, key: Hashable, offset: int) -> _Kept | None:
        spans = self.kept.get(key, [])
        before = bisect.bisect_right(spans, offset, key=lambda span: span.start)
        return next((span for span in reversed(spans[max(0, before - 4) : before]) if offset < span.stop), None)


class Spool:
    """It holds at least the last `capacity` bytes, and at most twice as many."""

    def __init__(self, capacity: int, folder: Path) -> None:
        self._capacity = capacity
        self._folder = folder
        self._reels = [_Reel(folder)]
        self._lock = threading.Lock()

    def _held(self, key: Hashable, start: int, stop: int) -> bytes:
        """As many of these bytes, from the first on, as one earlier fetch has."""
        with self._lock:
            found = [(reel, span) for reel in self._reels if (span := reel.holding(key, start))]
        if not found:
            return b""
        reel, span = found[-1]
        return os.pread(reel.file.fileno(), min(stop, span.stop) - start, span.position + start - span.start)

    def _keep(self, key: Hashable, start: int, data: bytes) -> None:
        with self._lock:
            if self._reels[-1].length >= self._capacity:
                self._reels = [self._reels[-1], _Reel(self._folder)]
            reel, position = self._reels[-1], self._reels[-1].length
            reel.length += len(data)
        written = os.pwrite(reel.file.fileno(), data, position)
        with self._lock:
            bisect.insort(reel.kept.setdefault(key, []), _Kept(start, start + written, position))

    def read(self, key: Hashable, start: int, stop: int, fetch: Callable[[int, int], bytes]) -> bytes:
        pieces = []
        while start < stop and (piece := self._held(key, start, stop)):
            pieces.append(piece)
            start += len(piece)
        if start < stop:
            pieces.append(fetch(start, stop))
            self._keep(key, start, pieces[-1])
        return b"".join(pieces)
