"""MindSpore's protobuf files, walked by seeking: checkpoints and parallel strategies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import torch

from porting import limits
from porting.errors import BadInput, reading
from porting.storage import File
from porting.storage.parts import Part
from porting.tensors import Crc, LazyTensor, join, stored

CRC_MARK, CRC_BYTES = b"crc_num", 17
DTYPES = {
    "Float64": torch.float64,
    "Float32": torch.float32,
    "Float16": torch.float16,
    "BFloat16": torch.bfloat16,
    "Int64": torch.int64,
    "Int32": torch.int32,
    "Int16": torch.int16,
    "Int8": torch.int8,
    "UInt64": torch.uint64,
    "UInt32": torch.uint32,
    "UInt16": torch.uint16,
    "UInt8": torch.uint8,
    "Bool": torch.bool,
}


@dataclass(frozen=True)
class Message:
    stream: IO[bytes]
    start: int
    stop: int

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self.stream.read(1)):
                raise ValueError("the file is truncated")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value - (1 << 64) if value >> 63 else value
        raise ValueError("a number never ends")

    def fields(self, most: int = limits.TENSORS) -> Iterator[tuple[int, int | Message]]:
        position = self.start
        for _ in range(most + 1):
            if position == self.stop:
                return
            self.stream.seek(position)
            key, value = self._varint(), self._varint()
            start = self.stream.tell()
            position = start + (value if key & 7 == 2 else 0)
            if key & 7 not in (0, 2):
                raise ValueError("a field has an unknown type")
            if not start <= position <= self.stop:
                raise ValueError("a record reaches past the end, so the file is truncated")
            yield key >> 3, Message(self.stream, start, position) if key & 7 else value
        raise ValueError(f"a message has more than the limit of {most:,} fields")

    def numbers(self, field: int) -> list[int]:
        return [value for number, value in self.fields(64) if number == field and isinstance(value, int)]

    def messages(self, field: int, most: int = 64) -> list[Message]:
        return [value for number, value in self.fields(most) if number == field and isinstance(value, Message)]

    def text(self, field: int) -> str:
        found = self.messages(field)[0]
        self.stream.seek(found.start)
        return self.stream.read(min(found.stop - found.start, 4096)).decode()


def _recorded_crc(file: File) -> Crc | None:
    stop = file.size - CRC_BYTES
    if stop <= 0 or file.bytes_at(stop, len(CRC_MARK)) != CRC_MARK:
        return None
    digits = file.bytes_at(stop + len(CRC_MARK), CRC_BYTES - len(CRC_MARK))
    return Crc(Part.of(file, 0, stop), int.from_bytes(digits, "big"))


def read_mindspore(file: File) -> dict[str, LazyTensor]:
    slices: dict[str, list[LazyTensor]] = {}
    shapes: dict[str, list[int]] = {}
    crc = _recorded_crc(file)
    body = crc.file if crc else file
    with reading(file, "a MindSpore checkpoint"), file.stream(512) as stream:
        for _, record in Message(stream, 0, body.size).fields():
            if not isinstance(record, Message):
                raise ValueError("it holds something other than tensors")
            name = record.text(1)
            if not (found := record.messages(2)):
                raise BadInput(f"{file}: {name} is a hash table, which no transformers model can hold.")
            kind, data = found[0].text(2), found[0].messages(3)[0]
            if kind == "str":
                continue
            if kind not in DTYPES:
                raise BadInput(f"{file}: {name} has the quantised or unknown type {kind}.")
            count, left_over = divmod(data.stop - data.start, DTYPES[kind].itemsize)
            shape = found[0].numbers(1)
            if left_over or min(shape, default=0) < 0 or shapes.setdefault(name, shape) != shape:
                raise ValueError(f"the records of {name} do not fit together")
            record_shape = shape if math.prod(shape) == count else [count]
            slices.setdefault(name, []).append(stored(body, data.start, DTYPES[kind], record_shape, crc=crc))
        return {name: _whole(parts, shapes[name]) for name, parts in slices.items()}


def _whole(slices: list[LazyTensor], shape: list[int]) -> LazyTensor:
    """A large tensor is cut into several records. A scalar may have the dimensions [0]."""
    tensor = slices[0] if len(slices) == 1 else join([part.reshape([-1]) for part in slices])
    return tensor.reshape(() if shape == [0] and tensor.numel else shape)


@dataclass(frozen=True)
class Sharding:
    """How one parameter is spread over the ranks of a pipeline stage."""

    devices: list[int]
    device_axes: list[int]
    shard_step: int
    shard_size: int
    is_regular: bool


def read_strategy(file: File) -> dict[str, Sharding]:
    with reading(file, "a MindSpore strategy file"), file.stream() as stream:
        placements = {}
        for item in Message(stream, 0, file.size).messages(3, limits.TENSORS):
            layout = item.messages(2)[0]
            maps = layout.messages(2)
            uneven = any(part.numbers(1) for part in layout.messages(3))
            placements[item.text(1)] = Sharding(
                devices=layout.messages(1)[0].numbers(1),
                device_axes=maps[0].numbers(1) if maps else [],
                shard_step=sum(layout.numbers(6)),
                shard_size=sum(layout.numbers(7)),
                is_regular=len(maps) <= 1 and not uneven and not sum(layout.numbers(5)),
            )
        return placements
