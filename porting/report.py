"""The result of every command, and the content of `port_report.json`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from porting.errors import BadInput, reading
from porting.publishable import is_private, publishable, redacted, redacted_secrets
from porting.version import VERSION

FORMAT_VERSION = 1
FILE_NAME = "port_report.json"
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
class Tensor:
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
class Report:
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
    tensors: dict[str, Tensor] = field(default_factory=dict)
    unmatched_source: dict[str, list[int]] = field(default_factory=dict)
    unmatched_target: dict[str, list[int]] = field(default_factory=dict)
    files: list[InputFile] = field(default_factory=list)
    ignored_settings: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    """Of each file of the folder that was checked, which is all but the card and this report."""
    # These describe one run on one machine, and are not stored.
    output: str | None = None
    pushed_to: str | None = None
    resumed_shards: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems and all(check.status != "failed" for check in self.checks)

    def check(self, name: str) -> Check | None:
        return next((check for check in self.checks if check.name == name), None)

    def publishable(self) -> Report:
        """Without secrets and local paths, which may have come with a config or a name."""
        config = {
            key: replace(value, value=publishable({key: value.value})[key], how=redacted(value.how))
            for key, value in self.config.items()
            if not is_private(key, value.value)
        }
        return replace(
            self,
            inputs=[replace(entry, name=redacted(entry.name), format=redacted(entry.format)) for entry in self.inputs],
            checks=[replace(check, detail=redacted(check.detail)) for check in self.checks],
            notes=[redacted(note) for note in self.notes],
            config=config,
            files=[replace(entry, name=redacted_secrets(entry.name)) for entry in self.files],
        )

    def to_json(self, stored: bool = False) -> str:
        values = dict(vars(self))
        if stored:
            left_out = [*OF_ONE_RUN, *(key for key in ONLY_IF_FILLED if not values[key])]
            values = {key: value for key, value in values.items() if key not in left_out}
        return json.dumps(values, indent=1, default=asdict) + "\n"

    @classmethod
    def load(cls, path: str | Path) -> Report:
        """Read a `port_report.json`, or the one in a folder."""
        path = Path(path, FILE_NAME) if Path(path).is_dir() else Path(path)
        with reading(path, "a port-model report"):
            values = json.loads(path.read_text(encoding="utf-8-sig"))
            if values["format_version"] > FORMAT_VERSION:
                raise BadInput(f"{path}: a later release of port-model wrote it. Upgrade port-model.")
            report = cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})
            report.inputs = [Input(**entry) for entry in values["inputs"]]
            report.files = [InputFile(**entry) for entry in values.get("files", ())]
            report.checks = [Check(**entry) for entry in values["checks"]]
            report.config = {key: Value(**entry) for key, entry in values["config"].items()}
            report.tensors = {key: Tensor(**entry) for key, entry in values["tensors"].items()}
            return report


OF_ONE_RUN = ("output", "pushed_to", "resumed_shards")
ONLY_IF_FILLED = ("files", "ignored_settings", "digests")
