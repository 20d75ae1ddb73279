"""The memory of blocks."""

import math
from collections.abc import Sequence

import numpy as np
import torch

LARGE_BYTES = 1 << 18
ALIGNMENT = 64


def new_block(size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """glibc cannot reuse a freed aligned allocation for another of its size, so torch's own would pile up."""
    count = math.prod(size)
    if count * dtype.itemsize < LARGE_BYTES:
        return torch.empty(size, dtype=dtype, device="cpu")
    memory = np.empty(count * dtype.itemsize + ALIGNMENT, np.uint8)
    skipped = -memory.ctypes.data % ALIGNMENT
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=skipped).view(*size)


def converted(block: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `block.to(dtype)`, in row-major order."""
    return block if block.dtype == dtype else new_block(block.shape, dtype).copy_(block)


class _Memory:
    """A contiguous tensor's bytes, for numpy. Each of torch's own views would hand Python's lock to another thread."""

    def __init__(self, block: torch.Tensor) -> None:
        self.owner = block
        self.__array_interface__ = {
            "data": (block.data_ptr(), False),
            "shape": (block.nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def raw_bytes(block: torch.Tensor) -> memoryview:
    assert block.is_cpu and block.is_contiguous()
    return np.asarray(_Memory(block)).data if block.nbytes else memoryview(bytearray())
