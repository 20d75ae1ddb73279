"""The checks that run the folder's model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from porting.checks.evaluator import Evaluator, Subject
from porting.checks.machine import Task
from porting.checks.parity import HUGE, Comparison, Verdict, measure
from porting.checks.probe import Probe
from porting.checks.references import OtherModel, RecordedLogits
from porting.checks.rounding import is_rounding, same_after_any_rounding, without_rounding
from porting.checks.runs import Run, SourceSide, exact_weights, model_run
from porting.checks.same_config import compare_expectations, same_computation
from porting.checks.text import FLUENT_PARAMETERS, FLUENT_PERPLEXITY, LOOSE_PERPLEXITY, WORSE_THAN_RECORDED, TextScore
from porting.checks.values import Same, cut_to_fit, differing
from porting.errors import some
from porting.findings import Check
from porting.modeling.meta_model import Loaded, MetaModel
from porting.plan import Plan, Planner
from porting.tensors import LazyTensor, dtype_name, walk

Tensors = Mapping[str, LazyTensor]


@dataclass(frozen=True)
class Precedent:
    """What the report of a folder says, for a check without its source."""

    padded_vocabulary: int = 0
    perplexity: float = 0


class Passes:
    def __init__(
        self,
        model: MetaModel,
        on_disk: Tensors,
        planner: Planner,
        plan: Plan,
        evaluator: Evaluator,
        precedent: Precedent | None = None,
    ) -> None:
        """`model` and `on_disk` are the folder's. With a `precedent` there is no source, and `plan` is the folder's."""
        self.model = model
        self.on_disk = on_disk
        self.planner = planner
        self.plan = plan
        self.evaluator = evaluator
        self.subject = evaluator.subject(plan)
        self.has_source = precedent is None
        self.precedent = precedent or Precedent(self.subject.padded_vocabulary)
        self.written = model.as_loaded(on_disk)
        self.exact = exact_weights(plan, model) if self.has_source else self.written
        self.unrounded = without_rounding(self.written.tensors, self.exact.tensors)
        self.as_written = self._run(self.written)
        self.in_float32 = self._run(self.written.changed(self.unrounded)) if self.unrounded else self.as_written
        self.reached: set[LazyTensor] = set()
        """The tensors on the disk that a pass compared."""
        self.compared_by_value = False
        self._differing_from_source: list[str] | None = None

    def _run(self, weights: Loaded) -> Run:
        return model_run(self.evaluator.machine, "Running the result", self.model, weights, self.plan)

    def tasks(self) -> list[Task]:
        """The passes that the checks will ask for. They can run side by side, and each keeps its result."""
        source, probe, reference = self.source, self.subject.probe, self.evaluator.reference
        compares_passes = bool(source) and not self.is_plain_copy
        tasks: list[Task] = []
        if self.has_source and not (compares_passes and probe):
            tasks.append(self.differing_from_source)
        if isinstance(reference, RecordedLogits):
            tasks.append(partial(self.in_float32, reference.batch))
        if probe is None:
            return tasks
        passes = {(self.main_run, probe): compares_passes}
        if source and compares_passes:
            passes[source.run, probe] = True
        if source and self.subject.trifle:
            passes[self.subject.trifle.run, probe] = False
        if isinstance(reference, OtherModel):
            passes |= {(self.in_float32, probe): True, (reference.run, probe): True}
        for base, base_source, base_probe in self._checked_bases():
            passes |= {(base.unwritten, base_probe): True, (base_source.run, base_probe): True}
        text_subject, text_base = self._text_subjects()
        if text_subject.text_probe:
            passes.setdefault((self.main_run, text_subject.text_probe), False)
        if text_base and text_base.text_probe and text_subject.text_probe:
            passes.setdefault((text_base.unwritten, text_base.text_probe), False)
        tasks += [partial(run, used.batch, tries_idle_weights) for (run, used), tries_idle_weights in passes.items()]
        if self.unrounded:
            tasks.append(partial(self.rounding_runs[1], probe.beginning))
        return tasks

    @property
    def source(self) -> SourceSide | None:
        return self.subject.source if self.has_source else None

    @cached_property
    def is_plain_copy(self) -> bool:
        """With no map and no overlay, equal tensors under an equal config are all that a second pass could show."""
        source = self.source
        if not (source and source.model) or self.plan.checkpoint.changes:
            return False
        theirs, ours = source.model.module.config.to_dict(), self.model.module.config.to_dict()
        return source.model.name == self.model.name and same_computation(theirs, ours, self.plan.config)

    @property
    def main_run(self) -> Run:
        return self.as_written if self.is_plain_copy else self.in_float32

    @cached_property
    def probe(self) -> Probe | None:
        """None where the class needs inputs that we cannot make. Any other failure to run is the model's."""
        probe = self.subject.probe
        if probe is None:
            return None
        try:
            self.main_run(probe.batch, tries_idle_weights=bool(self.source) and not self.is_plain_copy)
        except Exception:
            if self.subject.prober.is_unfit(probe):
                return None
            raise
        return probe

    def differing_from_source(self) -> list[str]:
        """By value. Under a map, that is what the plan makes of the source."""
        if self._differing_from_source is None:
            self._differing_from_source = differing(
                self.written, self.source_values, is_rounding, self.evaluator.machine
            )
        return self._differing_from_source

    @property
    def source_values(self) -> Tensors:
        source = self.source
        return source.run.weights.tensors if source and source.model else self.exact.tensors

    def _complete(self, verdict: Verdict, theirs: Tensors | None, same: Same, whose: str) -> Check:
        """Compare by value what the passes did not reach."""
        stored = set(self.on_disk.values())
        reached = stored & set(walk(verdict.reached))
        if theirs is not None and verdict.check.status == "passed":
            if names := differing(self.written, theirs, same, self.evaluator.machine, stored - reached):
                verdict.fail(f"{some(names, 3)}, which the probe does not reach, differs from {whose}")
            self.compared_by_value = True
        self.reached |= reached
        return verdict.check

    def logits(self) -> Check:
        source, probe = self.source, self.probe
        if not self.has_source:
            return Check("logits", "skipped", "not checked against a source; give --source")
        if source and self.is_plain_copy and not self.differing_from_source():
            return self._equal_copy(source, probe)
        if source and probe:
            verdict = _against_source("logits", self.in_float32, self.subject, source, probe)
            compare_expectations(verdict, source.run(probe.batch), self.model)
            if self.is_plain_copy:
                verdict.fail(f"{some(self.differing_from_source(), 3)} differs from the source's")
            return self._complete(verdict, self.source_values, is_rounding, "the source's")
        reason = "no probe fits this kind of model" if source else "the map has no reference"
        skipped = Check("logits", "skipped", f"not checked against the source: {reason}; give --reference")
        if names := self.differing_from_source():
            return Check("logits", "failed", f"{some(names, 3)} differs from what the plan makes of the source")
        self.compared_by_value = True
        return skipped

    def _equal_copy(self, source: SourceSide, probe: Probe | None) -> Check:
        self.compared_by_value = True
        but = ", but for rounding" if self.unrounded else ""
        equal = f"the config and every value equal the source's{but}"
        if probe is None:
            return Check("logits", "skipped", f"no probe fits this kind of model, but {equal}")
        trace = self.as_written(probe.batch)
        if trace.logits.isnan().any():
            return Check("logits", "failed", f"the model gives NaN, although {equal}")
        measures = measure(trace.logits[..., :1], trace.logits[..., :1])[0] | {"limit": 0.0}
        return Check("logits", "passed", f"identical: the model runs, and {equal}", measures, blind_to=source.blind_to)

    def _checked_bases(self) -> Iterator[tuple[Subject, SourceSide, Probe]]:
        """An overlay in transformers' names may lie on the result of a map, or of another overlay."""
        for base in self.plan.bases:
            subject = self.evaluator.subject(base)
            if (base.checkpoint.dialect or base.checkpoint.changes) and subject.source and subject.probe:
                yield subject, subject.source, subject.probe

    def base_logits(self) -> list[Check]:
        return [
            _against_source("base logits", base.unwritten, base, source, probe).check
            for base, source, probe in self._checked_bases()
        ]

    @property
    def rounding_runs(self) -> tuple[Run, Run]:
        """The one that has the whole probe, and the one that needs only its beginning."""
        if self.is_plain_copy and self.source:
            return self.as_written, self.source.run
        return self.in_float32, self.as_written

    def rounding(self) -> Check | None:
        if not (self.unrounded and (probe := self.probe)):
            return None
        whole_run, short_run = self.rounding_runs
        short = short_run(probe.beginning).logits
        whole = whole_run(probe.batch).logits
        measures, _ = measure(short, whole if probe.beginning is probe.batch else whole[:, : short.shape[1]])
        del measures["limit"]
        types = some(sorted({dtype_name(self.written.tensors[name].dtype) for name in self.unrounded}))
        detail = f"storing {types} moves the logits by {measures['max_error']:.1e} (mean KL {measures['mean_kl']:.1e})"
        return Check("rounding", "passed" if measures["max_error"] < HUGE else "failed", detail, measures)

    def _stages_of_rounding(self) -> list[Run]:
        """A reference may have been made before or after a rounding, so any of those stages may agree with it."""
        reference = self.evaluator.reference
        merged = {name: p.exact.cast(p.overlay_dtype) for name, p in self.plan.tensors.items() if p.overlay_dtype}
        rounded_elsewhere: list[Tensors] = [self.model.as_loaded(merged).tensors]
        if isinstance(reference, OtherModel):
            rounded_elsewhere.insert(0, reference.run.weights.tensors)
        runs = list(dict.fromkeys([self.in_float32, self.as_written]))
        exact = self.in_float32.weights.tensors
        for theirs in rounded_elsewhere:
            narrower = {name: exact[name].cast(theirs[name].dtype) for name in without_rounding(theirs, exact)}
            if any(tensor.dtype != self.written.tensors[name].dtype for name, tensor in narrower.items()):
                runs.append(self._run(self.in_float32.weights.changed(narrower)))
        return runs

    def reference(self) -> Check | None:
        reference = self.evaluator.reference
        if reference is None:
            return None
        is_model = isinstance(reference, OtherModel)
        batch = self.probe.batch if is_model and self.probe else None
        verdicts = []
        for run in self._stages_of_rounding():
            verdicts.append(reference.judge(run, batch, self.precedent.padded_vocabulary))
            if verdicts[-1].check.status == "passed":
                break
        best = min(verdicts, key=lambda v: (v.check.status != "passed", v.check.measures.get("max_error", 0)))
        theirs = (
            cut_to_fit(reference.run.weights.tensors, self.written.tensors)
            if isinstance(reference, OtherModel)
            else None
        )
        return self._complete(best, theirs, same_after_any_rounding, "the reference model's")

    @cached_property
    def base_for_text(self) -> Subject | None:
        if not (self.has_source and self.planner.inputs.overlays.change_weights):
            return None
        if self.plan.bases:
            return self.evaluator.subject(self.plan.bases[0])
        draft = self.planner.draft_without_overlays(self.plan)
        return None if draft.problems else self.evaluator.subject(draft.provisional())

    @property
    def needs_fluency(self) -> bool:
        """A large model went through a map that nothing else checks. It then has to predict the whole sample well."""
        is_unchecked = self.has_source and not (self.source or self.evaluator.reference)
        return is_unchecked and not self.evaluator.text and self.subject.parameters >= FLUENT_PARAMETERS

    @property
    def perplexity_limit(self) -> float:
        if self.source or self.evaluator.reference:
            return math.inf
        if self.needs_fluency:
            return FLUENT_PERPLEXITY
        return max(LOOSE_PERPLEXITY, WORSE_THAN_RECORDED * self.precedent.perplexity)

    def _text_subjects(self, whole_sample: bool = False) -> tuple[Subject, Subject | None]:
        subject, base = self.subject, self.base_for_text
        if whole_sample or self.needs_fluency:
            return subject.on_whole_sample, base.on_whole_sample if base else None
        return subject, base

    def _text_score(self, whole_sample: bool = False) -> TextScore | None:
        subject, base = self._text_subjects(whole_sample)
        probe = subject.text_probe
        if probe is None:
            return None
        loss = probe.loss(self.main_run(probe.batch).logits)
        return TextScore(probe, loss, base.loss() if base else None, subject.parameters, self.perplexity_limit)

    def text(self) -> Check:
        score, allow_untrained = self._text_score() if self.probe else None, self.evaluator.options.allow_untrained
        if score and score.needs_more_text and not (allow_untrained or self.evaluator.text):
            score = self._text_score(whole_sample=True)
        if score is None:
            return Check("text", "skipped", "it needs a causal language model and a tokenizer that fits")
        return score.check(allow_untrained)

    def coverage(self) -> Check | None:
        if not (self.reached or self.compared_by_value):
            return None
        total, by_passes = len(self.on_disk), len(self.reached)
        by_value = total - by_passes if self.compared_by_value else 0
        detail = (
            f"{by_passes + by_value} of {total} tensors were compared: {by_passes} by running them, {by_value} by value"
        )
        return Check("coverage", "passed", detail, {"tensors": total, "run": by_passes, "by_value": by_value})


def _against_source(name: str, ours: Run, subject: Subject, source: SourceSide, probe: Probe) -> Verdict:
    verdict = Comparison(name, source.about, subject.padded_vocabulary).of_runs(ours, source.run, probe.batch)
    verdict.check.blind_to = source.blind_to
    return verdict
