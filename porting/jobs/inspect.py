"""The plan and every problem with it."""

from pathlib import Path

from porting.errors import BadInput
from porting.inputs import open_inputs
from porting.options import Options, PathLike
from porting.plan import Planner
from porting.plan.describe import describe_draft
from porting.plan.map_guess import guessed_map
from porting.report import Report


def inspect(source: PathLike, options: Options, map_file: PathLike | None = None) -> Report:
    if map_file and Path(map_file).exists():
        raise BadInput(f"{map_file} exists. Name a new file for --draft-map.")
    report = Report()
    try:
        inputs = open_inputs(source, options, reads_values=False)
        report.inputs = inputs.described
        draft = Planner(inputs).draft()
    except BadInput as error:
        report.problems = error.problems
        return report
    report = describe_draft(draft)
    report.inputs = inputs.described
    report.files = inputs.list_files(draft.files.carried)
    if map_file:
        Path(map_file).write_text(guessed_map(draft), encoding="utf-8")
        report.output = str(map_file)
    return report
