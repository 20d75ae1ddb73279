"""Settling what names and shapes leave open, from the weights' values."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from porting.checks.evaluator import Evaluator, Subject
from porting.checks.probe import SAMPLE, TELLING_TOKENS
from porting.errors import BadInput
from porting.plan import Draft, Plan, Planner
from porting.plan.steps import Steps
from porting.rules.provenance import Basis, Fact

STAGE = "Trying the candidates"
TRIALS_AT_ONCE = 4
NOISE = 1e-9
"""A floor for the divergence, which keeps noise from choosing between candidates that are both right."""
LARGEST_FREQUENCY_TABLE = 4096


@dataclass(frozen=True)
class Evidence:
    """Scores a candidate; lower is better. A winner is under `bar`, and `margin` ahead of every rival."""

    name: str
    score: Callable[[Subject], float]
    bar: float
    margin: float


@dataclass(frozen=True)
class Trial:
    answers: dict[str, Any]
    score: float


def settle(planner: Planner, evaluator: Evaluator | None) -> Plan:
    """The plan that will be written. Without an evaluator, no forward pass runs."""
    draft = planner.draft()
    if draft.problems or not draft.open_choices:
        plan = draft.finished()
    else:
        plan = _choose(planner, draft, evaluator)
    _refuse_bare_delta(planner)
    if evaluator:
        evaluator.require_reference_fits(plan)
    return plan


def _evidence(evaluator: Evaluator, provisional: Plan) -> Evidence | None:
    def divergence(subject: Subject) -> float:
        assert evaluator.reference
        batch = subject.probe.batch if subject.probe else None
        check = evaluator.reference.judge(subject.unwritten, batch, subject.padded_vocabulary).check
        return math.log10(max(check.measures.get("mean_kl", math.inf), NOISE))

    def loss(subject: Subject) -> float:
        value = subject.loss()
        return math.inf if value is None or math.isnan(value) else value

    if evaluator.reference:
        evaluator.require_reference_fits(provisional)
        return Evidence("the reference", divergence, bar=math.log10(0.01), margin=1)
    probe = _on_trial(provisional, evaluator).text_probe
    return Evidence("the text", loss, bar=probe.chance, margin=math.log(1.5)) if probe else None


def _trials(planner: Planner, draft: Draft, evaluator: Evaluator, evidence: Evidence) -> list[Trial]:
    """The best comes first. A few candidates at a time run side by side, and so share one reading of the source."""
    trials = []
    combinations = product(*(choice.candidates for choice in draft.open_choices.values()))
    while batch := list(islice(combinations, TRIALS_AT_ONCE)):
        subjects = {}
        for combination in batch:
            answers = {key: Fact(answer, Basis.TESTED) for key, answer in zip(draft.open_choices, combination)}
            candidate = planner.draft(answers)
            if not candidate.problems:
                subjects[combination] = _on_trial(candidate.provisional(), evaluator)
        if not evaluator.reference:
            evaluator.machine.run_together(
                [subject.loss for subject in subjects.values()], Steps.of(draft.provisional()), STAGE
            )
        trials += [
            Trial(dict(zip(draft.open_choices, answers)), evidence.score(subject))
            for answers, subject in subjects.items()
        ]
    return sorted(trials, key=lambda trial: trial.score)


def _on_trial(plan: Plan, evaluator: Evaluator) -> Subject:
    if evaluator.text:
        return Subject(plan, evaluator.machine, evaluator.text)
    return Subject(plan, evaluator.machine, SAMPLE, TELLING_TOKENS)


def _is_clear(key: str, trials: list[Trial], evidence: Evidence) -> bool:
    best = trials[0]
    rival = min((trial.score for trial in trials if trial.answers[key] != best.answers[key]), default=math.inf)
    return best.score < evidence.bar and rival - best.score > evidence.margin


def _choose(planner: Planner, draft: Draft, evaluator: Evaluator | None) -> Plan:
    evidence = _evidence(evaluator, draft.provisional()) if evaluator else None
    trials = _trials(planner, draft, evaluator, evidence) if evaluator and evidence else []
    settled = {}
    notes = []
    for key, choice in draft.open_choices.items():
        if evidence and trials and _is_clear(key, trials, evidence):
            answer = trials[0].answers[key]
            settled[key] = Fact(answer, Basis.TESTED, f"the clear winner against {evidence.name}")
            notes.append(f"{key} is {answer}: the clear winner of {choice.candidates} against {evidence.name}.")
        elif choice.first_is_default:
            settled[key] = Fact(choice.candidates[0], Basis.ASSUMED, f"the usual case; {choice.about}")
    final = planner.draft(settled)
    if final.open_choices and not final.problems:  # fewer than before, where one answer made another choice moot
        hint = "With checks on, --tokenizer or --reference lets the weights decide."
        if evidence:
            hint = f"No candidate is a clear winner against {evidence.name}."
        raise BadInput(*final.questions(list(final.open_choices)), hint)
    return replace(final, facts={**final.facts, **settled}, notes=(*final.notes, *notes)).finished()


def _refuse_bare_delta(planner: Planner) -> None:
    base = planner.inputs.base
    name = next((name for name in base.tensors if name.endswith(".inv_freq")), None)
    if name and 0 < base.tensors[name].numel < LARGEST_FREQUENCY_TABLE and not base.tensors[name].read().any():
        raise BadInput(
            f"{base.label}: its {name} is all zero, so this is a delta and not a model. "
            "Give its base as the source, and this with --delta."
        )
