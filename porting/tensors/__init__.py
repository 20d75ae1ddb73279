"""Lazy tensors: a shape, a dtype, and a way to read any block."""

from porting.tensors.arithmetic import Adapted, Constant, Identity, InMemory, MeanRow, Sum
from porting.tensors.blocks import blocks, equal, single_threaded
from porting.tensors.joining import Agreed, join, paste, same_bits
from porting.tensors.lazy import LazyTensor, Shape, dtype_name, finite, raw_bytes
from porting.tensors.stored import File, Latin1Text, stored

__all__ = [
    "Adapted",
    "Agreed",
    "Constant",
    "File",
    "Identity",
    "InMemory",
    "Latin1Text",
    "LazyTensor",
    "MeanRow",
    "Shape",
    "Sum",
    "blocks",
    "dtype_name",
    "equal",
    "finite",
    "join",
    "paste",
    "raw_bytes",
    "same_bits",
    "single_threaded",
    "stored",
]
