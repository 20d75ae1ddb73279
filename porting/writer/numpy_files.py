"""The frames of numpy arrays on disk: the pickle of `paddle.save`, and `.npy` files."""

import io
import pickle
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from porting.containers.numpy_files import DTYPES
from porting.errors import BadInput
from porting.tensors import LazyTensor, dtype_name
from porting.writer.frames import Frame, Slot

CODES = {dtype: code for code, dtype in DTYPES.items()}
NEW_ARRAY = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\nK\x00\x85C\x01btR"
"""Under the name that numpy 1 and 2 both load."""


def _numpy_dtype(name: str, tensor: LazyTensor) -> np.dtype:
    if tensor.dtype not in CODES:
        raise BadInput(f"{name} is {dtype_name(tensor.dtype)}, which numpy's files cannot hold. Use --drop.")
    return np.dtype(CODES[tensor.dtype])


def _pushed(value: Any) -> bytes:
    """A pickle's instructions for one value, without those that begin and end it."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=3)
    pickler.fast = True  # no memo, whose numbers would clash
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def paddle_frame(tensors: Mapping[str, LazyTensor]) -> Frame:
    frame: Frame = [pickle.PROTO + b"\x04" + pickle.EMPTY_DICT]
    for name, tensor in tensors.items():
        state = pickle.MARK + b"".join(map(_pushed, (1, tensor.shape, _numpy_dtype(name, tensor), False)))
        data = pickle.BINBYTES8 + struct.pack("<Q", tensor.nbytes)
        frame += [_pushed(name) + NEW_ARRAY + state + data, Slot(name, tensor)]
        frame.append(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
    return [*frame, pickle.STOP]


def npy_frame(name: str, tensor: LazyTensor) -> Frame:
    header = {"descr": _numpy_dtype(name, tensor).str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return [stream.getvalue(), Slot(name, tensor)]
