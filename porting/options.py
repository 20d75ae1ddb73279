"""The options that the command line and the Python API share. docs/reference.md describes each."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from porting.errors import BadInput

PathLike = str | os.PathLike[str]
Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the bytes done and the bytes in all. The total is 0 where it is unknown."""
UNIT_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Notice(str):
    """A stage that is worth a line of its own, such as a long wait."""


class Watched(TypedDict, total=False):
    progress: Progress | None


class ReadOptions(Watched, total=False):
    revision: str | None
    subfolder: str | None
    tag: str | None
    config: PathLike | None
    delta: PathLike | None
    lora: PathLike | Sequence[PathLike] | None
    map: PathLike | None
    set: Mapping[str, Any]
    drop: Sequence[str]
    ignore_setting: Sequence[str]
    dtype: Any


class PlanOptions(ReadOptions, total=False):
    tokenizer: PathLike | None
    vision_tower: PathLike | None
    trust_remote_code: bool


class LoadOptions(PlanOptions, total=False):
    verify: bool


class CheckOptions(PlanOptions, total=False):
    reference: PathLike | None
    dataset: PathLike | None
    allow_untrained: bool
    device: str
    workers: int | None
    plot: PathLike | None


class WriteOptions(TypedDict, total=False):
    max_shard_size: int | str
    overwrite: bool
    verify: bool
    launched: bool


class DestinationOptions(Watched, total=False):
    private: bool | None
    branch: str | None
    create_pr: bool
    commit_message: str | None


class PushOptions(DestinationOptions, total=False):
    overwrite: bool
    allow_untrained: bool
    trust_remote_code: bool


class PortOptions(CheckOptions, WriteOptions, DestinationOptions, total=False):
    push_to_hub: str | None


class MergeOptions(ReadOptions, WriteOptions, total=False):
    workers: int | None
    prefix: str
    exclude_frozen_parameters: bool


class ExportOptions(CheckOptions, total=False):
    like: PathLike | None
    to: str | None
    tensor_parallel: int | None
    pipeline_parallel: int | None
    expert_parallel: int | None
    overwrite: bool
    verify: bool


class DiffOptions(Watched, total=False):
    config: PathLike | None
    set: Mapping[str, Any]
    ignore_setting: Sequence[str]
    trust_remote_code: bool
    dtype: Any
    workers: int | None
    plot: PathLike | None
    max_shard_size: int | str
    overwrite: bool


@dataclass
class Options:
    revision: str | None = None
    subfolder: str | None = None
    tag: str | None = None
    config: PathLike | None = None
    delta: PathLike | None = None
    lora: Sequence[PathLike] = ()
    map: PathLike | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    drop: Sequence[str] = ()
    ignore_setting: Sequence[str] = ()
    dtype: Any = None
    progress: Progress | None = None
    tokenizer: PathLike | None = None
    vision_tower: PathLike | None = None
    trust_remote_code: bool = False
    reference: PathLike | None = None
    dataset: PathLike | None = None
    allow_untrained: bool = False
    device: str = "cpu"
    workers: int | None = None
    plot: PathLike | None = None
    max_shard_size: int | str = "5GB"
    overwrite: bool = False
    verify: bool = True
    launched: bool = False
    private: bool | None = None
    branch: str | None = None
    create_pr: bool = False
    commit_message: str | None = None
    push_to_hub: str | None = None
    prefix: str = ""
    exclude_frozen_parameters: bool = False
    like: PathLike | None = None
    to: str | None = None
    tensor_parallel: int | None = None
    pipeline_parallel: int | None = None
    expert_parallel: int | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            name = str(self.dtype).lower().removeprefix("torch.")
            self.dtype = DTYPES.get(name, name)
            if self.dtype not in DTYPES.values():
                raise BadInput(f"--dtype {name} is unknown. Use float32, float16 or bfloat16.")
        if {"dtype", "torch_dtype"} & self.set.keys():
            raise BadInput("The config's dtype follows the weights. Use --dtype in place of that --set.")
        self.drop, self.ignore_setting = _listed(self.drop), _listed(self.ignore_setting)
        self.lora = _listed(self.lora or ())
        self.tag = None if self.tag is None else str(self.tag)
        self.shard_bytes = _bytes(self.max_shard_size)
        for name in ("workers", "tensor_parallel", "pipeline_parallel", "expert_parallel"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise BadInput(f"--{name.replace('_', '-')} must be 1 or more.")
        if not self.verify and (self.reference or self.dataset or self.plot):
            raise BadInput(
                "--no-verify skips the checks that --reference, --dataset and --plot are for. Drop one side."
            )

    @property
    def threads(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return self.workers or min(cores, 4)

    def tell(self, stage: str, done: int = 0, total: int = 0) -> None:
        if self.progress:
            self.progress(stage, done, total)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _bytes(size: int | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    count = 0
    if found:
        number, unit, is_binary = found.groups()
        step = 1024 if is_binary else 1000
        count = int(float(number) * step ** UNIT_POWERS.get(unit, 0))
    if count < 1:
        raise BadInput(f"--max-shard-size {size} is not a size. Write it as 5GB, 500MB or 2GiB.")
    return count
