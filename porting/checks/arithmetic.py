"""Float32 arithmetic on lazy weights, a block at a time, and the record of a forward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

import torch

from porting.errors import BadInput, cause_of
from porting.options import Options
from porting.tensors import Adapted, LazyTensor, single_threaded

BLOCK_VALUES = 1 << 20
TALL_BLOCK_VALUES = 1 << 22
SKETCH_WIDTH = 16


@cache
def _projection(width: int) -> torch.Tensor:
    return torch.randn(width, SKETCH_WIDTH, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _product(inputs: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
    """`inputs @ block.T`. torch's usual float32 product is MKL's, which has half oneDNN's speed on AMD processors."""
    if block.is_cpu and block.numel() > 1 << 16 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(block, inputs, None, "none", [], "").T
    return inputs @ block.T


@dataclass
class Trace:
    logits: torch.Tensor = field(init=False)
    has_experts: bool = False
    layers: dict[str, torch.Tensor] = field(default_factory=dict)
    """A random projection of each sublayer's output, which keeps distances and takes little memory."""

    def note(self, label: str, output: torch.Tensor) -> torch.Tensor:
        self.layers[label] = output.reshape(-1, output.shape[-1]).float().cpu() @ _projection(output.shape[-1])
        return output


Inputs = Mapping[str, torch.Tensor]
Run = Callable[[Inputs], Trace]


class Arithmetic:
    def __init__(self, device: torch.device, pool: ThreadPoolExecutor, tell: Callable[[str, int, int], None]) -> None:
        self.device, self._pool, self._tell = device, pool, tell
        self._stage, self._done, self._total = "", 0, 0

    @classmethod
    @contextmanager
    def open(cls, options: Options, threads: int) -> Iterator[Arithmetic]:
        try:
            device = torch.zeros(1, device=options.device).cpu().new_zeros(1, device=options.device).device
        except (AssertionError, RuntimeError, ImportError) as error:
            raise BadInput(f"--device {options.device} cannot be used ({cause_of(error)}). Use cpu.") from error
        pool = ThreadPoolExecutor(threads)
        try:
            with single_threaded(), torch.no_grad():
                yield cls(device, pool, options.tell)
        finally:
            pool.shutdown(cancel_futures=True)

    def begin(self, stage: str, total: int) -> None:
        self._stage, self._done, self._total = stage, 0, total
        self._tell(stage, 0, total)

    def _wide(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(self.device)
        return values.float() if values.is_floating_point() else values

    def whole(self, weight: LazyTensor) -> torch.Tensor:
        return self._wide(weight.read())

    def rows(self, weight: LazyTensor, ids: torch.Tensor) -> torch.Tensor:
        if isinstance(weight, Adapted) and weight.lengths is None:
            return self.rows(weight.base, ids) + weight.scale * self.rows(weight.up, ids) @ self.whole(weight.down)
        distinct, where = ids.unique(return_inverse=True)
        return self._wide(torch.cat([weight.narrow(0, row, 1).read() for row in distinct.tolist()]))[where]

    def linear(self, inputs: torch.Tensor, weight: LazyTensor) -> torch.Tensor:
        """`inputs @ weight.T`. An adapter runs beside its base, unmerged, as it did in training."""
        if isinstance(weight, Adapted):
            update = self.linear(self.linear(inputs, weight.down), weight.up)
            outputs = self.linear(inputs, weight.base) + weight.scale * update
            return outputs if weight.lengths is None else outputs * self.whole(weight.lengths) / self._row_norms(weight)
        flat = inputs.reshape(-1, weight.shape[1]).contiguous()
        outputs = flat.new_empty(len(flat), weight.shape[0])

        def multiply(rows: slice) -> None:
            outputs[:, rows] = _product(flat, self._wide(self._block(weight, rows)))

        slices = self._row_slices(weight)
        for _ in self._pool.map(multiply, slices) if len(slices) > 1 else map(multiply, slices):
            pass
        self._done += weight.nbytes
        self._tell(self._stage, min(self._done, self._total), self._total)
        return outputs.view(*inputs.shape[:-1], weight.shape[0])

    def _row_slices(self, weight: LazyTensor) -> list[slice]:
        height, width = weight.shape
        count = -(-weight.numel // (TALL_BLOCK_VALUES if weight.by_columns else BLOCK_VALUES))
        step = -(-height // (count + count % 2 if count > 1 else 1))  # an even number keeps two threads busy
        return [slice(first, min(first + step, height)) for first in range(0, height, step or 1) if width]

    def _block(self, weight: LazyTensor, rows: slice) -> torch.Tensor:
        part = weight.narrow(0, rows.start, rows.stop - rows.start)
        return part.transpose().read().T if weight.by_columns else part.read()

    def _row_norms(self, weight: Adapted) -> torch.Tensor:
        up, down = self.whole(weight.up), self.whole(weight.down)
        parts = (
            self._wide(self._block(weight.base, rows)) + weight.scale * up[rows] @ down
            for rows in self._row_slices(weight)
        )
        return torch.cat([part.norm(dim=1) for part in parts])
