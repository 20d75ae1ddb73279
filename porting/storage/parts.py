"""Parts of a file that are files themselves."""

import bisect
import struct
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from porting.errors import damaged
from porting.storage.file import File

ZIP_MAGIC = b"PK\x03\x04"
ZIP_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True)
class Part(File):
    """`size` bytes of another file."""

    parent: File
    start: int

    @classmethod
    def of(cls, parent: File, start: int, size: int) -> Part:
        if not 0 <= start <= start + size <= parent.size:
            raise damaged(parent, "the file ends too early")
        return cls(parent.path, size, parent.version, parent, start)

    def __str__(self) -> str:
        return str(self.parent)

    @property
    def whole(self) -> File:
        return self.parent.whole

    @property
    def first_byte(self) -> int:
        return self.start

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.parent.read_into(self.first_byte + offset, buffer)

    def window(self, offset: int, length: int) -> memoryview:
        return self.parent.window(self.first_byte + offset, length)

    def bytes_at(self, offset: int, length: int) -> bytearray:
        self.require_inside(offset, length)
        return self.parent.bytes_at(self.first_byte + offset, length)


@dataclass(frozen=True)
class ZipMember(Part):
    """`start` is that of its header, whose length only the header tells. It is read when the data are wanted."""

    @cached_property
    def first_byte(self) -> int:
        self.parent.require_inside(self.start, ZIP_HEADER.size)
        header = bytearray(ZIP_HEADER.size)
        self.parent.read_into(self.start, memoryview(header))
        signature, name_length, extra_length = ZIP_HEADER.unpack(header)
        first = self.start + ZIP_HEADER.size + name_length + extra_length
        if signature != ZIP_MAGIC or first + self.size > self.parent.size:
            raise damaged(self, "a zip member is not where the directory says")
        return first


@dataclass(frozen=True)
class Latin1Text(File):
    """Bytes that pickle's protocol 2 stored as UTF-8 text, one character for each."""

    text: File

    def __str__(self) -> str:
        return str(self.text)

    @property
    def whole(self) -> File:
        return self.text.whole

    @cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """Counts of characters, and the places in the text at which they are reached."""
        counts, places, end = [0], [0], 0
        for piece in self.text.pieces(step=1 << 18):
            counts.append(counts[-1] + int(np.count_nonzero(np.frombuffer(piece, np.uint8) & 0xC0 != 0x80)))
            end += len(piece)
            places.append(end + (piece[-1] >= 0xC0))  # a two-byte character may straddle the cut
        if counts[-1] != self.size:
            raise damaged(self, f"an array holds {counts[-1]} bytes where its shape needs {self.size}")
        return counts, places

    def read_into(self, offset: int, buffer: memoryview) -> None:
        counts, places = self._marks
        first, last = bisect.bisect_right(counts, offset) - 1, bisect.bisect_left(counts, offset + len(buffer))
        try:
            data = self.text.bytes_at(places[first], places[last] - places[first]).decode().encode("latin-1")
        except UnicodeError as error:
            raise damaged(self, "an array's bytes are garbled") from error
        buffer[:] = data[offset - counts[first] :][: len(buffer)]


def start_in_whole(file: File) -> int | None:
    """None if its bytes do not lie there as they are."""
    if file is file.whole:
        return 0
    if isinstance(file, Part) and (start := start_in_whole(file.parent)) is not None:
        return start + file.first_byte
    return None
