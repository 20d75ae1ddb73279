"""Write a framework's own files from any source, and check them."""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from porting.checks.choices import settle
from porting.checks.evaluator import Evaluator
from porting.checks.exported import ExportCheck
from porting.checks.plot import check_can_plot, plot
from porting.errors import BadInput, counted, some
from porting.exporting.contents import Contents, contents_of
from porting.exporting.fitting import CONTEXT, fitted
from porting.exporting.shape import Like, Shaped, To
from porting.findings import Check, Input, TensorEntry
from porting.inputs import Inputs, open_inputs
from porting.jobs.checked_write import UNCHECKED, followed_trail, riding_along, spooling
from porting.jobs.common import SCANNED, output_path, protected, raise_if_failed
from porting.jobs.outputs import earlier_model, sparing_licences
from porting.jobs.port import text_files
from porting.jobs.source_check import SourceCheck
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.plan.describe import describe_plan
from porting.plan.plan import usual_dtype
from porting.plan.steps import Steps
from porting.report import FILE_NAME, Report
from porting.rules.provenance import Basis
from porting.sources.base import NUMBER
from porting.storage.file import GrowingFile
from porting.tensors import dtype_name, stored
from porting.writer.framed import FramedStaging
from porting.writer.output import Output, Protected, files_below
from porting.writer.trail import FollowedTrail, Trail


def _kind(name: str) -> tuple[str, str]:
    """Files of one kind differ in their ranks alone."""
    step = re.match(r"iter_\d+/", name)
    return step[0] if step else "", NUMBER.sub("", name)


def _replaced_by(names: set[str], folder: Path) -> list[str]:
    """An earlier export, and the files of further ranks, which would be taken for this one's."""
    kinds = set(map(_kind, names))
    alike = [name for name in files_below(folder) if _kind(name) in kinds]
    return list(dict.fromkeys([*earlier_model(folder), *alike]))


@dataclass
class _Export:
    planner: Planner
    source: Plan
    hollow: Plan
    contents: Contents
    staging: FramedStaging

    def _followed_trail(self) -> FollowedTrail:
        on_disk = {}
        for placed in (placed for step in self.contents.steps for placed in step):
            file = GrowingFile(placed.path, placed.offset + placed.tensor.nbytes, 0)
            on_disk[placed.name] = stored(file, placed.offset, placed.tensor.dtype, placed.tensor.shape)
        names = [[placed.name for placed in step] for step in self.contents.steps]
        return followed_trail(on_disk, names, set(names[0]) if self.hollow.ties else set(), self.planner.inputs)

    def _step_of_each_tensor(self, of_source: Steps) -> dict[str, int]:
        last = len(self.contents.steps) - 1
        steps = {name: min(step, last) for name, step in of_source.by_name.items()}
        return steps | dict(Steps.of(self.hollow).by_name)

    def write(self, evaluator: Evaluator | None, report: Report) -> None:
        inputs = self.planner.inputs
        placed = [placed for step in self.contents.steps for placed in step]
        check = ExportCheck(self.planner, self.source, self.hollow, evaluator) if evaluator else None
        trail = self._followed_trail() if check else Trail()
        pace = trail.pace if isinstance(trail, FollowedTrail) else None
        with (
            SourceCheck.watching(inputs, (one.tensor for one in placed), pace=pace) as source_check,
            ExitStack() as stack,
        ):
            with ExitStack() as riding:
                if check and isinstance(trail, FollowedTrail):
                    steps = Steps.of(self.source)
                    stack.enter_context(spooling(self.source, steps, self.staging))
                    by_name, threads = self._step_of_each_tensor(steps), inputs.options.threads
                    riding.enter_context(riding_along(check.tasks(), trail, self.source, by_name, threads))
                tell = partial(inputs.options.tell, "Writing")
                report.resumed_shards = self.staging.fill(placed, inputs.threads, trail, tell)
                inputs.options.tell("Checking" if check else "Finishing")
                source_result = source_check.result()
            report.checks += [*source_result, SCANNED, *check.checks()] if check else [UNCHECKED]


