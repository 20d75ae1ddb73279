"""The record of one forward pass, small enough to keep for any model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from porting.tensors import LazyTensor

Batch = Mapping[str, torch.Tensor]
"""A model's inputs, under transformers' names for them."""
SKETCH_WIDTH = 16


@cache
def fixed_noise(rows: int, columns: int) -> torch.Tensor:
    """The same on both sides of a comparison."""
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class Sketch:
    """What weights that the batch did not reach make of a few fixed vectors."""

    values: torch.Tensor
    weights: frozenset[LazyTensor]
    input_width: int


@dataclass
class Trace:
    logits: torch.Tensor = field(init=False)
    layers: dict[str, torch.Tensor] = field(default_factory=dict)
    """A random projection of each sublayer's output, which keeps distances and takes little memory."""
    used: set[LazyTensor] = field(default_factory=set)
    """The weights of which every value took part."""
    tables: list[Sketch] = field(default_factory=list)
    """Embeddings, with one column for each of their rows."""
    idle_experts: dict[tuple[int, int], Sketch] = field(default_factory=dict)
    """By the number of the routed layer and of the expert."""
    routed_layers: int = 0
    expected_config: dict[str, Any] = field(default_factory=dict)
    """Values that no short batch can show."""
    least_vocabulary: int = 0

    def note(self, label: str, output: torch.Tensor) -> torch.Tensor:
        width = output.shape[-1]
        self.layers[label] = output.reshape(-1, width).float().cpu() @ fixed_noise(width, SKETCH_WIDTH)
        return output
