"""Settling what names and shapes leave open, from the weights' values."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from porting.checks.evaluator import Evaluator
from porting.checks.references import plan_runner
from porting.errors import BadInput
from porting.findings import Value
from porting.plan import Plan, Planner
from porting.tensors import equal

STAGE = "Trying the candidates"


def settle(planner: Planner, evaluator: Evaluator | None) -> Plan:
    """The plan that will be written. Without a bench, no forward pass runs."""
    plan = planner.plan()
    if plan.choices and not plan.problems:
        plan = _choose(planner, plan, evaluator)
    if plan.problems:
        raise BadInput(*plan.problems, *(_ask(key, plan) for key, c in plan.choices.items() if not c.first_is_default))
    _refuse_bare_delta(planner)
    _settle_ties(plan)
    return plan


def _ask(key: str, plan: Plan) -> str:
    return f"{plan.checkpoint.label}: {plan.choices[key].ask(key)}"


@dataclass(frozen=True)
class Evidence:
    """Scores a plan; lower is better. A winner is under `bar`, and `margin` ahead of every rival."""

    name: str
    score: Callable[[Plan], float]
    bar: float
    margin: float


def _evidence(evaluator: Evaluator, provisional: Plan) -> Evidence | None:
    def divergence(plan: Plan) -> float:
        assert evaluator.reference
        check = evaluator.reference.judge(plan_runner(plan, evaluator.arithmetic, STAGE), evaluator.probe(plan))
        # The floor keeps noise from choosing between candidates that are both right.
        return math.log10(max(check.measures.get("mean_kl", math.inf), 1e-9))

    def loss(plan: Plan) -> float:
        value = evaluator.loss(plan, STAGE)
        return math.inf if value is None or math.isnan(value) else value

    if evaluator.reference:
        return Evidence("the reference", divergence, bar=math.log10(0.01), margin=1)
    probe = evaluator.text_probe(provisional)
    return Evidence("the text", loss, bar=probe.chance, margin=math.log(1.5)) if probe else None


def _choose(planner: Planner, provisional: Plan, evaluator: Evaluator | None) -> Plan:
    choices, evidence = provisional.choices, _evidence(evaluator, provisional) if evaluator else None
    trials: list[tuple[float, dict[str, Any], Plan]] = []
    for combination in product(*(choice.candidates for choice in choices.values())):
        values = dict(zip(choices, combination))
        if evidence and not (plan := planner.plan({k: Value(v, "tested") for k, v in values.items()})).problems:
            trials.append((evidence.score(plan), values, plan))

    settled, notes = {}, []
    lowest, best, _ = min(trials, key=lambda trial: trial[0], default=(math.inf, {}, None))
    for key, choice in choices.items():
        rival = min((score for score, values, _ in trials if values[key] != best[key]), default=math.inf)
        if evidence and lowest < evidence.bar and rival - lowest > evidence.margin:
            settled[key] = Value(best[key], "tested", f"the clear winner against {evidence.name}")
            notes.append(f"{key} is {best[key]}: the clear winner of {choice.candidates} against {evidence.name}.")
        elif choice.first_is_default:
            settled[key] = Value(choice.candidates[0], "assumed", f"the usual case; {choice.about}")
    answers = {key: value.value for key, value in settled.items()}
    plan = next((plan for _, values, plan in trials if values == answers), None) or planner.plan(settled)
    if plan.choices:  # fewer than before, where one answer made another question moot
        hint = "With checks on, --tokenizer or --reference lets the weights decide."
        hint = f"No candidate is a clear winner against {evidence.name}." if evidence else hint
        raise BadInput(*(_ask(key, plan) for key in plan.choices), hint)
    plan.values |= settled
    plan.notes += notes
    if evaluator:
        evaluator.keep_only(plan)
    return plan


def _refuse_bare_delta(planner: Planner) -> None:
    base = planner.inputs.base
    name = next((name for name in base.tensors if name.endswith(".inv_freq")), None)
    if name and 0 < base.tensors[name].numel < 4096 and not base.tensors[name].read().any():
        raise BadInput(
            f"{base.label}: its {name} is all zero, so this is a delta and not a model. "
            "Give its base as the source, and this with --delta."
        )


def _settle_ties(plan: Plan) -> None:
    doubtful, plan.doubtful_ties = plan.doubtful_ties, {}
    alias = next(
        (a for a, owner in doubtful.items() if not equal(plan.tensors[a].exact, plan.tensors[owner].exact)), None
    )
    stated = plan.values.get("tie_word_embeddings")
    if alias is None:
        for name, owner in doubtful.items():
            del plan.tensors[name]
            plan.dropped[f"the source of {name}"] = f"tied: it equals {owner}"
        return
    if stated and stated.how == "--set":
        raise BadInput(
            f"{alias} differs from {doubtful[alias]}, so tying them would lose it. Remove that --set, or --drop it."
        )
    plan.tensors = plan.with_aliases()
    for config in (plan.config, plan.config.get("text_config", {})):
        config["tie_word_embeddings"] = False
    plan.values["tie_word_embeddings"] = Value(False, "tested", f"{alias} differs from {doubtful[alias]}")
    if stated is None or stated.origin != "derived":
        plan.notes.append(
            f"The config ties {alias} to {doubtful[alias]}, but their values differ, so they were untied."
        )
