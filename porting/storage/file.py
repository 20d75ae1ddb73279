"""A file is anything with a size, a version and reads by range."""

import io
import mmap
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import ClassVar

from porting.errors import BadInput, Damaged, damaged

REMOTE_THREADS = 8
"""Requests under way at once. Each has a block's buffers, so this also bounds how far reading runs ahead."""


@dataclass(frozen=True)
class File(ABC):
    """A file as it was when we first saw it."""

    path: PurePath
    size: int
    version: int | str
    is_remote: ClassVar[bool] = False

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def modified(self) -> float:
        """In seconds, or 0 if that is not known."""
        return 0

    @property
    def whole(self) -> File:
        """For a part of a file: that file."""
        return self

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer, reading nothing else."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Only for a file whose reads cannot see a change themselves."""

    def changed(self) -> Damaged:
        return Damaged(f"{self}: the file changed while it was read. Wait until it is saved, then retry.")

    def window(self, offset: int, length: int) -> memoryview:
        """Bytes of which only some columns are wanted. Neighbouring blocks will ask for them again."""
        return memoryview(self.bytes_at(offset, length))

    def bytes_at(self, offset: int, length: int) -> bytearray:
        """For headers and small files."""
        self.require_inside(offset, length)
        data = bytearray(length)
        if length:
            self.read_into(offset, memoryview(data))
        return data

    def require_inside(self, offset: int, length: int) -> None:
        if not 0 <= offset <= offset + length <= self.size:
            raise damaged(self, "the file ends too early")

    def content(self) -> bytes:
        return bytes(self.bytes_at(0, self.size))

    def pieces(self, start: int = 0, stop: int | None = None, step: int = 2 << 20) -> Iterator[bytearray]:
        stop = self.size if stop is None else stop
        return (self.bytes_at(offset, min(step, stop - offset)) for offset in range(start, stop, step))

    def stream(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> io.BufferedReader:
        return io.BufferedReader(RawStream(self), buffer_size)


class RawStream(io.RawIOBase):
    """A file, for libraries that want a file object."""

    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.file.size}[whence]
        self.position = max(0, origin + offset)
        return self.position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = max(0, min(len(buffer), self.file.size - self.position))
        if count:
            buffer[:count] = self.file.bytes_at(self.position, count)
        self.position += count
        return count


@dataclass(frozen=True)
class LocalFile(File):
    """It is opened anew for each block, so any number of ranks fit. Its version is its time in nanoseconds."""

    @classmethod
    def at(cls, path: Path) -> LocalFile:
        if not path.exists():
            raise damaged(path, "this file is missing")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise BadInput(f"{path}: this is not an ordinary file. Give the checkpoint's own files.")
        return cls(Path(os.path.abspath(path)), status.st_size, status.st_mtime_ns)

    @property
    def modified(self) -> float:
        return int(self.version) / 1e9

    @contextmanager
    def _opened(self) -> Iterator[int]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._require_same(descriptor)
            yield descriptor
        finally:
            os.close(descriptor)

    def _require_same(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            raise self.changed()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._opened() as descriptor:
            while (count := os.preadv(descriptor, [buffer], offset)) < len(buffer):
                if not count:
                    raise damaged(self, "the file ends too early")
                offset, buffer = offset + count, buffer[count:]

    def window(self, offset: int, length: int) -> memoryview:
        """Mapped, since a read for each row would cost more than the copying."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with self._opened() as descriptor:
            mapped = mmap.mmap(descriptor, skipped + length, access=mmap.ACCESS_COPY, offset=offset - skipped)
        return memoryview(mapped)[skipped:]


@dataclass(frozen=True)
class GrowingFile(LocalFile):
    """One that we are still writing. `size` is what it will have."""

    def _require_same(self, descriptor: int) -> None:
        pass


def each[Result](function: Callable[[File], Result], files: Sequence[File]) -> list[Result]:
    """Remote files are read side by side, since most of the time is spent waiting."""
    if len(files) < 2 or not files[0].is_remote:
        return [function(file) for file in files]
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        return list(pool.map(function, files))
