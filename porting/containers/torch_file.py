"""Files of `torch.save`: a zip, or the run of pickles that came before it."""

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
from porting.storage import File
from porting.storage.file import RawStream
from porting.storage.parts import ZIP_MAGIC, ZipMember
from porting.tensors import Crc, LazyTensor, stored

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
    file: File
    start: int
    stop: int
    dtype: torch.dtype
    crc: Crc | None = None


def read_torch(file: File) -> Any:
    """The saved object, with lazy tensors."""
    with reading(file, "a file of torch.save"):
        if file.bytes_at(0, 4) == ZIP_MAGIC:
            return _read_zip(file)
        return _read_legacy(file, file.stream())


def _dtype_of(storage_class: Global) -> torch.dtype:
    return STORAGES.get(storage_class.name.rpartition(".")[2], torch.uint8)


def _unpickle(stream: IO[bytes], stop: int, storage: Callable[..., Storage]) -> Any:
    def tensor(data: Storage, first: int, shape: Any, strides: Any, *_: Any, dtype: Any = None) -> LazyTensor:
        dtype = dtype or data.dtype
        if type(first) is not int or first < 0:
            raise ValueError("a tensor begins before its data")
        return stored(data.file, data.start + first * dtype.itemsize, dtype, shape, strides, data.stop, data.crc)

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


class _BoundedStream(RawStream):
    """zipfile reads as much as a directory claims."""

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self.file.size - self.position)
        size = left if size is None or size < 0 else min(size, left)
        if size > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        return super().read(size) or b""


class _Zip:
    """torch stores its members uncompressed, so each is a range of the file."""

    def __init__(self, file: File) -> None:
        self.file = file
        try:
            listed = zipfile.ZipFile(_BoundedStream(file)).infolist()
        except zipfile.BadZipFile as error:
            raise ValueError("its zip directory is missing, so it is probably truncated") from error
        self._entries = {entry.filename.partition("/")[2]: entry for entry in listed}
        self._members: dict[str, tuple[File, Crc | None]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def member(self, name: str) -> tuple[File, Crc | None]:
        if name not in self._members:
            entry = self._entries[name]
            if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 0x61:
                raise BadInput(f"{self.file}: its members are compressed or encrypted. Save it again with torch.save.")
            member = ZipMember.of(self.file, entry.header_offset, entry.file_size)
            # torch writes 0 when it is told to compute no CRCs.
            self._members[name] = member, Crc(member, entry.CRC) if entry.CRC else None
        return self._members[name]

    def read(self, name: str) -> bytes:
        member, crc = self.member(name)
        if member.size > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        data = member.content()
        if crc and zlib_ng.crc32(data) != crc.expected:
            raise ValueError(f"{name} does not match its CRC")
        return data


def saved_as(file: File) -> str | None:
    """The name, less its suffix, that was given to torch.save. Only the zip layout records it."""
    with reading(file, "a file of torch.save"):
        if file.bytes_at(0, 4) != ZIP_MAGIC:
            return None
        (length,) = struct.unpack("<26xH2x", file.bytes_at(0, 30))
        return file.bytes_at(30, length).decode(errors="replace").partition("/")[0]


def _read_zip(file: File) -> Any:
    archive = _Zip(file)
    if "byteorder" in archive and archive.read("byteorder") != b"little":
        raise BadInput(f"{file}: it is big-endian. Load and save it with torch on a little-endian machine.")
    pickled = archive.read("data.pkl")

    def storage(dtype: torch.dtype, key: str, *_: Any) -> Storage:
        member, crc = archive.member("data/" + key)
        return Storage(member, 0, member.size, dtype, crc)

    return _unpickle(io.BytesIO(pickled), len(pickled), storage)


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
        is_checked = key == keys[-1] or not file.is_remote  # the last one shows that all lengths add up
        if count < 0 or (is_checked and struct.unpack("<q", file.bytes_at(position, 8))[0] != count):
            raise ValueError("a storage's length differs from its record")
        places[key] = (position + 8, position + 8 + count * item)
        position = places[key][1]

    def storage(dtype: torch.dtype, key: str, _device: str, _count: int, view: Any = None) -> Storage:
        skipped = max(0, int(view[1])) * dtype.itemsize if view else 0
        return Storage(file, places[key][0] + skipped, places[key][1], dtype)

    stream.seek(body)
    return _unpickle(stream, limit, storage)
