"""Float32 products on lazy weights, a block at a time. An overlay runs beside its base, as it did in training."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from porting.processes import ProcessGroup
from porting.tensors import Adapted, Joined, LazyTensor, WithDelta, Workers, converted

BLOCK_VALUES = 1 << 21
TALL_BLOCK_VALUES = 1 << 22
FEWEST_VALUES_FOR_ONEDNN = 1 << 16


def _product(inputs: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """`inputs @ block.T`. torch's usual float32 product is MKL's, which has half oneDNN's speed on AMD processors."""
    if block.is_cpu and block.numel() > FEWEST_VALUES_FOR_ONEDNN and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(block, inputs, None, "none", [], "").T
    return inputs @ block.T


def _row_ranges(weight: LazyTensor) -> list[slice]:
    if not weight.numel:
        return []
    height = weight.shape[0]
    count = -(-weight.numel // (TALL_BLOCK_VALUES if weight.by_columns else BLOCK_VALUES))
    if count > 1:
        count += count % 2  # an even number keeps two threads busy
    step = -(-height // count)
    return [slice(first, min(first + step, height)) for first in range(0, height, step)]


def _has_overlaid_rows(weight: LazyTensor) -> bool:
    if not (isinstance(weight, Joined) and weight.axis == 0):
        return False
    return any(isinstance(part, Adapted | WithDelta) for part in weight.parts)


class Products:
    def __init__(
        self,
        device: torch.device,
        workers: Workers,
        processes: ProcessGroup,
        advance: Callable[[LazyTensor], None],
        turn: AbstractContextManager[object],
    ) -> None:
        """`advance` hears of each matrix that was multiplied. Several processes share the blocks of one pass."""
        self._processes = processes
        self.device = device
        self._workers = workers
        self._advance = advance
        self._turn = turn

    def _widened(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(self.device)
        if not values.is_floating_point():
            return values
        return converted(values, torch.float32) if values.is_cpu else values.float()

    def whole(self, weight: LazyTensor) -> torch.Tensor:
        if isinstance(weight, WithDelta):
            return self.whole(weight.base) + self.whole(weight.other)
        return self._widened(weight.read())

    def rows(self, weight: LazyTensor, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, WithDelta):
            return self.rows(weight.base, ids) + self.rows(weight.other, ids)
        if isinstance(weight, Adapted) and weight.lengths is None:
            return self.rows(weight.base, ids) + weight.scale * self.rows(weight.up, ids) @ self.whole(weight.down)
        distinct, where = ids.unique(return_inverse=True)
        rows = [weight.narrow(0, row, 1).read() for row in distinct.tolist()]
        return self._widened(torch.cat([weight.narrow(0, 0, 0).read(), *rows]))[where]

    def linear(self, inputs: torch.Tensor, weight: LazyTensor) -> torch.Tensor:
        """`inputs @ weight.T`."""
        if isinstance(weight, WithDelta):
            return self.linear(inputs, weight.base) + self.linear(inputs, weight.other)
        if isinstance(weight, Adapted):
            return self._adapted(inputs, weight)
        if isinstance(weight, Joined) and _has_overlaid_rows(weight):
            return torch.cat([self.linear(inputs, part) for part in weight.parts], -1)
        if inputs.shape[-1] != weight.shape[1]:
            raise ValueError(f"inputs of width {inputs.shape[-1]} do not fit a matrix of shape {list(weight.shape)}")
        with self._turn:
            outputs = self._by_blocks(inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None], weight)
        self._advance(weight)
        return outputs.view(*inputs.shape[:-1], weight.shape[0])

    def _by_blocks(self, inputs: torch.Tensor, weight: LazyTensor) -> torch.Tensor:
        inputs = inputs.float().contiguous()
        outputs = inputs.new_zeros(len(inputs), weight.shape[0])

        def multiply(rows: slice) -> None:
            outputs[:, rows] = _product(inputs, self._block(weight, rows))

        ranges = _row_ranges(weight) if len(inputs) else []
        if len(ranges) == 1:
            multiply(ranges[0])
            return outputs
        self._workers.each(multiply, self._processes.own_share(ranges))
        return self._processes.summed(outputs)

    def _block(self, weight: LazyTensor, rows: slice) -> torch.Tensor:
        part = weight.narrow(0, rows.start, rows.stop - rows.start)
        if weight.by_columns:
            return self._widened(part.transpose().read()).T
        return self._widened(part.read())

    def row_lengths(self, weight: LazyTensor) -> torch.Tensor:
        return torch.cat([self._block(weight, rows).norm(dim=1) for rows in _row_ranges(weight)])

    def _adapted(self, inputs: torch.Tensor, weight: Adapted) -> torch.Tensor:
        update = self.linear(self.linear(inputs, weight.down), weight.up)
        outputs = self.linear(inputs, weight.base) + weight.scale * update
        if weight.lengths is None:
            return outputs
        up, down = self.whole(weight.up), self.whole(weight.down)
        merged = (self._block(weight.base, rows) + weight.scale * up[rows] @ down for rows in _row_ranges(weight))
        row_norms = torch.cat([block.norm(dim=1) for block in merged])
        return outputs * self.whole(weight.lengths) / row_norms


class DryProducts(Products):
    """Reads nothing and gives zeros, which shows whether a model takes a batch."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def whole(self, weight: LazyTensor) -> torch.Tensor:
        zeros = self._widened(torch.zeros((), dtype=weight.dtype)).expand(weight.shape)
        return zeros.contiguous() if weight.numel <= TALL_BLOCK_VALUES else zeros

    def rows(self, weight: LazyTensor, ids: torch.Tensor) -> torch.Tensor:
        if ids.numel() and not 0 <= ids.min() <= ids.max() < weight.shape[0]:
            raise IndexError(f"a table of {weight.shape[0]} rows has no row {ids.max()}")
        return torch.zeros(*ids.shape, weight.shape[1])

    def linear(self, inputs: torch.Tensor, weight: LazyTensor) -> torch.Tensor:
        if inputs.shape[-1] != weight.shape[1]:
            raise ValueError(f"inputs of width {inputs.shape[-1]} do not fit a matrix of shape {list(weight.shape)}")
        return torch.zeros(*inputs.shape[:-1], weight.shape[0])
