"""numpy arrays on disk: in the pickles of `paddle.save`, and in `.npy` files."""

import math
import tokenize
from typing import Any

import numpy as np
import torch

from porting.containers.pickles import Opaque, Unpickler, Unread
from porting.errors import reading
from porting.storage import File
from porting.storage.parts import Latin1Text, Part
from porting.tensors import InMemory, LazyTensor, join, stored

# numpy has no bfloat16, so Paddle stores its bits as u2.
DTYPES = {
    "f8": torch.float64,
    "f4": torch.float32,
    "f2": torch.float16,
    "u2": torch.bfloat16,
    "i8": torch.int64,
    "i4": torch.int32,
    "i2": torch.int16,
    "i1": torch.int8,
    "u1": torch.uint8,
    "b1": torch.bool,
}


def _in_order(flat: LazyTensor, shape: tuple[int, ...], is_fortran: bool) -> LazyTensor:
    if not is_fortran:
        return flat.reshape(shape)
    tensor = flat.reshape(shape[::-1])
    for axis in range(len(shape) // 2):
        tensor = tensor.transpose(axis, -1 - axis)
    return tensor


def _array(file: File, value: Any) -> LazyTensor | None:
    if isinstance(value, tuple) and len(value) == 2:  # a tensor inside another object: (name, array)
        value = value[1]
    if not (isinstance(value, Opaque) and value.name.endswith("multiarray._reconstruct")):
        return None
    _version, shape, kind, is_fortran, data = value.state
    if kind.state[1] == ">":
        raise ValueError("an array is big-endian")
    dtype = DTYPES[kind.args[0]]
    if not all(type(size) is int for size in shape):
        raise ValueError("an array has an impossible shape")
    size = math.prod(shape) * dtype.itemsize
    if isinstance(data, Opaque):  # protocol 2: _codecs.encode(text, "latin1"), or bytes() for nothing
        data = data.args[0] if data.args else ""
    in_file_order = shape[::-1] if is_fortran else shape
    array: LazyTensor
    if isinstance(data, Unread) and data.is_text and size <= data.stop - data.start:
        text = Part.of(file, data.start, data.stop - data.start)
        array = stored(Latin1Text(file.path, size, file.version, text), 0, dtype, in_file_order)
    elif isinstance(data, Unread) and not data.is_text and size == data.stop - data.start:
        array = stored(file, data.start, dtype, in_file_order)
    elif isinstance(data, str) and size == len(data):
        array = InMemory((math.prod(shape),), dtype, data.encode("latin-1"))
    else:
        raise ValueError("an array's data do not fit its shape")
    return _in_order(array, shape, bool(is_fortran))


def read_paddle(file: File) -> dict[str, LazyTensor]:
    with reading(file, "a file of paddle.save"), file.stream() as stream:
        builders = {"builtins.tuple": lambda items: items, "__builtin__.tuple": lambda items: items}
        saved = dict(Unpickler(stream, file.size, builders, leave_data_unread=True).load())
        saved.pop("StructuredToParameterName@@", None)
        cut = saved.pop("UnpackBigParamInfor@@", {})
        tensors = {}
        for name, value in saved.items():
            if not isinstance(name, str) or (array := _array(file, value)) is None:
                raise ValueError(f"the entry {name} is not an array; a model's state dict holds only arrays")
            tensors[name] = array
        for name, pieces in cut.items():
            tensors[str(name)] = join([tensors.pop(piece) for piece in pieces["slices"]]).reshape(pieces["OriginShape"])
        return tensors


def read_npy(file: File) -> LazyTensor:
    with reading(file, "a .npy file"), file.stream() as stream:
        first = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        try:
            shape, is_fortran, kind = read_header(stream)
        except (SyntaxError, tokenize.TokenError) as error:
            raise ValueError("its header is garbled") from error
        array = stored(file, stream.tell(), DTYPES[kind.str.lstrip("<|")], shape[::-1] if is_fortran else shape)
        return _in_order(array, shape, is_fortran)
