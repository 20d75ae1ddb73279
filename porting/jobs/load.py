"""The converted model in memory, with no folder written."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from porting.checks.bench import Bench
from porting.checks.evidence import settle
from porting.inputs import open_inputs
from porting.jobs.common import checksums_beside
from porting.jobs.port import config_of
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.target.config import build_config
from porting.target.loading import load_from_tensors
from porting.tensors import LazyTensor, blocks, raw_bytes
from porting.writer.shards import BlockReader


class StateDict(Mapping[str, torch.Tensor]):
    """Reads a tensor each time that it is asked for, and keeps none."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        lazy, read = self._tensors[name], BlockReader(scan=True)
        tensor = torch.empty(lazy.shape, dtype=lazy.dtype, device="cpu")
        unfilled = raw_bytes(tensor)
        for block in blocks(lazy):
            data = read(name, lazy, *block)
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _settled(source: PathLike, options: Options, checksums: bool) -> Plan:
    inputs = open_inputs(source, options)
    with ExitStack() as stack:
        wait = stack.enter_context(checksums_beside(inputs)) if checksums else list
        plan = settle(Planner(inputs), stack.enter_context(Bench.open(inputs)))
        wait()
    return plan


def _stored(plan: Plan) -> StateDict:
    return StateDict({name: planned.stored for name, planned in plan.tensors.items()})


def state_dict(source: PathLike, options: Options) -> StateDict:
    return _stored(_settled(source, options, checksums=False))


def load(source: PathLike, options: Options) -> Any:
    plan = _settled(source, options, checksums=True)
    assert plan.architecture
    config = build_config(plan.architecture.model_class.config_class, config_of(plan))
    return load_from_tensors(plan.architecture, config, _stored(plan), plan.dtype, plan.generation)
