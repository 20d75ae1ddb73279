"""The plan as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from porting.checkpoint import Checkpoint
from porting.findings import TensorEntry, Value
from porting.modeling.classes import Architecture
from porting.modeling.meta_model import MetaModel
from porting.report import Report
from porting.rules.facts import OpenChoice
from porting.storage import File
from porting.tensors import LazyTensor, dtype_name
from porting.tokenizer import OutputTokenizer
from porting.unknown_settings import UnknownSettings


@dataclass(frozen=True)
class Planned:
    exact: LazyTensor
    dtype: torch.dtype
    origin: str
    overlay_dtype: torch.dtype | None = None
    """What an overlay's result is rounded to by default, and by other tools."""

    @property
    def stored(self) -> LazyTensor:
        return self.exact.cast(self.dtype)

    @property
    def is_rounded(self) -> bool:
        return torch.promote_types(self.exact.dtype, self.dtype) != self.dtype


@dataclass(eq=False)
class Plan:
    checkpoint: Checkpoint
    base: Plan | None = None
    """The base's own plan, where an overlay applies to its result."""
    architecture: Architecture | None = None
    target: MetaModel | None = None
    tokenizer: OutputTokenizer | None = None
    config: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] | None = None
    side_files: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Value] = field(default_factory=dict)
    tensors: dict[str, Planned] = field(default_factory=dict)
    unprefixed: dict[str, LazyTensor] = field(default_factory=dict)
    """For a source in transformers' names: its tensors as they are, less any wrapper's prefix."""
    dropped: dict[str, str] = field(default_factory=dict)
    choices: dict[str, OpenChoice] = field(default_factory=dict)
    doubtful_ties: dict[str, str] = field(default_factory=dict)
    """Aliases that the source also stores. Their values decide whether they are tied."""
    unmatched_source: dict[str, LazyTensor] = field(default_factory=dict)
    unmatched_target: dict[str, LazyTensor] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    token_facts: dict[str, Value] = field(default_factory=dict)
    """What had to be assumed about the tokenizer."""
    carried: dict[str, File] = field(default_factory=dict)
    """Files that go into the output as they are."""
    settings: UnknownSettings = field(default_factory=UnknownSettings)

    @property
    def dtype(self) -> torch.dtype:
        """For the config: the widest dtype that holds a tenth of the values, so that loading rounds little."""
        counts: Counter[torch.dtype] = Counter()
        for planned in self.tensors.values():
            counts[planned.dtype] += planned.exact.numel * planned.dtype.is_floating_point
        common = [dtype for dtype, count in counts.items() if count and 10 * count >= counts.total()]
        return reduce(torch.promote_types, common or [torch.float32])

    def with_aliases(self) -> dict[str, Planned]:
        assert self.target
        aliases = {alias: self.tensors[owner] for alias, owner in self.target.ties.items() if owner in self.tensors}
        return aliases | self.tensors

    def describe(self, report: Report) -> Report:
        dialect = self.checkpoint.dialect or (self.base and self.base.checkpoint.dialect)
        report.map = dialect.name if dialect else None
        if self.architecture:
            report.architecture, report.auto_class = self.architecture.name, self.architecture.auto_class
            report.needs_remote_code = bool(self.architecture.code)
        describe_tensors(report, self.tensors)
        report.dtype = dtype_name(self.dtype) if self.tensors else None
        report.config = Report(config=self.values).publishable().config
        report.dropped, report.problems, report.notes = self.dropped, self.problems, self.notes
        report.ignored_settings = self.settings.set_aside
        report.open = {key: f"one of {c.candidates}: {c.about}" for key, c in self.choices.items()}
        report.open |= {alias: f"left out if it equals {owner}" for alias, owner in self.doubtful_ties.items()}
        report.unmatched_source = {name: list(tensor.shape) for name, tensor in self.unmatched_source.items()}
        report.unmatched_target = {name: list(tensor.shape) for name, tensor in self.unmatched_target.items()}
        return report


def describe_tensors(report: Report, tensors: dict[str, Planned]) -> None:
    report.tensors = {
        name: TensorEntry(list(p.exact.shape), dtype_name(p.dtype), p.origin) for name, p in tensors.items()
    }
    report.parameters = sum(planned.exact.numel for planned in tensors.values())
    report.bytes = sum(planned.exact.numel * planned.dtype.itemsize for planned in tensors.values())
