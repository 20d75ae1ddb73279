"""A checkpoint's tensors as a reference sees them: under the source's names, and as each rank holds them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from porting.forward import ForwardPass
from porting.tensors import LazyTensor


@dataclass(frozen=True)
class RankTensors:
    tensors: Mapping[str, LazyTensor]

    @cached_property
    def modules(self) -> set[str]:
        """Every prefix of a name that ends in a dot, and the empty one."""
        return {name[: at + 1] for name in self.tensors for at, letter in enumerate(name) if letter == "."} | {""}


@dataclass(frozen=True)
class Weights:
    """One module. Several names are spellings of one tensor, with or without `.weight`.

    A method that does not speak of ranks takes the first rank's tensor, which suits what all ranks copy.
    """

    _ranks: Sequence[RankTensors]
    _pass: ForwardPass
    _prefix: str = ""
    number: int | None = None
    """Of the layer that it lies in."""

    def at(self, *names: str, number: int | None = None) -> Weights:
        """A module inside this one."""
        prefixes = [f"{self._prefix}{name}." for name in names]
        present = [prefix for prefix in prefixes if any(prefix in rank.modules for rank in self._ranks)]
        return replace(self, _prefix=(present or prefixes)[0], number=self.number if number is None else number)

    def layers(self, *names: str) -> list[Weights]:
        """The modules 0, 1, 2 and so on inside the one that is named."""
        stack = self.at(*names)
        return list(takewhile(lambda layer: layer.ranks, (stack.at(str(n), number=n) for n in count())))

    @property
    def ranks(self) -> list[Weights]:
        """This module on each rank that holds a part of it."""
        return [replace(self, _ranks=[rank]) for rank in self._ranks if self._prefix in rank.modules]

    def _find(self, names: Sequence[str]) -> tuple[RankTensors, str] | None:
        for name in names:
            for rank in self._ranks:
                for full in (f"{self._prefix}{name}.weight", f"{self._prefix}{name}"):
                    if full in rank.tensors:
                        return rank, full
        return None

    def _located(self, names: Sequence[str]) -> tuple[RankTensors, str]:
        found = self._find(names)
        if found is None:
            raise KeyError(f"{self._prefix}{names[0]}")
        return found

    def lazy(self, *names: str) -> LazyTensor:
        """Not yet read. It can be reshaped, transposed or cut, and given to `times`."""
        rank, full = self._located(names)
        return rank.tensors[full]

    def _matrix(self, names: Sequence[str]) -> LazyTensor:
        """About to be read. Small tensors set no pace, since a reference may look at those in any order."""
        rank, full = self._located(names)
        self._pass.reach(full)
        return rank.tensors[full]

    def has(self, *names: str) -> bool:
        return self._find(names) is not None

    def tensor(self, *names: str) -> Tensor:
        """Whole and in float32, so this is for norms and other small tensors."""
        return self._pass.whole(self.lazy(*names))

    def bias(self, *names: str) -> Tensor | float:
        """Of the weight with this name, or 0 if it has none."""
        rank, full = self._located(names)
        bias = rank.tensors.get(full.removesuffix("weight") + "bias")
        return 0.0 if bias is None else self._pass.whole(bias)

    def row_lengths(self, *names: str) -> Tensor:
        return self._pass.products.row_lengths(self._matrix(names))

    def times(self, x: Tensor, matrix: LazyTensor) -> Tensor:
        """`x @ matrix.T`, a block at a time."""
        return self._pass.linear(x, matrix)

    def product(self, x: Tensor, *names: str, turned: bool = False) -> Tensor:
        """Without the bias. A `turned` matrix is stored as [in, out]."""
        matrix = self._matrix(names)
        return self.times(x, matrix.transpose() if turned else matrix)

    def linear(self, x: Tensor, *names: str, turned: bool = False) -> Tensor:
        return self.product(x, *names, turned=turned) + self.bias(*names)

    def _holders(self, names: Sequence[str]) -> list[Weights]:
        self._located(names)
        return [rank for rank in self.ranks if rank.has(*names)]

    def column_parallel(self, x: Tensor, *names: str, turned: bool = False) -> Tensor:
        """Each rank computes some of the outputs."""
        return torch.cat([rank.linear(x, *names, turned=turned) for rank in self._holders(names)], -1)

    def row_parallel(self, x: Tensor, *names: str, turned: bool = False) -> Tensor:
        """Each rank takes some of the inputs. Their results are summed, and the bias is added once."""
        ranks = self._holders(names)
        shares = x.split([rank.lazy(*names).shape[0 if turned else 1] for rank in ranks], -1)
        results = [rank.product(share, *names, turned=turned) for rank, share in zip(ranks, shares)]
        return torch.stack(results).sum(0) + self.bias(*names)

    def lookup(self, ids: Tensor, *names: str) -> Tensor:
        return self._pass.lookup_in_rows([self._matrix(names)], ids)

    def lookup_in_rows(self, ids: Tensor, *names: str) -> Tensor:
        """Each rank holds some of the vocabulary."""
        return self._pass.lookup_in_rows([rank._matrix(names) for rank in self._holders(names)], ids)

    def lookup_in_columns(self, ids: Tensor, *names: str) -> Tensor:
        """Each rank holds some of the width."""
        return self._pass.lookup_in_columns([rank._matrix(names) for rank in self._holders(names)], ids)

    def mix_experts(
        self, x: Tensor, chosen: Tensor, shares: Tensor, experts: int, expert: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        """`chosen` and `shares` are [token, choice]. Experts that no token chose are tried on a few vectors."""
        mixed = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            tokens, choices = torch.where(chosen == number)
            mixed[tokens] += shares[tokens, choices, None] * expert(number, x[tokens])
        self._pass.try_idle_experts(chosen, experts, x.shape[-1], expert)
        return mixed

    def note(self, label: str, output: Tensor) -> Tensor:
        """Marks the output of `embedding`, `attention` or `mlp`, so that a failure can say where the sides part."""
        return self._pass.trace.note(label if self.number is None else f"layer {self.number}, {label}", output)

    def expect(self, **config: Any) -> None:
        """Values that the output's config must have, and that no short batch can show, such as a wide window."""
        self._pass.trace.expected_config.update(config)

    def expect_vocabulary(self, least: int) -> None:
        """Only rows after these may be cut off as padding."""
        self._pass.trace.least_vocabulary = least
