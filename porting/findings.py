"""What a command found, as plain data. A failure carries it, and `Report` stores it."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from porting.version import VERSION

FORMAT_VERSION = 1
Origin = Literal["read", "derived", "given", "assumed", "tested"]
Fate = Literal["used", "carried", "left behind"]
Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Value:
    """A config value or a source fact, and where it came from."""

    value: Any
    origin: Origin
    how: str = ""


@dataclass(frozen=True)
class Input:
    role: str
    name: str
    """A repo id, or the last part of a path."""
    format: str = ""
    repo: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class TensorEntry:
    shape: list[int]
    dtype: str
    origin: str


@dataclass(frozen=True)
class InputFile:
    role: str
    """Of the input that it belongs to."""
    name: str
    """Relative to that input. A name that ends in a slash stands for a whole folder."""
    fate: Fate
    reason: str = ""


@dataclass(frozen=True)
class Difference:
    """Of one tensor between two checkpoints. Where a vocabulary grew, the measures are of the rows that both have."""

    status: Literal["equal", "changed", "grown", "other shape", "only in first", "only in second"]
    values: int
    changed_values: int = 0
    largest: float = 0
    relative: float = 0
    """The norm of the difference, over that of the first tensor."""
    inexact_values: int = 0
    """That the written delta does not bring back."""


def layer_and_kind(name: str) -> tuple[int | None, str]:
    """The first number in a tensor's name, and what follows it."""
    found = re.fullmatch(r".*?\.(\d{1,9})\.(.+)", name)
    return (int(found[1]), re.sub(r"\.\d+\.", ".*.", found[2])) if found else (None, name)


@dataclass
class Check:
    name: str
    status: Status
    detail: str
    measures: dict[str, float] = field(default_factory=dict)
    layers: dict[str, float] = field(default_factory=dict)
    """The relative error of each sublayer's output, in the order of the forward pass."""
    blind_to: str = ""


@dataclass
class Findings:
    format_version: int = FORMAT_VERSION
    tool_version: str = VERSION
    inputs: list[Input] = field(default_factory=list)
    map: str | None = None
    architecture: str | None = None
    auto_class: str | None = None
    needs_remote_code: bool = False
    dtype: str | None = None
    parameters: int = 0
    bytes: int = 0
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    open: dict[str, str] = field(default_factory=dict)
    config: dict[str, Value] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    unmatched_source: dict[str, list[int]] = field(default_factory=dict)
    unmatched_target: dict[str, list[int]] = field(default_factory=dict)
    files: list[InputFile] = field(default_factory=list)
    ignored_settings: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """Of each file of the folder that was checked, which is all but the card and this report."""
    differences: dict[str, Difference] = field(default_factory=dict)
    # These describe one run on one machine, and are not stored.
    output: str | None = None
    pushed_to: str | None = None
    resumed_shards: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems and all(check.status != "failed" for check in self.checks)

    @property
    def logits_were_compared(self) -> bool:
        """With the source's or with a reference, and found equal."""
        return any(check.name in ("logits", "reference") and check.status == "passed" for check in self.checks)

    def check(self, name: str) -> Check | None:
        return next((check for check in self.checks if check.name == name), None)
