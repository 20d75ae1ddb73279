"""The plan and every problem with it."""

from pathlib import Path

from porting.errors import BadInput
from porting.inputs import open_inputs
from porting.options import Options, PathLike
from porting.plan import Planner
from porting.plan.map_draft import draft_map
from porting.report import Report


def inspect(source: PathLike, options: Options, draft: PathLike | None = None) -> Report:
    if draft and Path(draft).exists():
        raise BadInput(f"{draft} exists. Name a new file for --draft-map.")
    report = Report()
    try:
        inputs = open_inputs(source, options, reads_values=False)
        report.inputs = inputs.described
        plan = Planner(inputs).plan()
    except BadInput as error:
        report.problems = error.problems
        return report
    plan.describe(report)
    report.files = inputs.list_files(plan.carried)
    if draft:
        Path(draft).write_text(draft_map(plan), encoding="utf-8")
        report.output = str(draft)
    return report
