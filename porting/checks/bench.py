"""What the checks and the trials of open choices share: the arithmetic, the user's evidence, and passes already run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from porting.checks.arithmetic import Arithmetic, Trace
from porting.checks.probe import Probe, dataset_text
from porting.checks.references import Recorded, SourceSide, source_side
from porting.checks.streamed import in_memory_names, run_model
from porting.errors import BadInput
from porting.inputs import Inputs, open_inputs
from porting.options import Options
from porting.plan import Plan, Planner
from porting.tensors import LazyTensor


def exact_weights(plan: Plan) -> dict[str, LazyTensor]:
    assert plan.target
    return in_memory_names(plan.target, {name: planned.exact for name, planned in plan.tensors.items()})


@dataclass
class Bench:
    options: Options
    arithmetic: Arithmetic
    recorded: Recorded | None = None
    other_model: Plan | None = None
    text: str | None = None
    _sides: dict[Plan, SourceSide | None] = field(default_factory=dict)
    _source_traces: dict[Plan, Trace] = field(default_factory=dict)

    @classmethod
    def set_up(cls, inputs: Inputs, arithmetic: Arithmetic) -> Bench:
        """Reads --reference and --dataset, so that a mistake in them shows before the long work."""
        options = inputs.options
        bench = cls(options, arithmetic, text=dataset_text(options.dataset) if options.dataset else None)
        if options.reference:
            location = inputs.locate("reference", options.reference)
            if location.file:
                bench.recorded = Recorded.read(location.folder.file(location.file))
            else:
                own = Options(progress=options.progress, trust_remote_code=options.trust_remote_code)
                other = open_inputs(options.reference, own)
                inputs.paths += other.paths
                bench.other_model = Planner(other, with_tokenizer=False).plan()
                if bench.other_model.problems:
                    raise BadInput(*(f"--reference: {problem}" for problem in bench.other_model.problems))
        return bench

    def side(self, plan: Plan) -> SourceSide | None:
        if plan not in self._sides:
            self._sides[plan] = source_side(plan, self.arithmetic)
        return self._sides[plan]

    def probe(self, plan: Plan, text: str | None = None) -> Probe | None:
        assert plan.target and plan.architecture
        return Probe.of(plan.target.model, plan.architecture.auto_class, plan.tokenizer, text)

    def source_trace(self, plan: Plan, probe: Probe) -> Trace:
        """On the built-in probe, which is the same each time for a plan."""
        side = self.side(plan)
        assert side
        if plan not in self._source_traces:
            self._source_traces[plan] = side.run(probe.inputs)
        return self._source_traces[plan]

    def keep_only(self, plan: Plan) -> None:
        self._source_traces = {key: trace for key, trace in self._source_traces.items() if key is plan}

    def run_plan(self, plan: Plan, inputs: Mapping[str, torch.Tensor], stage: str) -> Trace:
        assert plan.target
        return run_model(plan.target, exact_weights(plan), inputs, self.arithmetic, stage)

    def text_probe(self, plan: Plan) -> Probe | None:
        probe = self.probe(plan, self.text)
        return probe if probe and probe.is_text else None

    def loss(self, plan: Plan, stage: str) -> float | None:
        """Of a model that is not written, on the user's text or ours."""
        if not (probe := self.text_probe(plan)):
            return None
        side = self.side(plan)
        if side and side.decoder and not self.text:
            return probe.loss(self.source_trace(plan, probe).logits)
        return probe.loss(self.run_plan(plan, probe.inputs, stage).logits)
