"""The plan: a frozen value that says all that will be written. It has no problems and no open choices."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import torch

from porting.checkpoint import Checkpoint
from porting.modeling.classes import Architecture
from porting.rules.provenance import Fact
from porting.storage import File
from porting.tensors import LazyTensor
from porting.tokenizer import OutputTokenizer

COMMON_SHARE = 0.1


@dataclass(frozen=True)
class Planned:
    exact: LazyTensor
    dtype: torch.dtype
    origin: str
    overlay_dtype: torch.dtype | None = None
    """What a sum or a dequantised tensor is rounded to by default, and by other tools."""
    sources: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.exact.numel * self.dtype.itemsize

    @property
    def stored(self) -> LazyTensor:
        return self.exact.cast(self.dtype)

    @property
    def is_rounded(self) -> bool:
        return torch.promote_types(self.exact.dtype, self.dtype) != self.dtype


def usual_dtype(tensors: Iterable[Planned]) -> torch.dtype:
    """The widest dtype that holds a tenth of the values, so that loading in it rounds little."""
    counts: Counter[torch.dtype] = Counter()
    for planned in tensors:
        if planned.dtype.is_floating_point and planned.exact.numel:
            counts[planned.dtype] += planned.exact.numel
    common = [dtype for dtype, count in counts.items() if count >= COMMON_SHARE * counts.total()]
    return reduce(torch.promote_types, common or [torch.float32])


@dataclass(frozen=True)
class SideFiles:
    """All of the output but its weights and config."""

    tokenizer: OutputTokenizer | None = None
    generation: Mapping[str, Any] | None = None
    processor: Mapping[str, Any] = field(default_factory=dict)
    """JSON values by file name."""
    carried: Mapping[str, File] = field(default_factory=dict)
    """They go into the output as they are."""


@dataclass(frozen=True, eq=False)
class Plan:
    checkpoint: Checkpoint
    bases: tuple[Plan, ...]
    """The plans on whose results an overlay lies, the first one first."""
    architecture: Architecture
    source_config: Mapping[str, Any]
    """The values from which `config` was built."""
    config: Mapping[str, Any]
    facts: Mapping[str, Fact]
    tensors: Mapping[str, Planned]
    ties: Mapping[str, str]
    """Each alias that is not stored, and its owner."""
    dropped: Mapping[str, str]
    prefix: str
    """A wrapper's, which was removed from the source's names."""
    files: SideFiles
    notes: tuple[str, ...]
    ignored_settings: Mapping[str, str]

    @cached_property
    def dtype(self) -> torch.dtype:
        return usual_dtype(self.tensors.values())

    def with_aliases(self) -> dict[str, Planned]:
        aliases = {alias: self.tensors[owner] for alias, owner in self.ties.items()}
        return {**self.tensors, **aliases}
