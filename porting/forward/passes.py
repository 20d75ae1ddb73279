"""One forward pass. It keeps account of the weights that take part, and tries those that the batch leaves idle."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from porting.forward.products import Products
from porting.forward.trace import Sketch, Trace, fixed_noise
from porting.tensors import LazyTensor

TRIAL_VECTORS = 2


class ForwardPass:
    def __init__(
        self,
        products: Products,
        tries_idle_weights: bool = False,
        tied_rows: int | None = None,
        reach: Callable[[str], None] = lambda name: None,
        jitter: float = 0,
    ) -> None:
        """A table of `tied_rows` rows or more is also the head, which uses all of it.

        `jitter` is a relative error that is put on each product, to see what the model makes of rounding.
        """
        self._jitter = jitter
        self._random = torch.Generator().manual_seed(0)
        self.reach = reach
        """Call this with a weight's name before it is read. It may wait until the weight is written."""
        self.products = products
        self.device = products.device
        self.trace = Trace()
        self._tries_idle_weights = tries_idle_weights
        self._tied_rows = tied_rows
        self._used = self.trace.used

    def whole(self, weight: LazyTensor) -> torch.Tensor:
        self._used.add(weight)
        return self.products.whole(weight)

    def linear(self, inputs: torch.Tensor, weight: LazyTensor) -> torch.Tensor:
        self._used.add(weight)
        outputs = self.products.linear(inputs, weight)
        if not self._jitter:
            return outputs
        noise = torch.randn(outputs.shape, generator=self._random, dtype=torch.float32, device="cpu")
        return outputs * (1 + self._jitter * noise.to(self.device))

    def lookup_in_rows(self, shards: Sequence[LazyTensor], ids: torch.Tensor) -> torch.Tensor:
        """Each shard has a run of the table's rows, and answers for the ids among them."""
        stops = list(accumulate(shard.shape[0] for shard in shards))
        if ids.numel() and not 0 <= ids.min() <= ids.max() < stops[-1]:
            raise IndexError(f"a table of {stops[-1]} rows is asked for the rows {ids.min()} to {ids.max()}")
        found = torch.zeros(*ids.shape, shards[0].shape[1], dtype=torch.float32, device=self.device)
        for shard, stop in zip(shards, stops):
            start = stop - shard.shape[0]
            is_its = (start <= ids) & (ids < stop)
            found[is_its] = self.products.rows(shard, ids[is_its] - start).float()
        self._try_table(shards, stops[-1], ids, found, lambda x: torch.cat([self.linear(x, s) for s in shards], -1))
        return found

    def lookup_in_columns(self, shards: Sequence[LazyTensor], ids: torch.Tensor) -> torch.Tensor:
        """Each shard has a part of every row."""
        found = torch.cat([self.products.rows(shard, ids) for shard in shards], -1)

        def multiply(vectors: torch.Tensor) -> torch.Tensor:
            parts = vectors.split([shard.shape[1] for shard in shards], -1)
            return torch.stack([self.linear(part, shard) for part, shard in zip(parts, shards)]).sum(0)

        self._try_table(shards, shards[0].shape[0], ids, found, multiply)
        return found

    def _try_table(
        self,
        shards: Sequence[LazyTensor],
        rows: int,
        ids: torch.Tensor,
        found: torch.Tensor,
        multiply: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        is_head = self._tied_rows is not None and rows >= self._tied_rows
        is_tried = any(shards[0] in sketch.weights for sketch in self.trace.tables)
        if len(ids.unique()) == rows:
            self._used.update(shards)
        elif self._tries_idle_weights and not (is_head or is_tried):
            self.trace.tables.append(self._sketch(found.shape[-1], multiply))

    def try_idle_experts(
        self, chosen: torch.Tensor, count: int, width: int, expert: Callable[[int, torch.Tensor], torch.Tensor]
    ) -> None:
        """Call this once for each routed layer. `chosen` has the experts that the batch reached."""
        layer = self.trace.routed_layers
        self.trace.routed_layers += 1
        if not self._tries_idle_weights:
            return
        for number in sorted(set(range(count)) - set(chosen.flatten().tolist())):
            self.trace.idle_experts[layer, number] = self._sketch(width, lambda x, number=number: expert(number, x))  # type: ignore[misc]

    def _sketch(self, width: int, run: Callable[[torch.Tensor], torch.Tensor]) -> Sketch:
        self._used = set()
        values = run(fixed_noise(TRIAL_VECTORS, width).to(self.device))
        sketch = Sketch(values.cpu(), frozenset(self._used), width)
        self._used = self.trace.used
        return sketch
