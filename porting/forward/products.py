"""Float32 products on lazy weights, a block at a time. An overlay runs beside its base, as it did in training."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from porting.forward.chores import BLOCK_VALUES, TALL_BLOCK_VALUES, Band, Chore, row_ranges
from porting.processes import ProcessGroup
from porting.tensors import Adapted, Amended, Joined, LazyTensor, WithDelta, converted

FEWEST_VALUES_FOR_ONEDNN = 1 << 16


def _product(inputs: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """`inputs @ block.T`. torch's usual float32 product is MKL's, which has half oneDNN's speed on AMD processors."""
    if not (block.is_cpu and block.numel() > FEWEST_VALUES_FOR_ONEDNN and torch.backends.mkldnn.is_available()):
        return inputs @ block.T
    # oneDNN takes its first operand as it lies by rows, and its second by columns. It would copy any other.
    if block.is_contiguous():
        return torch.ops.mkldnn._linear_pointwise(block, inputs, None, "none", [], "").T
    return torch.ops.mkldnn._linear_pointwise(inputs, block, None, "none", [], "")


@dataclass(eq=False)
class _ProductChore(Chore):
    """For the sum of `inputs @ weight.T` over the weights."""

    inputs: torch.Tensor
    outputs: torch.Tensor

    def take(self, band: Band) -> None:
        device = self.inputs.device
        blocks = (band.in_float32(w) if self.inputs.is_cpu else band.read(w).to(device).float() for w in self.weights)
        first, *others = (_product(self.inputs, block) for block in blocks)
        self.outputs[:, band.span] = sum(others, first)


def _has_overlaid_rows(weight: LazyTensor) -> bool:
    if not (isinstance(weight, Joined) and weight.axis == 0):
        return False
    return any(isinstance(part, Adapted | WithDelta) for part in weight.parts)


def _is_plain(weight: LazyTensor) -> bool:
    return not (isinstance(weight, Amended) or _has_overlaid_rows(weight))


class Products:
    def __init__(
        self,
        device: torch.device,
        fill: Callable[[Chore], None],
        processes: ProcessGroup,
        advance: Callable[[LazyTensor], None],
    ) -> None:
        """`advance` hears of each matrix that was multiplied. Several processes share the blocks of one pass."""
        self.device = device
        self._fill = fill
        self._processes = processes
        self._advance = advance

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
            if _is_plain(weight.base) and _is_plain(weight.other):
                return self._summed_products(inputs, weight.base, weight.other)
            return self.linear(inputs, weight.base) + self.linear(inputs, weight.other)
        if isinstance(weight, Adapted):
            return self._adapted(inputs, weight)
        if isinstance(weight, Joined) and _has_overlaid_rows(weight):
            return torch.cat([self.linear(inputs, part) for part in weight.parts], -1)
        return self._summed_products(inputs, weight)

    def _summed_products(self, inputs: torch.Tensor, *weights: LazyTensor) -> torch.Tensor:
        height, width = weights[0].shape
        if inputs.shape[-1] != width:
            raise ValueError(f"inputs of width {inputs.shape[-1]} do not fit a matrix of shape {[height, width]}")
        outputs = inputs.new_zeros((*inputs.shape[:-1], height), dtype=torch.float32)
        if not (inputs.numel() and height):
            return outputs
        chore = _ProductChore(weights, inputs.reshape(-1, width).float().contiguous(), outputs.view(-1, height))
        self._fill(chore)
        for weight in weights:
            self._advance(weight)
        return self._processes.summed(outputs) if chore.is_partial else outputs

    def _block(self, weight: LazyTensor, span: slice) -> torch.Tensor:
        return Band(span, weight.by_columns).in_float32(weight).to(self.device)

    def row_lengths(self, weight: LazyTensor) -> torch.Tensor:
        return torch.cat([self._block(weight, span).norm(dim=1) for span in row_ranges(weight, BLOCK_VALUES)])

    def _adapted(self, inputs: torch.Tensor, weight: Adapted) -> torch.Tensor:
        update = self.linear(self.linear(inputs, weight.down), weight.up)
        outputs = self.linear(inputs, weight.base) + weight.scale * update
        if weight.lengths is None:
            return outputs
        up, down = self.whole(weight.up), self.whole(weight.down)
        spans = row_ranges(weight, BLOCK_VALUES)
        merged = (self._block(weight.base, span) + weight.scale * up[span] @ down for span in spans)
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
