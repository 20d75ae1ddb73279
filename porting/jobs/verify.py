"""Check a transformers folder, alone or against its source."""

from dataclasses import replace

from porting.checks.evaluator import Evaluator
from porting.checks.evidence import settle
from porting.checks.folder import check_folder
from porting.checks.plot import check_can_plot, plot
from porting.errors import BadInput, CheckFailed
from porting.findings import Check
from porting.inputs import open_inputs
from porting.jobs.common import SCANNED, raise_if_failed
from porting.jobs.source_check import SourceCheck
from porting.options import Options, PathLike
from porting.plan import Plan, Planner
from porting.report import Report
from porting.tensors import LazyTensor, blocks
from porting.writer.shards import BlockReader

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


def _scan(plan: Plan, options: Options) -> Check:
    read, done, total = BlockReader(scan=True), 0, sum(planned.exact.nbytes for planned in plan.tensors.values())
    try:
        for name, planned in plan.tensors.items():
            for block in blocks(planned.exact):
                done += len(read(name, planned.exact, *block))
                options.tell("Scanning", done, total)
    except CheckFailed as error:
        return Check("values", "failed", str(error))
    return SCANNED


def verify(model: PathLike, source: PathLike | None, options: Options) -> Report:
    if not source and (idle := [name for name in OF_A_SOURCE if getattr(options, name)]):
        raise BadInput(f"--{idle[0].replace('_', '-')} describes a source. Give that with --source.")
    if options.plot:
        check_can_plot(options.plot)
    inputs = own = open_inputs(
        model, Options(progress=options.progress, trust_remote_code=options.trust_remote_code) if source else options
    )
    planner = Planner(own)
    plan = found = planner.plan()
    if plan.checkpoint.dialect or plan.checkpoint.raw.framework != "plain" or not plan.target:
        raise BadInput(
            *plan.problems, f"{model} is no transformers folder. Convert it with `port-model SOURCE OUTPUT`."
        )
    report = plan.describe(Report(inputs=own.described))
    if problems := report.problems:
        report.checks, report.problems = [Check("load", "failed", " ".join(problems))], []
        raise_if_failed(report)
    with SourceCheck.watching(own, _exact(found)) as own_check:
        report.checks = [_scan(found, options)]
        source_result = own_check.result()
    if source:
        inputs = open_inputs(source, options)
        planner = Planner(inputs)
    folder = own.base.raw.chain[0]
    with Evaluator.open(inputs) as evaluator:
        if source:
            plan = settle(planner, evaluator)
            plan.tokenizer = found.tokenizer and (plan.tokenizer or found.tokenizer)
            with SourceCheck.watching(inputs, _exact(plan)) as source_check:
                report.checks += check_folder(folder, planner, plan, evaluator, found)
                source_result = source_check.result()
        else:
            report.checks += check_folder(folder, planner, plan, evaluator, found)
    report.checks += source_result
    report.inputs = [replace(own.described[0], role="model"), *inputs.described[0 if source else 1 :]]
    if options.plot and not plot(report.checks, options.plot):
        report.notes.append("No plot was drawn: no check could see the layers.")
    raise_if_failed(report)
    return report
