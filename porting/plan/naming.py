"""Accounting for every tensor: each of the source's is used or dropped, and each of the target's is filled."""

from collections import Counter
from collections.abc import Collection, Mapping

import torch

from porting.checkpoint import without_wrappers
from porting.errors import MALFORMED, BadInput, cause_of, some
from porting.modeling.meta_model import MetaModel
from porting.modeling.symbolic import Symbolic
from porting.plan.result import Plan, Planned
from porting.rules import Drop, Facts
from porting.rules.names import compiled, folded
from porting.tensors import LazyTensor

WRAPPER_DEPTH = 5


def by_layer(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Names and shapes, with the layers and experts of one kind on one line."""
    counts = Counter(f"{folded(name)} {list(tensor.shape)}" for name, tensor in tensors.items())
    first = {f"{folded(name)} {list(t.shape)}": f"{name} {list(t.shape)}" for name, t in tensors.items()}
    return [f"{line} x{count}" if count > 1 else first[line] for line, count in counts.items()]


def best_prefix(names: Collection[str], target: MetaModel) -> tuple[str, int]:
    """The prefix of a wrapper module, such as Lightning's `model.`, and how many names fit without it."""
    expected = {*target.disk, *target.memory}
    inner = target.model.base_model_prefix + "."
    scores: Counter[str] = Counter({"": 0})
    for name in names:
        parts = name.split(".")
        for depth in range(min(WRAPPER_DEPTH, len(parts))):
            rest = ".".join(parts[depth:])
            if rest in expected or inner + rest in expected:
                scores[name.removesuffix(rest)] += 1
    return max(scores.items(), key=lambda item: (item[1], -len(item[0])))


def name_native(plan: Plan) -> dict[str, Symbolic]:
    assert plan.target
    names = {name: without_wrappers(name) for name in plan.checkpoint.tensors}
    prefix = best_prefix(names.values(), plan.target)[0]
    if prefix:
        plan.notes.append(f"The prefix {prefix!r} was removed from the tensors' names.")
    named: dict[str, Symbolic] = {}
    for name, tensor in plan.checkpoint.tensors.items():
        if not names[name].startswith(prefix) or names[name].removeprefix(prefix) in named:
            plan.unmatched_source[name] = tensor
        else:
            named[names[name].removeprefix(prefix)] = Symbolic(tensor, (name,))
    plan.unprefixed = {name: symbolic.lazy for name, symbolic in named.items()}
    return named


def name_mapped(plan: Plan, facts: Facts) -> dict[str, Symbolic]:
    dialect = plan.checkpoint.dialect
    assert dialect
    named: dict[str, Symbolic] = {}
    problems: dict[str, str] = {}
    for name, tensor in plan.checkpoint.tensors.items():
        try:
            if not (matched := dialect.rule_for(without_wrappers(name), facts)):
                plan.unmatched_source[name] = tensor
            elif isinstance(matched[0], Drop):
                plan.dropped[name] = matched[0].reason
            else:
                for target, part in matched[0].apply(matched[1], tensor, facts).items():
                    if target in named:
                        raise ValueError(f"{named[target].sources[0]} already gives {target}")
                    named[target] = Symbolic(part, (name,))
        except BadInput as error:
            problems[str(error)] = str(error)
        except MALFORMED as error:
            problems.setdefault(folded(name), f"{name} {list(tensor.shape)} does not fit its rule: {cause_of(error)}.")
    plan.problems += [problem for problem in problems.values() if problem not in plan.problems]
    return named


def place(plan: Plan, named: dict[str, Symbolic], facts: Facts | None, dtype: torch.dtype | None) -> None:
    """Put each tensor under its name on disk, and account for what is left on both sides."""
    target, checkpoint = plan.target, plan.checkpoint
    assert target
    placed = {name: symbolic for name, symbolic in named.items() if name in target.disk}
    others = {name: symbolic.lazy for name, symbolic in named.items() if name not in placed}
    loaded = {
        n: t for n, t in target.to_memory(others).items() if n in target.memory and t.shape == target.memory[n].shape
    }
    for name, symbolic in target.to_disk(loaded).items():
        if name not in placed:
            placed[name] = Symbolic(symbolic.lazy, tuple(s for used in symbolic.sources for s in named[used].sources))
            for used in symbolic.sources:
                others.pop(used, None)
    for name in others:
        source = named[name].sources[0]
        if target.computes(name):
            plan.dropped[source] = "computed from the config"
        elif checkpoint.dialect is None and target.ignores(name):
            plan.dropped[source] = f"{type(target.model).__name__} ignores it; `port-model merge` keeps it"
        else:
            plan.unmatched_source[source] = checkpoint.tensors[source]

    for alias, owner in target.ties.items():
        if alias in placed and owner not in placed:
            placed[owner] = placed.pop(alias)
        elif alias in placed and placed[alias].lazy.digest == placed[owner].lazy.digest:
            plan.dropped[placed.pop(alias).sources[0]] = f"tied to {owner}"
        elif alias in placed:
            plan.doubtful_ties[alias] = owner

    misfits: dict[str, str] = {}
    for name, expected in target.disk.items():
        if name in placed:
            symbolic = placed[name]
            source = symbolic.sources[0]
            stored = checkpoint.round_to.get(source, symbolic.dtype)
            if dtype and stored.is_floating_point:
                stored = expected.dtype if expected.dtype.is_floating_point else dtype
            origin = checkpoint.origin_of(*symbolic.sources)
            plan.tensors[name] = Planned(symbolic.lazy, stored, origin, checkpoint.round_to.get(source))
            if symbolic.lazy.shape != expected.shape:
                misfits.setdefault(
                    folded(name), f"{source} gives {list(symbolic.shape)} where {name} needs {list(expected.shape)}"
                )
        elif name not in target.ties:
            plan.unmatched_target[name] = expected
    if facts and checkpoint.dialect:
        _fill(plan, facts, dtype)
    if misfits:
        plan.problems.append(
            f"The config does not fit the weights: {some(misfits.values(), 4)}. Check --config and --set."
        )


def _fill(plan: Plan, facts: Facts, dtype: torch.dtype | None) -> None:
    assert plan.checkpoint.dialect
    usual = plan.dtype
    for fill in plan.checkpoint.dialect.fills:
        for name in filter(compiled(fill.target).fullmatch, list(plan.unmatched_target)):
            if fill.when(facts):
                expected = plan.unmatched_target.pop(name)
                stored = expected.dtype if dtype else usual
                plan.tensors[name] = Planned(fill.make(expected.shape, stored), stored, fill.reason)


def report_unmatched(plan: Plan) -> None:
    name = plan.architecture.name if plan.architecture else "the model"
    if plan.unmatched_source:
        plan.problems.append(
            f"{plan.checkpoint.label}: {name} has no place for {some(by_layer(plan.unmatched_source), 8)}. "
            "If they are no part of the model, use --drop GLOB; otherwise check --config, or write a --map."
        )
    if plan.unmatched_target:
        unsaved = (
            " The checkpoint names parameters whose values it did not save." if plan.checkpoint.raw.unsaved else ""
        )
        plan.problems.append(
            f"{plan.checkpoint.label}: {name} needs {some(by_layer(plan.unmatched_target), 8)}, which the source lacks."
            f"{unsaved} Check that the checkpoint is whole and that the config is its own."
        )
