"""Push a finished folder."""

import shlex
from pathlib import Path

from porting.errors import BadInput, CheckFailed, EnvironmentFailure, PortError
from porting.folders import Folder
from porting.hub.push import Destination
from porting.options import Options, PathLike
from porting.report import FILE_NAME, Report
from porting.sources.base import Request
from porting.sources.plain import read_weights, written_by
from porting.writer.staging import SUFFIX


def _weight_files(folder: Path) -> list[str]:
    request = Request(Folder(folder), None, [])
    saved = (
        read_weights(request)
        if "config.json" in request.folder and written_by(request) in ("pt", "safetensors")
        else None
    )
    if saved is None:
        raise BadInput(f"{folder} is no finished model, with config.json and safetensors. Convert it first.")
    return [str(file.path.relative_to(folder.absolute())) for file in saved.files]


def push_folder(folder: Path, destination: Destination, report: Report) -> None:
    options = destination.options
    try:
        report.pushed_to = destination.push(folder, _weight_files(folder))
    except (EnvironmentFailure, BadInput) as error:
        words = ["port-model", "push", str(folder), destination.repo]
        words += {True: ["--private"], False: ["--public"], None: []}[options.private] + [
            "--create-pr"
        ] * options.create_pr
        for flag, value in (("--branch", options.branch), ("--commit-message", options.commit_message)):
            words += [flag, value] if value else []
        failure: PortError = type(error)(f"{error}\nThe model is whole in {folder}. Finish with: {shlex.join(words)}")
        failure.report = report
        raise failure from error
    if destination.is_private and options.private is False:
        report.notes.append(f"{destination.repo} was private already, and stays so. Make it public in its settings.")
    elif not destination.is_private:
        report.notes.append(f"{destination.repo} is public.")


def push(model: PathLike, repo: str, options: Options) -> Report:
    folder = Path(model).expanduser()
    report = Report.load(folder) if (folder / FILE_NAME).exists() else Report()
    if not report.ok:
        raise CheckFailed(f"{folder} failed a check when it was written, so it is not pushed. See its {FILE_NAME}.")
    if folder.resolve().parent.name.endswith(SUFFIX):
        raise BadInput(f"{folder} is unfinished. Run the conversion again, which resumes it.")
    _weight_files(folder)
    report.output = str(model)
    push_folder(folder, Destination.open(repo, options), report)
    return report
