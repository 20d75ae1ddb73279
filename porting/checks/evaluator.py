"""What the checks and the trials of open choices share: the machine, the user's evidence, and passes already run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from porting.checks.dataset import dataset_text
from porting.checks.probe import Probe, Prober
from porting.checks.references import OtherModel, RecordedLogits
from porting.checks.runs import Machine, Run, SourceSide, model_of, plan_run, source_side
from porting.errors import BadInput
from porting.inputs import Inputs, open_inputs
from porting.options import Options
from porting.plan import Plan, Planner
from porting.rules.layouts import PADDED_VOCABULARY

MOST_PARAMETERS_FOR_MEDIA = 300_000_000
"""An image costs a larger model minutes, so it is shown one only where a map has moved the tower's tensors."""


def _reference(inputs: Inputs, machine: Machine) -> RecordedLogits | OtherModel | None:
    options = inputs.options
    if not options.reference:
        return None
    location = inputs.locate("reference", options.reference)
    if location.file:
        return RecordedLogits.read(location.folder.file(location.file))
    other = open_inputs(
        options.reference, Options(progress=options.progress, trust_remote_code=options.trust_remote_code)
    )
    inputs.other_paths += other.used_files
    draft = Planner(other, with_tokenizer=False).draft()
    if draft.problems:
        raise BadInput(*(f"--reference: {problem}" for problem in draft.problems))
    return OtherModel(plan_run(machine, "Running the reference", draft.provisional()))


@dataclass
class Subject:
    """One plan, with all that is run for it."""

    plan: Plan
    machine: Machine
    text: str | None

    @cached_property
    def prober(self) -> Prober:
        return Prober(model_of(self.plan), self.plan.architecture.auto_class, self.plan.files.tokenizer)

    @cached_property
    def probe(self) -> Probe | None:
        is_mapped = self.plan.checkpoint.dialect is not None
        return self.prober.best(wants_media=is_mapped or self.parameters <= MOST_PARAMETERS_FOR_MEDIA)

    @cached_property
    def text_probe(self) -> Probe | None:
        """Of the user's text or ours. None if the model cannot be scored on text."""
        probe = self.prober.of_text(self.text) if self.text else self.probe
        return probe if probe and probe.scored_tokens else None

    @cached_property
    def source(self) -> SourceSide | None:
        return source_side(self.machine, self.plan)

    @cached_property
    def unwritten(self) -> Run:
        return plan_run(self.machine, "Running the plan", self.plan)

    @property
    def parameters(self) -> int:
        return sum(planned.exact.numel for planned in self.plan.tensors.values())

    @property
    def padded_vocabulary(self) -> int:
        fact = self.plan.facts.get(PADDED_VOCABULARY)
        return fact.value if fact and self.plan.checkpoint.dialect else 0

    def loss(self) -> float | None:
        """Before anything is written. The source's pass on the probe serves the logits check too."""
        probe = self.text_probe
        if probe is None:
            return None
        if self.source and probe is self.probe:
            return probe.loss(self.source.run(probe.batch, tries_idle_weights=True).logits)
        return probe.loss(self.unwritten(probe.batch).logits)


@dataclass
class Evaluator:
    options: Options
    machine: Machine
    reference: RecordedLogits | OtherModel | None
    text: str | None
    _subjects: dict[Plan, Subject] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, inputs: Inputs) -> Iterator[Evaluator]:
        """Reads --reference and --dataset at once, so that a mistake in them shows before the long work."""
        options = inputs.options
        with Machine.open(options, inputs.threads) as machine:
            text = dataset_text(options.dataset) if options.dataset else None
            yield cls(options, machine, _reference(inputs, machine), text)

    def subject(self, plan: Plan) -> Subject:
        if plan not in self._subjects:
            self._subjects[plan] = Subject(plan, self.machine, self.text)
        return self._subjects[plan]

    def require_reference_fits(self, plan: Plan) -> None:
        if isinstance(self.reference, RecordedLogits):
            self.reference.require_taken_by(plan.architecture.name, self.subject(plan).prober.takes)

    def adopt(self, plan: Plan, winner: Subject) -> None:
        """The plan was finished from the candidate that won, whose source has been run already."""
        self.subject(plan).source = winner.source
