"""Checking an export: its map's reference, on the written files and rank by rank, against SOURCE."""

from functools import partial

import torch

from porting.checks.evaluator import Evaluator
from porting.checks.folder import Step, run_steps
from porting.checks.machine import Task
from porting.checks.parity import Comparison
from porting.checks.passes import Passes
from porting.checks.rounding import is_rounding
from porting.checks.runs import Run, SourceSide, model_of, model_run, source_side
from porting.checks.same_config import compare_expectations
from porting.checks.values import differing
from porting.findings import Check
from porting.plan import Plan, Planner
from porting.plan.plan import Planned
from porting.tensors import Constant, LazyTensor, Stored, Sum, walk


def _as_the_files_hold(values: LazyTensor, written: Planned) -> LazyTensor:
    """Rounded as storing rounds it. A norm may be stored less one."""
    parts = list(walk([written.exact]))
    dtype = next((part.dtype for part in parts if isinstance(part, Stored)), values.dtype)
    shift = next((part.other for part in parts if isinstance(part, Sum) and isinstance(part.other, Constant)), None)
    if shift is not None:
        return Sum.of(Sum.of(values, shift, -1).cast(dtype), shift)
    return values if torch.promote_types(values.dtype, dtype) == dtype else values.cast(dtype)


class ExportCheck:
    def __init__(self, planner: Planner, source: Plan, written: Plan, evaluator: Evaluator) -> None:
        self._written, self._evaluator = written, evaluator
        self._model = model_of(source)
        exact = {name: planned.exact for name, planned in source.with_aliases().items()}
        self._of_source = Passes(self._model, exact, planner, source, evaluator)
        self._source, self._has_overlays = source, planner.inputs.overlays.change_weights
        rounded = {name: _as_the_files_hold(exact[name], planned) for name, planned in written.tensors.items()}
        self._is_rounded = any(tensor is not exact[name] for name, tensor in rounded.items())
        self._ours = self._of_source.in_float32
        if self._is_rounded:
            self._ours = model_run(
                evaluator.machine, "Running the source", self._model, self._model.as_loaded(rounded), source
            )
        self._theirs = source_side(evaluator.machine, written)

    @property
    def _has_own_conversion(self) -> bool:
        """Then reading SOURCE may have gone wrong too."""
        return bool(self._source.checkpoint.dialect or self._source.checkpoint.changes)

    def tasks(self) -> list[Task]:
        probe = self._of_source.subject.probe
        if not (probe and self._theirs):
            return []
        own = [partial(run, probe.batch, True) for run in (self._ours, self._theirs.run)]
        if not self._has_own_conversion:
            return [*own]
        return [*(own if self._is_rounded else own[1:]), *self._of_source.tasks()]

    def _compared(self, ours: Run, theirs: SourceSide | None) -> Check:
        probe = self._of_source.probe
        if not (probe and theirs):
            return Check("logits", "skipped", "not checked: the map has no reference, or no probe fits the model")
        padded = self._evaluator.subject(self._written).padded_vocabulary
        comparison = Comparison("logits", f"SOURCE's; the files were read by {theirs.about}", padded)
        verdict = comparison.of_runs(ours, theirs.run, probe.batch)
        compare_expectations(verdict, theirs.run(probe.batch), self._model)
        read_back = self._model.as_loaded({name: planned.exact for name, planned in self._written.tensors.items()})
        leaves = {leaf for leaf in walk(ours.weights.tensors.values()) if isinstance(leaf, Stored)}
        unreached = leaves - set(walk(verdict.reached))
        if names := differing(ours.weights, read_back.tensors, is_rounding, self._evaluator.machine, unreached):
            verdict.fail(f"{names[0]}, which the probe does not reach, differs from SOURCE's")
        return verdict.check

    def _logits(self) -> Check:
        check = self._compared(self._ours, self._theirs)
        if check.status == "failed":  # a pass that rode along may have looked at a tensor before it was written
            check = self._compared(self._ours, source_side(self._evaluator.machine, self._written))
        return check

    def _source_logits(self) -> Check:
        check = self._of_source.logits()
        check.name = "source logits"
        return check

    def checks(self) -> list[Check]:
        steps: dict[str, Step] = {}
        if self._has_own_conversion:
            steps |= {"source logits": self._source_logits, "base logits": self._of_source.base_logits}
        steps |= {"logits": self._logits, "reference": self._of_source.reference}
        if self._has_overlays:  # only the text shows a wrong base
            steps["text"] = self._of_source.text
        return run_steps(steps)
