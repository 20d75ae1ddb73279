"""A tensor that a checkpoint may lack, with the values that its class gives it."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from porting.modeling.lock import ONE_MODEL_AT_A_TIME
from porting.tensors import LazyTensor, Shape


@dataclass(frozen=True, eq=False, repr=False)
class Initialised(LazyTensor):
    model: Any
    """On the meta device."""
    name: str

    @cached_property
    def digest(self) -> str:
        return self.name

    @cached_property
    def _values(self) -> torch.Tensor:
        *path, leaf = self.name.split(".")
        modules = [self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
        owner = [module for module in modules if isinstance(module, PreTrainedModel)][-1]
        holder = copy.copy(modules[-1])
        slots = "_parameters" if leaf in holder._parameters else "_buffers"
        values = torch.zeros(self.shape, dtype=self.dtype, device="cpu")
        vars(holder)[slots] = {**getattr(holder, slots), leaf: values}
        with ONE_MODEL_AT_A_TIME, torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # both sides of a check get the same
            owner._init_weights(holder)
        return values

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        out.copy_(self._values[tuple(slice(at, at + size) for at, size in zip(start, out.shape))])
