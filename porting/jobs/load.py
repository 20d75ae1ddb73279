"""The converted model in memory, with no folder written."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from porting.checks.choices import settle
from porting.checks.evaluator import Evaluator
from porting.inputs import Inputs, open_inputs
from porting.integrity import Audit
from porting.jobs.port import config_of
from porting.jobs.source_check import SourceCheck
from porting.modeling.config import build_config
from porting.modeling.loading import load_from_tensors
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.tensors import LazyTensor, Shape, Workers, blocks, new_block, worker_pool
from porting.writer.filling import fill_checked


class StateDict(Mapping[str, torch.Tensor]):
    """Reads a tensor each time that it is asked for, and keeps none."""

    def __init__(self, tensors: Mapping[str, LazyTensor], threads: int, audit: Audit | None = None) -> None:
        self._tensors = tensors
        self._threads = threads
        self._audit = audit
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> torch.Tensor:
        if self._audit is None:
            return self._read(name)
        with self._lock:
            self._audit.watch([self._tensors[name]])
            tensor = self._read(name)
            self._audit.complete()
        return tensor

    def _read(self, name: str) -> torch.Tensor:
        lazy = self._tensors[name]
        tensor = new_block(lazy.shape, lazy.dtype)  # numpy asks for huge pages, which take far fewer faults

        def fill(block: tuple[Shape, Shape]) -> None:
            start, size = block
            fill_checked(name, lazy, start, tensor[tuple(slice(at, at + n) for at, n in zip(start, size))], scan=True)

        with worker_pool(self._threads) as pool:
            Workers(pool, self._threads).each(fill, list(blocks(lazy)))
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _settled(inputs: Inputs) -> Plan:
    with Evaluator.open(inputs) as evaluator:
        return settle(Planner(inputs), evaluator)


def _stored(plan: Plan) -> dict[str, LazyTensor]:
    return {name: planned.stored for name, planned in plan.tensors.items()}


def state_dict(source: PathLike, options: Options) -> StateDict:
    inputs = open_inputs(source, options)
    plan = _settled(inputs)
    with SourceCheck.watching(inputs, ()) as source_check:
        source_check.result()
    return StateDict(_stored(plan), inputs.threads, source_check.audit)


def load(source: PathLike, options: Options) -> Any:
    inputs = open_inputs(source, options)
    plan = _settled(inputs)
    config = build_config(plan.architecture.model_class.config_class, config_of(plan))
    tensors = _stored(plan)
    with SourceCheck.watching(inputs, tensors.values()) as source_check:
        model = load_from_tensors(
            plan.architecture, config, StateDict(tensors, inputs.threads), plan.dtype, plan.files.generation
        )
        source_check.result()
    return model
