"""Checking a folder against the plan that it should follow."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from porting.checks import text
from porting.checks.arithmetic import Inputs, Run, Trace
from porting.checks.evaluator import Evaluator
from porting.checks.parity import compare_runs, measure
from porting.checks.probe import Probe
from porting.checks.references import exact_weights, plan_runner
from porting.checks.rounding import without_rounding
from porting.checks.stand_in import on_this_machine
from porting.checks.streamed import in_memory_names, run_model
from porting.checks.tokenizer import check_tokenizer
from porting.errors import PortError, cause_of, some
from porting.findings import Check
from porting.modeling.loading import load_without_weights
from porting.modeling.meta_model import MetaModel
from porting.plan import Plan, Planner
from porting.sources.base import Request
from porting.sources.plain import read_weights
from porting.storage import Folder
from porting.tensors import LazyTensor, dtype_name

NOT_THE_MODELS_FAULT = (PortError, OSError, MemoryError)


def check_folder(
    folder: Folder, planner: Planner, plan: Plan, evaluator: Evaluator, found: Plan | None = None
) -> list[Check]:
    """`found` describes a folder that we did not just write. Where that has no source, it is also the `plan`."""
    with on_this_machine(folder, found) as path:
        return _check(folder, path, planner, plan, evaluator, found)


def _check(
    folder: Folder, path: Path, planner: Planner, plan: Plan, evaluator: Evaluator, found: Plan | None
) -> list[Check]:
    evaluator.options.tell("Loading the result")
    architecture = (found or plan).architecture
    assert architecture
    try:
        model, faults = load_without_weights(path, architecture, found and found.target and found.target.model.config)
    except Exception as error:
        return [Check("load", "failed", f"{architecture.auto_class} cannot load it: {cause_of(error)}")]
    if type(model).__name__ != architecture.name:
        faults["another class"] = [type(model).__name__]
    if faults:
        return [Check("load", "failed", "; ".join(f"{kind}: {some(names)}" for kind, names in faults.items()))]
    checks = [Check("load", "passed", f"{architecture.auto_class} finds every tensor and no other")]
    stops = plan.values.get("eos_token_id")
    stops_are_given = stops is not None and stops.how in ("--set", "--config")
    tokenizer_check, tokenizer = check_tokenizer(path, plan.tokenizer, model, stops_are_given)
    passes = Passes(folder, MetaModel(model), tokenizer, planner, plan, evaluator, has_source=plan is not found)
    steps = {
        "logits": passes.parity,
        "base logits": passes.base_parity,
        "rounding": passes.rounding,
        "reference": passes.reference,
        "text": passes.text,
    }
    for name, step in steps.items():
        try:
            checks += filter(None, [step()])
        except NOT_THE_MODELS_FAULT:
            raise
        except Exception as error:  # a model's own code may raise anything
            checks.append(Check(name, "failed", f"a forward pass raised {type(error).__name__}: {cause_of(error)}"))
    return [*checks, tokenizer_check]


class Passes:
    """The checks that run the folder's model."""

    def __init__(
        self,
        folder: Folder,
        target: MetaModel,
        tokenizer: Any,
        planner: Planner,
        plan: Plan,
        evaluator: Evaluator,
        has_source: bool,
    ) -> None:
        self.target, self.tokenizer, self.planner, self.plan, self.evaluator = (
            target,
            tokenizer,
            planner,
            plan,
            evaluator,
        )
        self.has_source = has_source
        raw = read_weights(Request(folder, None, []))
        assert raw
        self.written = in_memory_names(target, raw.ranks[0].tensors)
        self.unrounded = without_rounding(self.written, exact_weights(plan)) if has_source else {}
        self.as_written = self._runner(self.written)
        self.in_float32 = self._runner(self.written | self.unrounded) if self.unrounded else self.as_written

    def _runner(self, weights: Mapping[str, LazyTensor]) -> Run:
        """Several checks want the pass on the probe, so the first pass is kept."""
        kept: list[tuple[Inputs, Trace]] = []

        def run(inputs: Inputs) -> Trace:
            if kept and kept[0][0] is inputs:
                return kept[0][1]
            trace = run_model(self.target, weights, inputs, self.evaluator.arithmetic, "Running the result")
            kept.extend([] if kept else [(inputs, trace)])
            return trace

        return run

    @cached_property
    def probe(self) -> Probe | None:
        """None also where the source's own class does not run on it, which is no fault of the folder."""
        probe = self.evaluator.probe(self.plan)
        try:
            if probe and self.plan.checkpoint.dialect is None:
                self.evaluator.source_trace(self.plan) if self.has_source else self.as_written(probe.inputs)
        except NOT_THE_MODELS_FAULT:
            raise
        except Exception:
            return None
        return probe

    def parity(self) -> Check:
        side, probe = self.evaluator.side(self.plan), self.probe
        if probe is None:
            return Check("logits", "skipped", "not checked: there is no probe for this kind of model; give --reference")
        if not self.has_source:
            return Check("logits", "skipped", "not checked against a source; give --source")
        if side is None:
            return Check("logits", "skipped", "not checked against the source, whose map is your own; give --reference")
        theirs = self.evaluator.source_trace(self.plan)
        check = compare_runs("logits", self.in_float32, side.run, probe.inputs, side.about, theirs)
        check.blind_to = side.blind_to
        window = getattr(self.target.model.config, "sliding_window", None)
        if side.decoder and check.status == "passed" and window != side.decoder.window:  # too wide for the probe
            check.status, check.detail = "failed", f"sliding_window is {window}, not {side.decoder.window}"
        return check

    def base_parity(self) -> Check | None:
        """An overlay in transformers' names lies on the result of the base's map, which is checked here."""
        base, evaluator = self.plan.base, self.evaluator
        if not (
            base and base.checkpoint.dialect and (side := evaluator.side(base)) and (probe := evaluator.probe(base))
        ):
            return None
        ours = plan_runner(base, evaluator.arithmetic, "Running the base")
        return compare_runs("base logits", ours, side.run, probe.inputs, side.about, evaluator.source_trace(base))

    def rounding(self) -> Check | None:
        if not (self.unrounded and (probe := self.probe)):
            return None
        measures = measure(self.as_written(probe.inputs).logits, self.in_float32(probe.inputs).logits)[0]
        del measures["limit"]
        types = some(sorted({dtype_name(self.written[name].dtype) for name in self.unrounded}))
        detail = f"storing {types} moves the logits by {measures['max_error']:.1e} (mean KL {measures['mean_kl']:.1e})"
        return Check("rounding", "passed" if measures["max_error"] < 1e30 else "failed", detail, measures)

    def reference(self) -> Check | None:
        """A reference may have been made before or after a rounding, so any of those stages may agree with it."""
        if not (reference := self.evaluator.reference):
            return None
        runs, exact = [self.in_float32, self.as_written], self.written | self.unrounded
        merged = {n: p.exact.cast(p.overlay_dtype) for n, p in self.plan.tensors.items() if p.overlay_dtype}
        for theirs in (reference.weights, in_memory_names(self.target, merged)):
            if any(tensor.dtype != self.written.get(name, tensor).dtype for name, tensor in theirs.items()):
                narrower = {name: exact[name].cast(theirs[name].dtype) for name in without_rounding(theirs, exact)}
                runs += [self._runner(exact | narrower)] * bool(narrower)
        checks = []
        for run in dict.fromkeys(runs):
            checks.append(reference.judge(run, self.probe))
            if checks[-1].status == "passed":
                return checks[-1]
        return min(checks, key=lambda check: check.measures.get("max_error", 0))

    def text(self) -> Check:
        evaluator, inputs = self.evaluator, self.planner.inputs
        probe = evaluator.text_probe(self.plan) if evaluator.text else self.probe
        if not (probe and probe.is_text):
            return Check("text", "skipped", "it needs a causal language model and a tokenizer that fits")
        loss, base_loss = probe.loss(self.as_written(probe.inputs).logits), None
        if inputs.delta or inputs.adapters or inputs.own_adapter:
            base = self.plan.base or self.planner.without_overlays(self.plan.values)
            base_loss = None if base.problems else evaluator.loss(base, "Running the base")
        parameters = sum(planned.exact.numel for planned in self.plan.tensors.values())
        check = text.check_text(probe, loss, base_loss, parameters, evaluator.options.allow_untrained)
        is_cheap = text.TRAINED_PARAMETERS < parameters <= text.CHEAP_PARAMETERS
        # A prompt from the user's dataset may be private, and the report is published.
        if self.tokenizer and is_cheap and check.status == "passed" and not evaluator.text:
            prompt, new = self.tokenizer.batch_decode(
                text.continuation(probe, self.as_written), skip_special_tokens=True
            )
            check.detail += f"; {prompt!r} goes on {new!r}"
        return check
