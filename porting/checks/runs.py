"""The models that can be run for a plan: its source, the plan itself, and any weights under its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from porting.checkpoint import Change, without_wrappers
from porting.checks.machine import Machine, reach
from porting.forward import Batch, ForwardPass, Products, Trace
from porting.modeling.config import build_config
from porting.modeling.meta_model import Loaded, MetaModel
from porting.modeling.streamed import run_model
from porting.plan import Plan
from porting.plan.renaming import without_prefix
from porting.reference import Params, Weights
from porting.reference.weights import RankTensors
from porting.rules import Choice, Dialect
from porting.rules.blame import map_code

SOURCE_STAGE = "Running the source"


class Run:
    """A model on its weights. It keeps the trace of each batch, since several checks want the same pass."""

    def __init__(
        self,
        machine: Machine,
        stage: str,
        weights: Loaded,
        compute: Callable[[Batch, ForwardPass], Trace],
        tied_rows: int | None,
    ) -> None:
        self.weights = weights
        self._machine = machine
        self._stage = stage
        self._compute = compute
        self._tied_rows = tied_rows
        self._traces: list[tuple[Batch, bool, Trace]] = []

    def __call__(self, batch: Batch, tries_idle_weights: bool = False) -> Trace:
        for known, did_try, trace in self._traces:
            if _same_batch(known, batch) and (did_try or not tries_idle_weights):
                return trace
        trace = self.again(batch, tries_idle_weights)
        self._traces.append((batch, tries_idle_weights, trace))
        return trace

    def again(self, batch: Batch, tries_idle_weights: bool = False, jitter: float = 0) -> Trace:
        machine = self._machine
        advance = machine.progress(self._stage, sum(weight.nbytes for weight in set(self.weights.tensors.values())))
        with machine.seat(self.weights.tensors.values()) as seat:

            def reach_origins(name: str) -> None:
                reach(self.weights.origins.get(name, [name]), seat)

            products = Products(machine.device, partial(machine.fill, seat=seat), machine.processes, advance)
            forward_pass = ForwardPass(products, tries_idle_weights, self._tied_rows, reach_origins, jitter)
            return self._compute(batch, forward_pass)


def _same_batch(first: Batch, second: Batch) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def model_of(plan: Plan, config: Mapping[str, Any] | None = None) -> MetaModel:
    """In float32, so that no constant of the model is rounded."""
    model_class = plan.architecture.model_class
    return MetaModel.build(model_class, build_config(model_class.config_class, config or plan.config))


def tied_rows(plan: Plan) -> int | None:
    text_config = plan.config.get("text_config") or plan.config
    return text_config.get("vocab_size") if plan.ties else None


def model_run(machine: Machine, stage: str, model: MetaModel, weights: Loaded, plan: Plan) -> Run:
    def compute(batch: Batch, forward_pass: ForwardPass) -> Trace:
        return run_model(model.copy(), weights.tensors, batch, forward_pass)

    return Run(machine, stage, weights, compute, tied_rows(plan))


def exact_weights(plan: Plan, model: MetaModel) -> Loaded:
    return model.as_loaded({name: planned.exact for name, planned in plan.tensors.items()})


def plan_run(machine: Machine, stage: str, plan: Plan) -> Run:
    """The model that a plan describes, unrounded and unwritten."""
    model = model_of(plan)
    return model_run(machine, stage, model, exact_weights(plan, model), plan)


@dataclass(frozen=True)
class SourceSide:
    """The reference that needs nothing supplied: the source checkpoint, run in its own conventions."""

    run: Run
    about: str
    blind_to: str
    model: MetaModel | None = None
    """For a source in transformers' names."""


def _unmerged(plan: Plan) -> str:
    changes = set(plan.checkpoint.changes.values())
    if Change.LORA_MERGED in changes:
        return ", adapter unmerged"
    if Change.DELTA_ADDED in changes:
        return ", delta beside its base"
    return ""


def source_side(machine: Machine, plan: Plan) -> SourceSide | None:
    """None for a map that has no reference."""
    dialect = plan.checkpoint.dialect
    if dialect is None:
        model = model_of(plan, plan.source_config)
        tensors = without_prefix(plan.checkpoint, plan.prefix).tensors
        weights = model.as_loaded({name: symbolic.lazy for name, symbolic in tensors.items()})
        return SourceSide(
            model_run(machine, SOURCE_STAGE, model, weights, plan),
            f"transformers' modules on the source's tensors{_unmerged(plan)}",
            "a wrong join by the files' own record, a config that was not the run's, and a wrong base",
            model,
        )
    if dialect.reference is None:
        return None
    about = "a forward pass in the source's own layout"
    if len(plan.checkpoint.shards) > 1:
        about += ", rank by rank"
    return SourceSide(
        _reference_run(machine, plan, dialect),
        about + _unmerged(plan),
        "a wrong value given or recorded, and a wrong base",
    )


def params_of(plan: Plan, dialect: Dialect) -> Params:
    """Of the map's tables, only the answers to choices are passed on: the files do not hold those."""
    checkpoint, tokenizer = plan.checkpoint, plan.files.tokenizer
    answers = {key: fact for key, fact in plan.facts.items() if isinstance(dialect.table.get(key), Choice)}
    return Params(
        recorded=checkpoint.settings.own(dialect) or {},
        given={key: fact.value for key, fact in (answers | checkpoint.stated()).items()},
        vocabulary=tokenizer.vocabulary if tokenizer else {},
    )


@dataclass(frozen=True)
class Trifle:
    """A slight way in which the class differs from the source, and the source as it was trained."""

    about: str
    run: Run


def trifle_of(machine: Machine, plan: Plan) -> Trifle | None:
    dialect = plan.checkpoint.dialect
    if not (dialect and dialect.trifle and dialect.reference):
        return None
    facts = plan.checkpoint.facts(plan.facts)
    about = facts.run("named its trifle", dialect.trifle, facts)
    return Trifle(about, _reference_run(machine, plan, dialect, as_trained=True)) if about else None


def _reference_run(machine: Machine, plan: Plan, dialect: Dialect, as_trained: bool = False) -> Run:
    shards = plan.checkpoint.shards
    ranks = [RankTensors({without_wrappers(name): tensor for name, tensor in shard.items()}) for shard in shards]
    params = replace(params_of(plan, dialect), as_trained=as_trained)
    image_token = plan.config.get("image_token_id", plan.config.get("image_token_index"))

    def compute(batch: Batch, forward_pass: ForwardPass) -> Trace:
        assert dialect.reference
        one = {name: value.to(machine.device) for name, value in batch.items()}
        if "input_ids" in one:
            one |= {name: one[name][0] for name in ("input_ids", "position_ids") if name in one}
            one.setdefault("position_ids", torch.arange(len(one["input_ids"]), device=machine.device))
            one["image_mask"] = one["input_ids"] == (-1 if image_token is None else image_token)
        with map_code("ran its reference"):
            logits = dialect.reference(Weights(ranks, forward_pass), one, params).cpu()
        forward_pass.trace.logits = logits[None] if "input_ids" in one else logits
        return forward_pass.trace

    return Run(machine, SOURCE_STAGE, Loaded(plan.checkpoint.tensors, origins={}), compute, tied_rows(plan))
