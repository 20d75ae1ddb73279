"""Walking a tensor in blocks of bounded size."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import torch

from porting.tensors.lazy import LazyTensor, Shape

BLOCK_BYTES = 4 << 20
TALL_BLOCK_BYTES = 16 << 20


def blocks(tensor: LazyTensor, limit: int | None = None) -> Iterator[tuple[Shape, Shape]]:
    """The corner and size of each block, in the order of the elements. Only a row over the limit is cut."""
    if not tensor.numel:
        return
    if not tensor.shape:
        yield (), ()
        return
    limit = limit or (TALL_BLOCK_BYTES if tensor.by_columns else BLOCK_BYTES)
    shape, room = tensor.shape, max(1, limit // tensor.dtype.itemsize)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= room)
    tail = shape[axis + 1 :]
    step = room // math.prod(tail)
    for outer in product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], step):
            yield (*outer, first) + (0,) * len(tail), (1,) * axis + (min(step, shape[axis] - first), *tail)


def equal(
    first: LazyTensor, second: LazyTensor, same: Callable[[torch.Tensor, torch.Tensor], bool] = torch.equal
) -> bool:
    if first.shape != second.shape:
        return False
    return first.digest == second.digest or all(
        same(first.read(*block), second.read(*block)) for block in blocks(first)
    )
