"""Lazy tensors: a shape, a dtype, and a way to read any block."""

from porting.tensors.blocks import blocks, equal
from porting.tensors.computed import Adapted, Amended, Constant, Identity, InMemory, MeanRow, Normalised, Sum, WithDelta
from porting.tensors.copies import Agreed, Master, same_bits, same_but_for_rounding
from porting.tensors.joining import Joined, join, paste
from porting.tensors.lazy import LazyTensor, Shape, dtype_name, finite, walk
from porting.tensors.memory import converted, new_block, raw_bytes
from porting.tensors.stored import Crc, Stored, stored
from porting.tensors.threads import Workers, single_threaded, worker_pool

__all__ = [
    "Adapted",
    "Agreed",
    "Amended",
    "Constant",
    "Crc",
    "Identity",
    "InMemory",
    "Joined",
    "LazyTensor",
    "Master",
    "MeanRow",
    "Normalised",
    "Shape",
    "Stored",
    "Sum",
    "WithDelta",
    "Workers",
    "blocks",
    "converted",
    "dtype_name",
    "equal",
    "finite",
    "join",
    "new_block",
    "paste",
    "raw_bytes",
    "same_bits",
    "same_but_for_rounding",
    "single_threaded",
    "stored",
    "walk",
    "worker_pool",
]
