"""Lazy tensors: a shape, a dtype, and a way to read any block."""

from porting.tensors.arithmetic import Adapted, Constant, Identity, InMemory, MeanRow, Sum
from porting.tensors.blocks import blocks, equal, single_threaded
from porting.tensors.copies import Agreed, Master, same_bits, same_but_for_rounding
from porting.tensors.joining import join, paste
from porting.tensors.lazy import LazyTensor, Shape, dtype_name, finite, raw_bytes, walk
from porting.tensors.stored import Crc, Stored, stored

__all__ = [
    "Adapted",
    "Agreed",
    "Constant",
    "Crc",
    "Identity",
    "InMemory",
    "LazyTensor",
    "Master",
    "MeanRow",
    "Shape",
    "Stored",
    "Sum",
    "blocks",
    "dtype_name",
    "equal",
    "finite",
    "join",
    "paste",
    "raw_bytes",
    "same_bits",
    "same_but_for_rounding",
    "single_threaded",
    "stored",
    "walk",
]
