"""Checking a folder against the plan that it should follow."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import torch

from porting.checks import text
from porting.checks.arithmetic import Trace
from porting.checks.bench import Bench, exact_weights
from porting.checks.parity import compare, measure, with_same_routing
from porting.checks.probe import Probe
from porting.checks.references import Inputs
from porting.checks.rounding import without_rounding
from porting.checks.streamed import in_memory_names, run_model
from porting.checks.tokenizer import check_tokenizer
from porting.errors import PortError, cause_of, some
from porting.folders import Folder
from porting.plan import Plan, Planner
from porting.report import Check
from porting.sources.base import Request
from porting.sources.plain import read_weights
from porting.target.loading import load_without_weights
from porting.target.model import Target
from porting.tensors import LazyTensor, dtype_name


class CannotRun(Exception):
    """A model's own code raised, or ours lacks a part of the source's computation."""


def _attempt(run: Callable[[], Trace]) -> Trace:
    try:
        return run()
    except (PortError, OSError, MemoryError):
        raise
    except Exception as error:
        raise CannotRun(f"{type(error).__name__}: {cause_of(error)}") from error


class FolderChecks:
    """`found` describes a folder that we did not just write. Where that has no source, it is also the `plan`."""

    def __init__(self, folder: Path, planner: Planner, plan: Plan, bench: Bench, found: Plan | None = None) -> None:
        self.folder, self.planner, self.plan, self.bench, self.found = folder, planner, plan, bench, found
        self.has_source = plan is not found

    def run(self) -> list[Check]:
        self.bench.options.tell("Loading the result")
        load = self._load()
        if load.status == "failed":
            return [load]
        given = self.plan.values.get("eos_token_id")
        tokenizer, self.tokenizer = check_tokenizer(
            self.folder,
            self.plan.tokenizer,
            self.target.model,
            given is not None and given.how in ("--set", "--config"),
        )
        steps = {"logits": self._parity, "base logits": self._base_parity, "rounding": self._rounding}
        checks = [load]
        for name, step in (steps | {"reference": self._reference, "text": self._text}).items():
            try:
                checks += filter(None, [step()])
            except CannotRun as error:
                checks.append(Check(name, "failed", f"the model does not run on these inputs ({error})"))
        return [*checks, tokenizer]

    def _load(self) -> Check:
        architecture = (self.found or self.plan).architecture
        config = self.found and self.found.target and self.found.target.model.config
        assert architecture
        try:
            model, faults = load_without_weights(self.folder, architecture, config)
        except Exception as error:
            return Check("load", "failed", f"{architecture.auto_class} cannot load it: {cause_of(error)}")
        if type(model).__name__ != architecture.name:
            faults["another class"] = [type(model).__name__]
        if faults:
            return Check(
                "load",
                "failed",
                "; ".join(f"{kind.replace('_', ' ')}: {some(names)}" for kind, names in faults.items()),
            )
        saved = read_weights(Request(Folder(self.folder), None, []))
        assert saved
        self.target = Target(model)
        self.written = in_memory_names(self.target, saved.ranks[0].tensors)
        return Check("load", "passed", f"{architecture.auto_class} finds every tensor and no other")

    def _run(self, weights: Mapping[str, LazyTensor], inputs: Inputs) -> Trace:
        return _attempt(lambda: run_model(self.target, weights, inputs, self.bench.arithmetic, "Running the result"))

    @cached_property
    def unrounded(self) -> dict[str, LazyTensor]:
        return without_rounding(self.written, exact_weights(self.plan)) if self.has_source else {}

    @cached_property
    def probe(self) -> Probe | None:
        """None also where the source's own class does not run on it, which is no fault of the folder."""
        probe, side = self.bench.probe(self.plan), self.bench.side(self.plan)
        probe = side.fit(probe) if probe and side else probe
        try:
            if probe and self.plan.checkpoint.dialect is None:
                _attempt(lambda: self.bench.source_trace(self.plan, probe)) if self.has_source else self._as_written(
                    probe
                )
        except CannotRun:
            return None
        return probe

    def _as_written(self, probe: Probe) -> Trace:
        if not hasattr(self, "_written_trace"):
            self._written_trace = self._run(self.written, probe.inputs)
        return self._written_trace

    @cached_property
    def in_float32(self) -> Trace:
        assert self.probe
        return (
            self._run(self.written | self.unrounded, self.probe.inputs)
            if self.unrounded
            else self._as_written(self.probe)
        )

    def _compare(self, name: str, ours: Trace, theirs: Trace, against: str, *again: Callable[[], Trace]) -> Check:
        check = compare(name, ours, theirs, against)
        if check.status == "failed" and any(weight.ndim == 3 for weight in self.written.values()):
            return compare(name, *with_same_routing(*again), against)
        return check

    def _parity(self) -> Check:
        side, probe = self.bench.side(self.plan), self.probe
        if probe is None:
            return Check("logits", "skipped", "not checked: there is no probe for this kind of model; give --reference")
        if not self.has_source:
            return Check("logits", "skipped", "not checked against a source; give --source")
        if side is None:
            return Check("logits", "skipped", "not checked against the source, whose map is your own; give --reference")
        try:
            theirs = _attempt(lambda: self.bench.source_trace(self.plan, probe))
        except CannotRun as error:
            return Check("logits", "failed", f"the source does not run with its own settings ({error})")
        again = (lambda: self._run(self.written | self.unrounded, probe.inputs), lambda: side.run(probe.inputs))
        check = self._compare("logits", self.in_float32, theirs, side.about, *again)
        check.blind_to = side.blind_to
        config = self.target.model.config
        window = getattr(config, "sliding_window", None)
        if (
            side.decoder and check.status == "passed" and window != side.decoder.window
        ):  # the probe is too short to tell
            check.status, check.detail = (
                "failed",
                f"sliding_window is {window}, and the source has {side.decoder.window}",
            )
        return check

    def _base_parity(self) -> Check | None:
        """An overlay in transformers' names lies on the result of the base's map, which is checked here."""
        base, bench = self.plan.base, self.bench
        if not (base and base.checkpoint.dialect and (side := bench.side(base)) and (probe := bench.probe(base))):
            return None
        fitted = side.fit(probe)
        again = (lambda: bench.run_plan(base, fitted.inputs, "Running the base"), lambda: side.run(fitted.inputs))
        return self._compare(
            "base logits", _attempt(again[0]), _attempt(lambda: bench.source_trace(base, fitted)), side.about, *again
        )

    def _rounding(self) -> Check | None:
        if not (self.unrounded and self.probe):
            return None
        measures = measure(self._as_written(self.probe).logits, self.in_float32.logits)[0]
        del measures["limit"]
        types = some(sorted({dtype_name(self.written[name].dtype) for name in self.unrounded}))
        detail = f"storing {types} moves the logits by {measures['max_error']:.1e} (mean KL {measures['mean_kl']:.1e})"
        return Check("rounding", "passed" if measures["max_error"] < 1e30 else "failed", detail, measures)

    def _reference(self) -> Check | None:
        """The reference may have been made before or after a rounding of ours, so either may agree with it."""
        recorded, other = self.bench.recorded, self.bench.other_model
        variants = [self.written | self.unrounded] * bool(self.unrounded) + [self.written]
        checks: list[Check] = []
        if recorded:
            inputs, theirs = self._with_image_token(recorded.inputs), recorded.unpadded(recorded.logits)
            for weights in variants:
                ours = recorded.unpadded(self._run(weights, inputs).logits)
                checks.append(compare("reference", ours, theirs, "the reference file", recorded.precision))
                if checks[-1].status == "passed":
                    break
        elif other and (probe := self.probe):
            stored = exact_weights(other)
            if narrower := without_rounding(stored, variants[0]):
                variants.append(variants[0] | {name: variants[0][name].cast(stored[name].dtype) for name in narrower})

            def run_other() -> Trace:
                return _attempt(lambda: self.bench.run_plan(other, probe.inputs, "Running the reference"))

            theirs = run_other()
            for weights in variants:
                ours = self.in_float32 if not checks else self._run(weights, probe.inputs)
                checks.append(
                    self._compare(
                        "reference",
                        ours,
                        theirs,
                        "the reference model",
                        lambda w=weights: self._run(w, probe.inputs),
                        run_other,
                    )
                )  # type: ignore[misc]
                if checks[-1].status == "passed":
                    break
        elif other:
            return Check("reference", "failed", "there is no probe for this kind of model; record a reference file")
        return min(
            checks, key=lambda check: (check.status != "passed", check.measures.get("max_error", 0)), default=None
        )

    def _with_image_token(self, inputs: Inputs) -> Inputs:
        """LLaVA's own code marks an image with -200."""
        token = getattr(self.target.model.config, "image_token_id", None)
        if token is None or "input_ids" not in inputs:
            return inputs
        return {**inputs, "input_ids": inputs["input_ids"].masked_fill(inputs["input_ids"] < 0, token)}

    def _text(self) -> Check:
        bench, inputs = self.bench, self.planner.inputs
        probe = bench.text_probe(self.plan) if bench.text else self.probe
        if not (probe and probe.is_text):
            return Check("text", "skipped", "it needs a causal language model and a tokenizer that fits")
        logits = self._run(self.written, probe.inputs).logits if bench.text else self._as_written(probe).logits
        base_loss = None
        if inputs.delta or inputs.adapters or inputs.own_adapter:
            base = self.plan.base or self.planner.without_overlays(self.plan.values)
            base_loss = None if base.problems else bench.loss(base, "Running the base")
        parameters = sum(planned.exact.numel for planned in self.plan.tensors.values())
        check = text.check_text(probe, probe.loss(logits), base_loss, parameters, bench.options.allow_untrained)
        if (
            self.tokenizer
            and check.status == "passed"
            and text.TRAINED_PARAMETERS < parameters <= text.CHEAP_PARAMETERS
        ):

            def logits_of(ids: torch.Tensor) -> torch.Tensor:
                return self._run(self.written, {"input_ids": ids}).logits

            prompt, new = (
                self.tokenizer.decode(ids, skip_special_tokens=True) for ids in text.continuation(probe, logits_of)
            )
            # A prompt from the user's dataset may be private, and the report is published.
            check.detail += "" if bench.text else f"; {prompt!r} goes on {new!r}"
        return check
