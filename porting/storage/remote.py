"""A file at the end of a network. Weights are fetched to the byte, and headers with a little around them."""

import threading
from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from porting.storage.file import File
from porting.storage.spool import Spool

HEADER_STEP = 32 << 10
HEADER_PIECES = 4
WINDOW_STEP = 4 << 20
WINDOW_PIECES = 24


class _SharedPieces:
    """Threads that pick different columns from the same rows fetch those rows once."""

    def __init__(self) -> None:
        self._pieces: OrderedDict[tuple[RemoteFile, int], Future[bytes]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, file: RemoteFile, start: int) -> bytes:
        key = (file, start)
        with self._lock:
            is_new = key not in self._pieces
            piece = self._pieces.setdefault(key, Future())
            self._pieces.move_to_end(key)
            if len(self._pieces) > WINDOW_PIECES:
                self._pieces.popitem(last=False)
        if is_new:
            try:
                piece.set_result(file.fetch_once(start, min(start + WINDOW_STEP, file.size)))
            except BaseException as error:
                piece.set_exception(error)
                with self._lock:
                    self._pieces.pop(key, None)
        return piece.result()


@dataclass(frozen=True)
class RemoteFile(File):
    is_remote: ClassVar[bool] = True
    _windows: ClassVar[_SharedPieces] = _SharedPieces()

    @abstractmethod
    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, after any retries."""

    @cached_property
    def spools(self) -> list[Spool]:
        """One, while several readers want the same bytes."""
        return []

    def fetch_once(self, start: int, stop: int) -> bytes:
        for spool in self.spools:
            return spool.read(self.path, start, stop, self.fetch)
        return self.fetch(start, stop)

    @cached_property
    def _headers(self) -> deque[tuple[int, bytes]]:
        return deque(maxlen=HEADER_PIECES)

    def _held(self, offset: int, length: int) -> bytes | None:
        for start, data in tuple(self._headers):
            if start <= offset and offset + length <= start + len(data):
                return data[offset - start : offset - start + length]
        return None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._held(offset, len(buffer)) or self.fetch_once(offset, offset + len(buffer))

    def bytes_at(self, offset: int, length: int) -> bytearray:
        self.require_inside(offset, length)
        if not 0 < length <= HEADER_STEP:
            return super().bytes_at(offset, length)
        if (held := self._held(offset, length)) is not None:
            return bytearray(held)
        start = max(0, min(offset, self.size - HEADER_STEP))  # a zip is read backwards from its end
        data = self.fetch(start, min(start + HEADER_STEP, self.size))
        self._headers.append((start, data))
        return bytearray(data[offset - start : offset - start + length])

    def window(self, offset: int, length: int) -> memoryview:
        data = bytearray()
        for start in range(offset - offset % WINDOW_STEP, offset + length, WINDOW_STEP):
            piece = memoryview(self._windows.get(self, start))
            data += piece[max(0, offset - start) : offset + length - start]
        return memoryview(data)


@contextmanager
def spooled(files: Iterable[File], capacity: int, folder: Path) -> Iterator[None]:
    """Meanwhile, the remote ones among these files share a spool in `folder`."""
    remote = [file for file in files if isinstance(file, RemoteFile)]
    if remote:
        spool = Spool(capacity, folder)
        for file in remote:
            file.spools.append(spool)
    try:
        yield
    finally:
        for file in remote:
            file.spools.clear()
