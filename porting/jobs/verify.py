"""Check a transformers folder, alone or against its source."""

from dataclasses import replace

from porting.checks.choices import settle
from porting.checks.evaluator import Evaluator
from porting.checks.folder import FolderCheck
from porting.checks.machine import Machine, reach
from porting.checks.passes import Precedent
from porting.checks.plot import check_can_plot, plot
from porting.errors import BadInput, CheckFailed
from porting.findings import Check
from porting.inputs import open_inputs
from porting.jobs.common import SCANNED, raise_if_failed
from porting.jobs.source_check import SourceCheck
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.plan.describe import describe_draft
from porting.plan.steps import Steps
from porting.report import FILE_NAME, Report
from porting.rules.layouts import PADDED_VOCABULARY
from porting.sources import plain
from porting.storage import Folder
from porting.tensors import LazyTensor, blocks
from porting.writer.filling import BlockReader

OF_A_SOURCE = (
    "tag",
    "config",
    "delta",
    "lora",
    "map",
    "set",
    "drop",
    "ignore_setting",
    "dtype",
    "tokenizer",
    "vision_tower",
)


def _exact(plan: Plan) -> list[LazyTensor]:
    return [planned.exact for planned in plan.tensors.values()]


class _Scan:
    """For NaN and infinity. It runs beside the passes, and keeps its result."""

    def __init__(self, found: Plan, machine: Machine) -> None:
        self._found = found
        self._machine = machine
        self._result: Check | None = None

    def __call__(self) -> Check:
        if self._result is None:
            try:
                self._read_all()
                self._result = SCANNED
            except CheckFailed as error:
                self._result = Check("values", "failed", str(error))
        return self._result

    def _read_all(self) -> None:
        read = BlockReader()
        advance = self._machine.progress("Scanning", sum(tensor.nbytes for tensor in _exact(self._found)))
        for name, planned in self._found.tensors.items():
            reach([name])
            for block in blocks(planned.exact):
                read(name, planned.exact, *block, scan=True)
            advance(planned.exact)


def _check(check: FolderCheck, found: Plan, plan: Plan, machine: Machine) -> list[Check]:
    """All passes and the scan go through the layers together, so that each file is read from its disk once."""
    raw, scan = found.checkpoint.raw, _Scan(found, machine)
    steps = Steps.of(plan)
    machine.run_together([scan, *check.early_tasks(raw.ranks[0].tensors)], steps, "Checking")
    return [scan(), *check.loaded(raw.chain[0]).checks()]


def _precedent(folder: Folder) -> Precedent:
    """A report that cannot be read only makes the checks stricter."""
    try:
        stored = Report.parse(folder.text(FILE_NAME), folder) if FILE_NAME in folder else Report()
    except BadInput:
        return Precedent()
    padded, text = stored.config.get(PADDED_VOCABULARY), stored.check("text")
    is_trusted = text is not None and stored.ok and stored.logits_were_compared
    return Precedent(
        padded_vocabulary=padded.value if padded and stored.map and isinstance(padded.value, int) else 0,
        perplexity=text.measures.get("perplexity", 0) if text and is_trusted else 0,
    )


def _open_model(model: PathLike, options: Options) -> tuple[Planner, Plan, Report]:
    inputs = open_inputs(model, options)
    planner = Planner(inputs)
    draft = planner.draft()
    checkpoint = draft.checkpoint
    if checkpoint.dialect or checkpoint.raw.framework != plain.FRAMEWORK or not draft.configuration.model:
        raise BadInput(
            *draft.problems, f"{model} is no transformers folder. Convert it with `port-model SOURCE OUTPUT`."
        )
    if checkpoint.raw.dequantised:
        raise BadInput(f"{model} is quantised. Convert it with `port-model SOURCE OUTPUT`, which checks the result.")
    report = describe_draft(draft)
    report.inputs = [replace(inputs.described[0], role="model")]
    if report.problems:
        report.checks = [Check("load", "failed", " ".join(report.problems))]
        report.problems = []
        raise_if_failed(report)
    return planner, draft.provisional(), report


def _check_alone(planner: Planner, found: Plan, report: Report) -> None:
    inputs = planner.inputs
    folder = inputs.base.raw.chain[0]
    with Evaluator.open(inputs) as evaluator:
        evaluator.require_reference_fits(found)
        report.checks += _check(
            FolderCheck(planner, found, evaluator, found, _precedent(folder)), found, found, evaluator.machine
        )
    report.inputs += inputs.described[1:]


def _check_against(source: PathLike, options: Options, found: Plan, report: Report) -> None:
    inputs = open_inputs(source, options)
    planner = Planner(inputs)
    with Evaluator.open(inputs) as evaluator:
        plan = settle(planner, evaluator)
        # A folder without a tokenizer is not faulted for that. One with a tokenizer is held to the source's.
        tokenizer = found.files.tokenizer and (plan.files.tokenizer or found.files.tokenizer)
        if tokenizer is not plan.files.tokenizer:
            plan = replace(plan, files=replace(plan.files, tokenizer=tokenizer))
        with SourceCheck.watching(inputs, _exact(plan)) as source_check:
            report.checks += _check(FolderCheck(planner, plan, evaluator, found), found, plan, evaluator.machine)
            report.checks += source_check.result()
    report.inputs += inputs.described


def verify(model: PathLike, source: PathLike | None, options: Options) -> Report:
    if not source and (idle := [name for name in OF_A_SOURCE if getattr(options, name)]):
        raise BadInput(f"--{idle[0].replace('_', '-')} describes a source. Give that with --source.")
    if options.plot:
        check_can_plot(options.plot)
    bare_options = Options(progress=options.progress, trust_remote_code=options.trust_remote_code)
    planner, found, report = _open_model(model, bare_options if source else options)
    with SourceCheck.watching(planner.inputs, _exact(found)) as own_check:
        if source:
            _check_against(source, options, found, report)
        else:
            _check_alone(planner, found, report)
        own_result = own_check.result()
    if not source:
        report.checks += own_result
    if options.plot and not plot(report.checks, options.plot):
        report.notes.append("No plot was drawn: no check could see the layers.")
    raise_if_failed(report)
    return report
