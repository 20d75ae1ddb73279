"""What the checks and the trials of open choices share: the arithmetic, the user's evidence, and passes already run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from porting.checks.arithmetic import Arithmetic, Trace
from porting.checks.probe import Probe, dataset_text
from porting.checks.references import OtherModel, Recorded, plan_runner
from porting.checks.source_side import SourceSide, source_side
from porting.errors import BadInput
from porting.inputs import Inputs, open_inputs
from porting.options import Options
from porting.plan import Plan, Planner


def _reference(inputs: Inputs, arithmetic: Arithmetic) -> Recorded | OtherModel | None:
    options = inputs.options
    if not options.reference:
        return None
    location = inputs.locate("reference", options.reference)
    if location.file:
        return Recorded.read(location.folder.file(location.file))
    other = open_inputs(
        options.reference, Options(progress=options.progress, trust_remote_code=options.trust_remote_code)
    )
    inputs.other_paths += other.used_files
    plan = Planner(other, with_tokenizer=False).plan()
    if plan.problems:
        raise BadInput(*(f"--reference: {problem}" for problem in plan.problems))
    return OtherModel(plan, arithmetic)


@dataclass
class Evaluator:
    options: Options
    arithmetic: Arithmetic
    reference: Recorded | OtherModel | None
    text: str | None
    _sides: dict[Plan, SourceSide | None] = field(default_factory=dict)
    _source_traces: dict[Plan, Trace] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, inputs: Inputs) -> Iterator[Evaluator]:
        """Reads --reference and --dataset at once, so that a mistake in them shows before the long work."""
        options = inputs.options
        with Arithmetic.open(options, inputs.threads) as arithmetic:
            text = dataset_text(options.dataset) if options.dataset else None
            yield cls(options, arithmetic, _reference(inputs, arithmetic), text)

    def side(self, plan: Plan) -> SourceSide | None:
        if plan not in self._sides:
            self._sides[plan] = source_side(plan, self.arithmetic)
        return self._sides[plan]

    def probe(self, plan: Plan, text: str | None = None) -> Probe | None:
        assert plan.target and plan.architecture
        probe = Probe.of(plan.target.model, plan.architecture.auto_class, plan.tokenizer, text)
        return side.fit(probe) if probe and not text and (side := self.side(plan)) else probe

    def source_trace(self, plan: Plan) -> Trace:
        """On the built-in probe."""
        side, probe = self.side(plan), self.probe(plan)
        assert side and probe
        if plan not in self._source_traces:
            self._source_traces[plan] = side.run(probe.inputs)
        return self._source_traces[plan]

    def keep_only(self, plan: Plan) -> None:
        self._source_traces = {key: trace for key, trace in self._source_traces.items() if key is plan}

    def text_probe(self, plan: Plan) -> Probe | None:
        probe = self.probe(plan, self.text)
        return probe if probe and probe.is_text else None

    def loss(self, plan: Plan, stage: str) -> float | None:
        """Of a model that is not written, on the user's text or ours."""
        if not (probe := self.text_probe(plan)):
            return None
        if self.side(plan) and not self.text:
            return probe.loss(self.source_trace(plan).logits)
        return probe.loss(plan_runner(plan, self.arithmetic, stage)(probe.inputs).logits)