def _described(source: Plan, hollow: Plan, inputs: Inputs, shaped: Shaped) -> Report:
    report, written = describe_plan(source), hollow.checkpoint
    origins: dict[str, list[str]] = {}
    for name, planned in hollow.tensors.items():
        for own in planned.sources:
            origins.setdefault(own, []).append(name)
    report.tensors = {
        name: TensorEntry(list(tensor.shape), dtype_name(tensor.dtype), some(origins.get(name, ["no weight"]), 3))
        for name, tensor in written.tensors.items()
    }
    report.dropped = {name: reason for name, reason in source.dropped.items() if name not in written.tensors}
    report.inputs = [*inputs.described, Input("export", shaped.label, written.raw.description)]
    report.map = written.dialect.name if written.dialect else None
    report.auto_class, report.needs_remote_code = None, False
    report.dtype = dtype_name(usual_dtype(hollow.tensors.values()))
    report.bytes = sum(tensor.nbytes for tensor in written.tensors.values())
    report.ignored_settings |= hollow.ignored_settings
    report.checks = [
        Check("tensors", "passed", f"{len(report.tensors)} written, {len(report.dropped)} left out for a reason")
    ]
    return report


def _notes(source: Plan, hollow: Plan) -> list[str]:
    notes, ours = [], source.with_aliases()
    narrower = [
        planned for name, planned in hollow.tensors.items() if replace(ours[name], dtype=planned.dtype).is_rounded
    ]
    if narrower:
        notes.append(f"{counted(len(narrower), 'tensor')} were rounded to {dtype_name(usual_dtype(narrower))}.")
    context = hollow.facts.get(CONTEXT)
    if context and context.value != source.config.get(CONTEXT):
        notes.append(f"The files' context is {context.value}, where SOURCE's is {source.config.get(CONTEXT)}.")
    assert hollow.checkpoint.dialect
    for key in hollow.checkpoint.dialect.facts:
        if (fact := hollow.facts.get(key)) and fact.basis is Basis.ASSUMED:
            notes.append(f"The files do not record {key}. They hold SOURCE's model where it is {fact.value}.")
    if not source.files.tokenizer:
        notes.append("SOURCE has no tokenizer, so none was written. If the framework needs one, pass --tokenizer.")
    return notes


def export(source: PathLike, output: PathLike, options: Options) -> Report:
    if bool(options.like) == bool(options.to):
        raise BadInput("Say what to write, with either --like CHECKPOINT or --to FORMAT.")
    if options.plot:
        check_can_plot(options.plot)
    path, shaper = output_path(output), Like(options) if options.like else To(options)
    inputs = open_inputs(source, options, of_others=shaper.own_keys)
    planner = Planner(inputs)
    with ExitStack() as stack:
        evaluator = stack.enter_context(Evaluator.open(inputs)) if options.verify else None
        options.tell("Planning")
        plan = settle(planner, evaluator)
        shaped = shaper.shaped(plan)
        read = protected(inputs)
        staging = FramedStaging(Output(path, options.overwrite, partial(_replaced_by, set(shaped.frames))))
        stack.enter_context(staging.locked(Protected([*read.given, *shaped.given], [*read.files, *shaped.read])))
        slots = staging.lay_out(shaped.frames)
        hollow = fitted(shaped.opened_in(staging.folder, plan), plan, shaped.about, shaped.advice)
        contents = contents_of(plan, hollow, slots, options.verify)
        report = _described(plan, hollow, inputs, shaped)
        if options.like and options.dtype:
            report.notes.append("--dtype was set aside: --like gives each tensor the dtype that it has there.")
        report.notes += [*_notes(plan, hollow), *contents.notes, shaped.loading]
        _Export(planner, plan, hollow, contents, staging).write(evaluator, report)
        if options.plot and not plot(report.checks, options.plot):
            report.notes.append("No plot was drawn: no check could see the layers.")
        if not report.ok:
            staging.forget()
        raise_if_failed(report, "There is no output.")
        side_files = sparing_licences(plan.files.carried, path) | text_files(plan)
        staging.add_files({name: content for name, content in side_files.items() if name not in shaped.frames})
        report.files, report.digests = inputs.list_files(plan.files.carried), staging.digests()
        staging.add_files({FILE_NAME: report.publishable().to_json(stored=True)})
        options.tell("Syncing")
        staging.publish()
    report.output = str(output)
    return report
