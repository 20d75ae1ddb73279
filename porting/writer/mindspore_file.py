"""The frames of MindSpore's protobuf files: checkpoints and parallel strategies."""

from collections.abc import Iterable, Mapping

from porting.containers.mindspore_file import DTYPES, Sharding
from porting.tensors import LazyTensor
from porting.writer.frames import Frame, Slot, length_of

TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
RECORD_BYTES = 512 << 20
"""A larger tensor is cut into several records."""


def _varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _numbers(field: int, numbers: Iterable[int]) -> bytes:
    return b"".join(_varint(field << 3) + _varint(number) for number in numbers)


def _message(field: int, content: Frame) -> Frame:
    return [_varint(field << 3 | 2) + _varint(length_of(content)), *content]


def mindspore_frame(tensors: Mapping[str, LazyTensor]) -> Frame:
    frame: Frame = []
    for name, tensor in tensors.items():
        flat, step = tensor.reshape([tensor.numel]), RECORD_BYTES // tensor.dtype.itemsize
        description = [_numbers(1, tensor.shape), *_message(2, [TYPE_NAMES[tensor.dtype].encode()])]
        for first in range(0, tensor.numel or 1, step):
            data = Slot(name, flat.narrow(0, first, min(step, tensor.numel - first)))
            frame += _message(1, [*_message(1, [name.encode()]), *_message(2, [*description, *_message(3, [data])])])
    return frame


def strategy_frame(stage: int, placements: Mapping[str, Sharding]) -> Frame:
    """MindSpore takes a file's stage from its first operator, so one stands in for them."""
    operator = _message(1, [b"Default/stage"]) + _message(2, [_numbers(1, [stage])])
    frame: Frame = [_numbers(1, [stage]), *_message(2, operator)]
    for name, placement in placements.items():
        layout = _message(1, [_numbers(1, placement.devices)]) + _message(2, [_numbers(1, placement.device_axes)])
        layout += _message(3, []) + _message(4, [])  # no uneven cuts
        layout += [_numbers(5, [0]), _numbers(6, [placement.shard_step]), _numbers(7, [placement.shard_size])]
        frame += _message(3, _message(1, [name.encode()]) + _message(2, layout))
    return frame
