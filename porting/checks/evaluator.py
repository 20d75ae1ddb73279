"""What the checks and the trials of open choices share: the machine, the user's evidence, and passes already run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from porting.checks.dataset import dataset_text
from porting.checks.machine import Machine
from porting.checks.probe import DATASET_TOKENS, SAMPLE, Probe, Prober
from porting.checks.references import OtherModel, RecordedLogits
from porting.checks.runs import Run, SourceSide, Trifle, model_of, plan_run, source_side, trifle_of
from porting.errors import BadInput
from porting.inputs import Inputs, open_inputs
from porting.options import Options
from porting.plan import Plan, Planner
from porting.processes import ProcessGroup
from porting.rules.layouts import PADDED_VOCABULARY


def _reference(inputs: Inputs, machine: Machine) -> RecordedLogits | OtherModel | None:
    options = inputs.options
    if not options.reference:
        return None
    location = inputs.locate("reference", options.reference)
    if location.file and not location.file.lower().endswith(".gguf"):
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
    """To score it on, in place of the probe."""
    most_tokens: int = DATASET_TOKENS

    @cached_property
    def on_whole_sample(self) -> Subject:
        return replace(self, text=SAMPLE)

    @cached_property
    def prober(self) -> Prober:
        return Prober(model_of(self.plan), self.plan.architecture.auto_class, self.plan.files.tokenizer)

    @cached_property
    def probe(self) -> Probe | None:
        return self.prober.best(needs_media=self.plan.checkpoint.dialect is not None)

    @cached_property
    def text_probe(self) -> Probe | None:
        """Of the user's text or ours. None if the model cannot be scored on text."""
        probe = self.prober.of_text(self.text, self.most_tokens) if self.text else self.probe
        return probe if probe and probe.scored_tokens else None

    @cached_property
    def source(self) -> SourceSide | None:
        return source_side(self.machine, self.plan)

    @cached_property
    def trifle(self) -> Trifle | None:
        return trifle_of(self.machine, self.plan)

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
        """Of the plan as it is, unrounded and unwritten."""
        probe = self.text_probe
        return probe.loss(self.unwritten(probe.batch).logits) if probe else None


@dataclass
class Evaluator:
    options: Options
    machine: Machine
    reference: RecordedLogits | OtherModel | None
    text: str | None
    _subjects: dict[Plan, Subject] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, inputs: Inputs, processes: ProcessGroup | None = None) -> Iterator[Evaluator]:
        """Reads --reference and --dataset at once, so that a mistake in them shows before the long work."""
        options = inputs.options
        with Machine.open(options, inputs.threads, processes) as machine:
            text = dataset_text(options.dataset) if options.dataset else None
            yield cls(options, machine, _reference(inputs, machine), text)

    def subject(self, plan: Plan) -> Subject:
        if plan not in self._subjects:
            self._subjects[plan] = Subject(plan, self.machine, self.text)
        return self._subjects[plan]

    def require_reference_fits(self, plan: Plan) -> None:
        if isinstance(self.reference, RecordedLogits):
            self.reference.require_taken_by(plan.architecture.name, self.subject(plan).prober.takes)
