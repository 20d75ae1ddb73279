"""Settling what names and shapes leave open, from the weights' values."""

import math
from itertools import product
from typing import Any

from porting.checks.bench import Bench
from porting.checks.parity import compare
from porting.errors import BadInput
from porting.plan import Plan, Planner
from porting.report import Value
from porting.tensors import equal

CLEAR_MARGIN = math.log(1.5)
"""Of perplexity, in nats."""
STAGE = "Trying the candidates"


def settle(planner: Planner, bench: Bench | None) -> Plan:
    """The plan that will be written. Without a bench, no forward pass runs."""
    plan = planner.plan()
    if plan.choices and not plan.problems:
        plan = _choose(planner, plan, bench)
    if plan.problems:
        raise BadInput(*plan.problems, *(_ask(key, plan) for key, c in plan.choices.items() if not c.first_is_default))
    _refuse_bare_delta(planner)
    _settle_ties(plan)
    return plan


def _ask(key: str, plan: Plan) -> str:
    choice = plan.choices[key]
    options = " or ".join(f"--set {key}={candidate}" for candidate in choice.candidates[:12])
    return f"{plan.checkpoint.label}: {key} is open ({choice.about}). Settle it with {options}."


def _scores(bench: Bench, plans: list[Plan]) -> tuple[list[float], float, str]:
    """Each plan's score, lower being better; the score that a winner must stay under; and the kind of evidence."""
    if bench.recorded or bench.other_model:
        probe = bench.probe(plans[0])
        if bench.recorded:
            inputs, theirs, precision = (
                bench.recorded.inputs,
                bench.recorded.unpadded(bench.recorded.logits),
                bench.recorded.precision,
            )
        else:
            assert probe and bench.other_model
            inputs, theirs, precision = probe.inputs, bench.run_plan(bench.other_model, probe.inputs, STAGE), None
        scores = []
        for plan in plans:
            ours = bench.run_plan(plan, inputs, STAGE)
            ours = bench.recorded.unpadded(ours.logits) if bench.recorded else ours
            measures = compare("", ours, theirs, "", precision or ours.logits.dtype).measures
            # The floor keeps noise from choosing between candidates that are both right.
            scores.append(math.log10(max(measures.get("mean_kl", math.inf), 1e-9)) * CLEAR_MARGIN)
        return scores, math.log10(0.01) * CLEAR_MARGIN, "the reference"
    if not (probe := bench.text_probe(plans[0])):
        return [math.inf] * len(plans), 0, ""
    losses = [bench.loss(plan, STAGE) for plan in plans]
    return [loss if loss is not None and loss == loss else math.inf for loss in losses], probe.chance, "the text"


def _choose(planner: Planner, provisional: Plan, bench: Bench | None) -> Plan:
    choices = provisional.choices
    trials: list[tuple[dict[str, Any], Plan]] = []
    scores, bar, evidence = [math.inf], 0.0, ""
    if bench and (bench.recorded or bench.other_model or bench.text_probe(provisional)):
        for combination in product(*(choice.candidates for choice in choices.values())):
            values = dict(zip(choices, combination))
            plan = planner.plan({key: Value(value, "tested") for key, value in values.items()})
            trials += [] if plan.problems else [(values, plan)]
        scores, bar, evidence = _scores(bench, [plan for _, plan in trials])

    settled, notes, undecided = {}, [], []
    for key, choice in choices.items():
        best = trials[scores.index(min(scores))][0][key] if trials else None
        rival = min((score for score, (values, _) in zip(scores, trials) if values[key] != best), default=math.inf)
        if min(scores) < bar and rival - min(scores) > CLEAR_MARGIN:
            settled[key] = Value(best, "tested", f"the clear winner against {evidence}")
            notes.append(f"{key} is {best}: the clear winner of {choice.candidates} against {evidence}.")
        elif choice.first_is_default:
            settled[key] = Value(choice.candidates[0], "assumed", f"the usual case; {choice.about}")
        else:
            undecided.append(key)
    # One answer may make another question moot.
    values = {key: value.value for key, value in settled.items()}
    plan = next((plan for tried, plan in trials if tried == values), None) or planner.plan(settled)
    if asked := [_ask(key, plan) for key in undecided if key in plan.choices]:
        hint = (
            f"No candidate is a clear winner against {evidence}."
            if evidence
            else "With checks on, --tokenizer or --reference lets the weights decide."
        )
        raise BadInput(*asked, hint)
    plan.values |= settled
    plan.notes += notes
    if bench:
        bench.keep_only(plan)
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
