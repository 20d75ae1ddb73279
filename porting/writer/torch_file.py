"""The frame of a file that `torch.load` reads: a zip of a pickle and each tensor's bytes."""

import io
import pickle
import struct
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from zlib_ng import zlib_ng

from porting.containers.pickles import Global, Opaque
from porting.containers.torch_file import STORAGES
from porting.errors import BadInput
from porting.tensors import LazyTensor, dtype_name
from porting.tensors.lazy import row_major
from porting.writer.frames import CrcOf, Frame, Slot, length_of

STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}
ALIGNMENT = 64
"""torch.load(mmap=True) needs aligned data."""
ZIP64, SEE_ZIP64, FIRST_DAY = 45, 0xFFFFFFFF, 0x21
LOCAL_HEADER_BYTES = 30


class _Storage(int):
    """A tensor's number, in the place of its data."""


class _Pickler(pickle._Pickler):
    """What our reader left as inert records is written as it was found. Nothing of it is imported or called."""

    write: Any
    memoize: Any

    def __init__(self, stream: io.BytesIO, names: Mapping[LazyTensor, str]) -> None:
        super().__init__(stream, protocol=2)
        self._names = names
        self.slots: list[Slot] = []

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if isinstance(value, Global):
            module, _, name = value.name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif isinstance(value, Opaque) and id(value) not in self.memo:  # type: ignore[attr-defined]
            self._save_record(value)
        else:
            super().save(value, save_persistent_id)  # type: ignore[misc]

    def _save_record(self, record: Opaque) -> None:
        self.save(Global(record.name))
        self.save(record.args)
        self.write(pickle.NEWOBJ if record.is_instance else pickle.REDUCE)
        self.memoize(record)
        for item in record.items:
            self.save(item)
            self.write(pickle.APPEND)
        for key, item in record.entries.items():
            self.save(key)
            self.save(item)
            self.write(pickle.SETITEM)
        if record.state is not None:
            self.save(record.state)
            self.write(pickle.BUILD)

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return NotImplemented
        name = self._names.get(value, "a tensor")
        if value.dtype not in STORAGE_CLASSES:
            raise BadInput(f"{name} is {dtype_name(value.dtype)}. Write safetensors instead, or use --drop.")
        self.slots.append(Slot(name, value))
        arguments: Any = (_Storage(len(self.slots) - 1), 0, value.shape, row_major(value.shape), False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        tensor = self.slots[value].tensor
        return "storage", STORAGE_CLASSES[tensor.dtype], str(int(value)), "cpu", tensor.numel


def _zip(members: Mapping[str, bytes | Slot]) -> Frame:
    """Uncompressed, and with zip64's fields throughout."""
    body: Frame = []
    directory: Frame = []
    offset = 0
    for text, content in members.items():
        name, size = text.encode(), len(content)
        crc = CrcOf(content) if isinstance(content, Slot) else struct.pack("<I", zlib_ng.crc32(content))
        start = struct.pack("<5H", ZIP64, 0, 0, 0, FIRST_DAY)
        extra = struct.pack("<2H2Q", 1, 16, size, size)
        padding = -(offset + LOCAL_HEADER_BYTES + len(name) + len(extra) + 4) % ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        lengths = struct.pack("<2I2H", SEE_ZIP64, SEE_ZIP64, len(name), len(extra))
        member: Frame = [b"PK\x03\x04" + start, crc, lengths + name + extra, content]
        extra = struct.pack("<2H3Q", 1, 24, size, size, offset)
        lengths = struct.pack("<2I5H2I", SEE_ZIP64, SEE_ZIP64, len(name), len(extra), 0, 0, 0, 0, SEE_ZIP64)
        directory += [b"PK\x01\x02" + struct.pack("<H", ZIP64) + start, crc, lengths + name + extra]
        body += member
        offset += length_of(member)
    count, size = len(members), length_of(directory)
    end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, ZIP64, ZIP64, 0, 0, count, count, size, offset)
    end += b"PK\x06\x07" + struct.pack("<IQI", 0, offset + size, 1)
    end += b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, SEE_ZIP64, SEE_ZIP64, 0)
    return [*body, *directory, end]


def _names_in(saved: Any, name: str) -> dict[LazyTensor, str]:
    if not isinstance(saved, dict):
        return {saved: name} if isinstance(saved, LazyTensor) else {}
    return {tensor: inner for key, value in saved.items() for tensor, inner in _names_in(value, str(key)).items()}


def torch_frame(saved: Any, stem: str = "archive", name: str = "") -> Frame:
    """A tensor that stands twice in `saved` is stored once. torch records the file's `stem`. `name` is for messages."""
    pickler = _Pickler(pickled := io.BytesIO(), _names_in(saved, name))
    pickler.dump(saved)
    members: dict[str, bytes | Slot] = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    members |= {f"data/{number}": slot for number, slot in enumerate(pickler.slots)}
    return _zip({f"{stem}/{name}": content for name, content in members.items()})
