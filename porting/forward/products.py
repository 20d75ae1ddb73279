"""Float32 products on lazy weights, a block at a time. An overlay runs beside its base, as it did in training."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from porting.forward.meeting import ProductOrder, Seat, amendments, foundation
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
        seat: Seat | None = None,
    ) -> None:
        """`advance` hears of each matrix that was multiplied. Several processes share the blocks of one pass."""
        self._processes = processes
        self.device = device
        self._workers = workers
        self._advance = advance
        self._turn = turn
        self._seat = seat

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
        shape = (*inputs.shape[:-1], weight.shape[0])
        if not inputs.numel():
            return inputs.new_zeros(shape, dtype=torch.float32)
        order = ProductOrder(inputs.reshape(-1, weight.shape[1]).float().contiguous(), weight)
        if orders := self._seat.meeting.place(self._seat, order) if self._seat else [order]:
            self._fill(orders)
        outputs = order.outputs.result()
        self._advance(weight)
        return outputs.view(shape)

    def _fill(self, orders: list[ProductOrder]) -> None:
        try:
            with self._turn:
                results = self._by_blocks(orders)
        except BaseException as error:
            for order in orders:
                order.outputs.set_exception(error)
            raise
        for order, outputs in results.items():
            order.outputs.set_result(outputs)

    def _by_blocks(self, orders: list[ProductOrder]) -> dict[ProductOrder, torch.Tensor]:
        shared = foundation(orders[0].weight) if len(orders) > 1 else orders[0].weight
        plain = [order for order in orders if order.weight is shared]
        amended = [order for order in orders if order.weight is not shared]
        outputs = {order: order.inputs.new_zeros(len(order.inputs), shared.shape[0]) for order in orders}

        def multiply(rows: slice) -> None:
            block = self._block(shared, rows)
            for order in plain:
                outputs[order][:, rows] = _product(order.inputs, block)
            for order in amended:
                own_block = block if order is amended[-1] else block.clone()
                for amendment in amendments(order.weight):
                    amendment.amend((rows.start, 0), own_block)
                outputs[order][:, rows] = _product(order.inputs, own_block)

        ranges = _row_ranges(shared)
        if len(ranges) == 1:
            multiply(ranges[0])
            return outputs
        self._workers.each(multiply, self._processes.own_share(ranges))
        return {order: self._processes.summed(values) for order, values in outputs.items()}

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
