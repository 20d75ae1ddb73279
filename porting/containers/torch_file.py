"""Files of `torch.save`: a zip, or the run of pickles that came before it."""

from __future__ import annotations

import io
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch
from zlib_ng import zlib_ng

from porting import limits
from porting.containers.pickles import Global, Opaque, Unpickler
from porting.errors import BadInput, reading
from porting.tensors import Crc, File, LazyTensor, stored

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
DTYPES = {f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


@dataclass(frozen=True)
class Storage:
    start: int
    stop: int
    dtype: torch.dtype
    crc: Crc | None = None


def read_torch(file: File, start: int = 0, stop: int | None = None) -> Any:
    """The saved object, with lazy tensors. A distributed checkpoint keeps many such files inside one."""
    stop = file.size if stop is None else stop
    with reading(file.path, "a file of torch.save"):
        if file.bytes_at(start, 4) == ZIP_MAGIC:
            return _read_zip(file, start, stop)
        with file.path.open("rb") as stream:
            return _read_legacy(file, stream)


def _dtype_of(storage_class: Global) -> torch.dtype:
    return STORAGES.get(storage_class.name.rpartition(".")[2], torch.uint8)


def _unpickle(file: File, stream: IO[bytes], stop: int, storage: Callable[..., Storage]) -> Any:
    def tensor(data: Storage, first: int, shape: Any, strides: Any, *_: Any, dtype: Any = None) -> LazyTensor:
        dtype = dtype or data.dtype
        if type(first) is not int or first < 0:
            raise ValueError("a tensor begins before its data")
        return stored(file, data.start + first * dtype.itemsize, dtype, shape, strides, data.stop, data.crc)

    def with_attributes(rebuild: Global, kind: Global, args: tuple[Any, ...], state: Any) -> Any:
        made = unpickler.call(rebuild, args)
        return made if isinstance(made, LazyTensor) else Opaque(f"tensor {kind.name}", args, state)

    builders: dict[str, Callable[..., Any]] = {
        "torch._utils._rebuild_tensor": tensor,
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": lambda *args: tensor(*args[:4], dtype=DTYPES[args[6].name]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type": with_attributes,
        "torch._tensor._rebuild_from_type_v2": with_attributes,
    }

    def persistent(identity: tuple[Any, ...]) -> Storage | None:
        return storage(_dtype_of(identity[1]), *identity[2:]) if identity[0] == "storage" else None

    unpickler = Unpickler(stream, stop, builders, persistent)
    return unpickler.load()


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: File, start: int, stop: int) -> None:
        self.file, self.start, self.length, self.position = file, start, stop - start, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(0, offset + (0, self.position, self.length)[whence])
        return self.position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.length - self.position)
        size = left if size < 0 else min(size, left)
        if size > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        self.position += size
        return bytes(self.file.bytes_at(self.start + self.position - size, size))


class _Zip:
    """torch stores its members uncompressed, so each is a range of the file."""

    def __init__(self, file: File, start: int, stop: int) -> None:
        self.file, self.start, self.stop = file, start, stop
        try:
            listed = zipfile.ZipFile(_Window(file, start, stop)).infolist()
        except zipfile.BadZipFile as error:
            raise ValueError("its zip directory is missing, so it is probably truncated") from error
        self.members = {member.filename.partition("/")[2]: member for member in listed}

    def storage(self, name: str, dtype: torch.dtype) -> Storage:
        file, member = self.file, self.members[name]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 0x61:
            raise BadInput(f"{file.path}: its members are compressed or encrypted. Save it again with torch.save.")
        header = self.start + member.header_offset
        signature, name_length, extra_length = struct.unpack("<4s22xHH", file.bytes_at(header, 30))
        first = header + 30 + name_length + extra_length
        last = first + member.file_size
        if signature != ZIP_MAGIC or last > self.stop:
            raise ValueError(f"the zip member {member.filename} is not where the directory says")
        # torch writes 0 when it is told to compute no CRCs.
        return Storage(first, last, dtype, Crc(file, first, last, member.CRC) if member.CRC else None)

    def read(self, name: str) -> bytearray:
        place = self.storage(name, torch.uint8)
        if place.stop - place.start > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        data = self.file.bytes_at(place.start, place.stop - place.start)
        if place.crc and zlib_ng.crc32(data) != place.crc.expected:
            raise ValueError(f"{name} does not match its CRC")
        return data


def saved_as(file: File) -> str | None:
    """The name, less its suffix, that was given to torch.save. Only the zip layout records it."""
    with reading(file.path, "a file of torch.save"):
        if file.bytes_at(0, 4) != ZIP_MAGIC:
            return None
        (length,) = struct.unpack("<26xH2x", file.bytes_at(0, 30))
        return file.bytes_at(30, length).decode(errors="replace").partition("/")[0]


def _read_zip(file: File, start: int, stop: int) -> Any:
    archive = _Zip(file, start, stop)
    if "byteorder" in archive.members and archive.read("byteorder") != b"little":
        raise BadInput(f"{file.path}: it is big-endian. Load and save it with torch on a little-endian machine.")
    pickled = archive.read("data.pkl")

    def storage(dtype: torch.dtype, key: str, *_: Any) -> Storage:
        return archive.storage("data/" + key, dtype)

    return _unpickle(file, io.BytesIO(pickled), len(pickled), storage)


def _read_legacy(file: File, stream: IO[bytes]) -> Any:
    limit = min(file.size, limits.HEADER_BYTES)
    _magic, _version, system = (Unpickler(stream, limit).load() for _ in range(3))
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    # The data follow the pickle in an order of their own, so the pickle is read once for sizes and once for places.
    body, sizes = stream.tell(), {}

    def note_size(identity: tuple[Any, ...]) -> None:
        if identity[0] == "storage":
            sizes[identity[2]] = (int(identity[4]), _dtype_of(identity[1]).itemsize)

    Unpickler(stream, limit, persistent=note_size).load()
    keys = Unpickler(stream, limit).load()
    places, position = {}, stream.tell()
    for key in keys:
        count, item = sizes[key]
        if struct.unpack("<q", file.bytes_at(position, 8))[0] != count or count < 0:
            raise ValueError("a storage's length differs from its record")
        places[key] = (position + 8, position + 8 + count * item)
        position = places[key][1]

    def storage(dtype: torch.dtype, key: str, _device: str, _count: int, view: Any = None) -> Storage:
        skipped = max(0, int(view[1])) * dtype.itemsize if view else 0
        return Storage(places[key][0] + skipped, places[key][1], dtype)

    stream.seek(body)
    return _unpickle(file, stream, limit, storage)
