"""Settling what names and shapes leave open, from the weights' values."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

from porting.checks.evaluator import Evaluator, Subject
from porting.checks.machine import Task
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
class Candidate:
    answers: dict[str, Any]
    subject: Subject


@dataclass(frozen=True)
class Trial:
    answers: dict[str, Any]
    score: float


@dataclass(frozen=True)
class Decision:
    facts: Mapping[str, Fact]
    notes: Sequence[str]

    @property
    def answers(self) -> dict[str, Any]:
        return {key: fact.value for key, fact in self.facts.items()}


@dataclass(frozen=True)
class Guess:
    """A plan that can be written while its trials run, so that they need no reading of their own."""

    plan: Plan
    trials: Sequence[Task]
    outcome: Callable[[], tuple[Plan, bool]]
    """The settled plan, and whether it has the answers that were guessed."""


def settle(planner: Planner, evaluator: Evaluator | None) -> Plan:
    """The plan that will be written. Without an evaluator, no forward pass runs."""
    return _settle(planner, planner.draft(), evaluator)


def guess(planner: Planner, evaluator: Evaluator | None) -> Guess:
    """The usual answers, where each choice has one. Any other plan is settled at once."""
    draft = planner.draft()
    evidence = _evidence(evaluator, draft.provisional()) if evaluator and _can_guess(draft, evaluator) else None
    if not (evaluator and evidence):
        plan = _settle(planner, draft, evaluator)
        return Guess(plan, [], lambda: (plan, True))

    usual = _decide(draft, None, [])
    plan = _planned(planner, usual, evidence)
    _refuse_bare_delta(planner)
    candidates = _candidates(planner, evaluator, _ways_to_answer(draft))

    def outcome() -> tuple[Plan, bool]:
        decision = _decide(draft, evidence, _scored(candidates, evidence))
        if decision.answers != usual.answers:
            return _planned(planner, decision, evidence), False
        return replace(plan, facts={**plan.facts, **decision.facts}, notes=(*plan.notes, *decision.notes)), True

    return Guess(plan, [candidate.subject.loss for candidate in candidates], outcome)


def _can_guess(draft: Draft, evaluator: Evaluator) -> bool:
    choices = draft.open_choices.values()
    if draft.problems or not choices or evaluator.reference or evaluator.machine.processes.size > 1:
        return False
    are_few = math.prod(len(choice.candidates) for choice in choices) <= TRIALS_AT_ONCE
    return are_few and all(choice.first_is_default for choice in choices)


def _settle(planner: Planner, draft: Draft, evaluator: Evaluator | None) -> Plan:
    if draft.problems or not draft.open_choices:
        plan = draft.finished()
    else:
        evidence = _evidence(evaluator, draft.provisional()) if evaluator else None
        trials = _trials(planner, draft, evaluator, evidence) if evaluator and evidence else []
        plan = _planned(planner, _decide(draft, evidence, trials), evidence)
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


def _ways_to_answer(draft: Draft) -> Iterator[dict[str, Any]]:
    for combination in product(*(choice.candidates for choice in draft.open_choices.values())):
        yield dict(zip(draft.open_choices, combination))


def _candidates(planner: Planner, evaluator: Evaluator, ways: Iterable[dict[str, Any]]) -> list[Candidate]:
    """Those ways that give a plan."""
    candidates = []
    for answers in ways:
        draft = planner.draft({key: Fact(answer, Basis.TESTED) for key, answer in answers.items()})
        if not draft.problems:
            candidates.append(Candidate(answers, _on_trial(draft.provisional(), evaluator)))
    return candidates


def _scored(candidates: Iterable[Candidate], evidence: Evidence) -> list[Trial]:
    return [Trial(candidate.answers, evidence.score(candidate.subject)) for candidate in candidates]


def _trials(planner: Planner, draft: Draft, evaluator: Evaluator, evidence: Evidence) -> list[Trial]:
    """A few candidates at a time run side by side, and so share one reading of the source."""
    trials = []
    ways = _ways_to_answer(draft)
    while batch := list(islice(ways, TRIALS_AT_ONCE)):
        candidates = _candidates(planner, evaluator, batch)
        if not evaluator.reference:
            tasks = [candidate.subject.loss for candidate in candidates]
            evaluator.machine.run_together(tasks, Steps.of(draft.provisional()), STAGE)
        trials += _scored(candidates, evidence)
    return trials


def _on_trial(plan: Plan, evaluator: Evaluator) -> Subject:
    if evaluator.text:
        return Subject(plan, evaluator.machine, evaluator.text)
    return Subject(plan, evaluator.machine, SAMPLE, TELLING_TOKENS)


def _is_clear(key: str, best: Trial, trials: list[Trial], evidence: Evidence) -> bool:
    rival = min((trial.score for trial in trials if trial.answers[key] != best.answers[key]), default=math.inf)
    return best.score < evidence.bar and rival - best.score > evidence.margin


def _decide(draft: Draft, evidence: Evidence | None, trials: list[Trial]) -> Decision:
    best = min(trials, key=lambda trial: trial.score, default=None)
    facts = {}
    notes = []
    for key, choice in draft.open_choices.items():
        if evidence and best and _is_clear(key, best, trials, evidence):
            answer = best.answers[key]
            facts[key] = Fact(answer, Basis.TESTED, f"the clear winner against {evidence.name}")
            notes.append(f"{key} is {answer}: the clear winner of {choice.candidates} against {evidence.name}.")
        elif choice.first_is_default:
            facts[key] = Fact(choice.candidates[0], Basis.ASSUMED, f"the usual case; {choice.about}")
    return Decision(facts, notes)


def _planned(planner: Planner, decision: Decision, evidence: Evidence | None) -> Plan:
    final = planner.draft(decision.facts)
    if final.open_choices and not final.problems:  # fewer than before, where one answer made another choice moot
        hint = "With checks on, --tokenizer or --reference lets the weights decide."
        if evidence:
            hint = f"No candidate is a clear winner against {evidence.name}."
        raise BadInput(*final.questions(list(final.open_choices)), hint)
    return replace(final, facts={**final.facts, **decision.facts}, notes=(*final.notes, *decision.notes)).finished()


def _refuse_bare_delta(planner: Planner) -> None:
    base = planner.inputs.base
    name = next((name for name in base.tensors if name.endswith(".inv_freq")), None)
    if name and 0 < base.tensors[name].numel < LARGEST_FREQUENCY_TABLE and not base.tensors[name].read().any():
        raise BadInput(
            f"{base.label}: its {name} is all zero, so this is a delta and not a model. "
            "Give its base as the source, and this with --delta."
        )
