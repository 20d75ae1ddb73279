"""The Python API. torch and transformers are imported by the first call, not by `import porting`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Unpack

lazy import torch
lazy from transformers import PreTrainedModel

from porting.errors import EnvironmentFailure, PortError, cause_of, did_you_mean
from porting.options import (
    CheckOptions,
    DiffOptions,
    ExportOptions,
    LoadOptions,
    MergeOptions,
    Options,
    PathLike,
    PlanOptions,
    PortOptions,
    PushOptions,
)
from porting.report import Report


@contextmanager
def _call(given: Mapping[str, Any], allowed: Any) -> Iterator[Options]:
    known = allowed.__optional_keys__
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"There is no option {unknown[0]!r} here.{did_you_mean(unknown[0], sorted(known))}")
    try:
        yield Options(**given)
    except OSError as error:
        failure: PortError = EnvironmentFailure(
            f"{cause_of(error)}. Put that right and run again; finished shards are kept."
        )
        raise failure from error


def port(source: PathLike, output: PathLike | None = None, **options: Unpack[PortOptions]) -> Report:
    """Convert `source` into the transformers folder `output`, check it, and push it if `push_to_hub` names a repo.

    Raises CheckFailed, BadInput or EnvironmentFailure. After a failed check, the error's `report` has the details.
    """
    from porting.jobs.port import port

    with _call(options, PortOptions) as parsed:
        return port(source, output, parsed)


def inspect(source: PathLike, draft_map: PathLike | None = None, **options: Unpack[PlanOptions]) -> Report:
    """The plan for `source`. What is wrong with it is in the report's `problems`, and is not raised."""
    from porting.jobs.inspect import inspect

    with _call(options, PlanOptions) as parsed:
        return inspect(source, parsed, draft_map)


def verify(model: PathLike, source: PathLike | None = None, **options: Unpack[CheckOptions]) -> Report:
    """Check the transformers folder or repo `model`, against `source` if that is given. Raises CheckFailed."""
    from porting.jobs.verify import verify

    with _call(options, CheckOptions) as parsed:
        return verify(model, source, parsed)


def merge(source: PathLike, output: PathLike, **options: Unpack[MergeOptions]) -> Report:
    """Join ranks, apply a delta or LoRA and cast, under the source's own names."""
    from porting.jobs.merge import merge

    with _call(options, MergeOptions) as parsed:
        return merge(source, output, parsed)


def export(source: PathLike, output: PathLike, **options: Unpack[ExportOptions]) -> Report:
    """Write `source` as a framework's own files: those of the checkpoint `like`, or those of the format `to`."""
    from porting.jobs.export import export

    with _call(options, ExportOptions) as parsed:
        return export(source, output, parsed)


def diff(first: PathLike, second: PathLike, output: PathLike | None = None, **options: Unpack[DiffOptions]) -> Report:
    """Compare two checkpoints; see the report's `differences`. `output` gets the delta from `first` to `second`."""
    from porting.jobs.diff import diff

    with _call(options, DiffOptions) as parsed:
        return diff(first, second, output, parsed)


def push(model: PathLike, repo: str, **options: Unpack[PushOptions]) -> Report:
    """Send the finished folder `model` to the Hub in one commit. A new repo is private unless `private=False`."""
    from porting.jobs.push import push

    with _call(options, PushOptions) as parsed:
        return push(model, repo, parsed)


def load(source: PathLike, **options: Unpack[LoadOptions]) -> PreTrainedModel:
    """The transformers model, in memory. Every tensor is accounted for and scanned, but no logits are compared."""
    from porting.jobs.load import load

    with _call(options, LoadOptions) as parsed:
        return load(source, parsed)


def state_dict(source: PathLike, **options: Unpack[LoadOptions]) -> Mapping[str, torch.Tensor]:
    """The tensors that `port` would write, under the same names. Each is read when it is asked for."""
    from porting.jobs.load import state_dict

    with _call(options, LoadOptions) as parsed:
        return state_dict(source, parsed)
