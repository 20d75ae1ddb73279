"""Push a finished folder."""

import shlex
from dataclasses import replace
from pathlib import Path

from porting.errors import BadInput, CheckFailed, EnvironmentFailure, PortError, some
from porting.findings import Check
from porting.hub.push import Destination, InputRepo, check_can_push
from porting.jobs.outgoing import model_files, outgoing
from porting.model_files import CARD, LICENCE, digest_of_file
from porting.options import Options, PathLike
from porting.report import FILE_NAME, Report
from porting.storage import Folder, LocalFolder
from porting.writer.staging import SUFFIX


def _command_to_finish(folder: Folder, destination: Destination) -> str:
    options = destination.options
    words = ["port-model", "push", str(folder), destination.repo]
    if options.private is not None:
        words.append("--private" if options.private else "--public")
    if options.create_pr:
        words.append("--create-pr")
    if options.overwrite:
        words.append("--overwrite")
    if options.branch:
        words += ["--branch", options.branch]
    if options.commit_message:
        words += ["--commit-message", options.commit_message]
    return shlex.join(words)


def push_folder(folder: Folder, destination: Destination, report: Report, stored: Report | None) -> None:
    """The result goes into `report`, whose checks the card states."""
    try:
        contents = outgoing(folder, model_files(folder, report), report, stored, destination.repo)
        pushed = destination.push(contents, report.publishable())
    except (EnvironmentFailure, BadInput) as error:
        finish = _command_to_finish(folder, destination)
        failure: PortError = type(error)(f"{error}\nThe model is whole in {folder}. Finish with: {finish}")
        failure.report = report
        raise failure from error
    report.pushed_to = pushed.url
    sent = {CARD, *(name.partition("/")[0] for name in contents)}
    present = [found[0] for found in (*folder.files_like(".*"), *folder.folders_like(".*"))]
    if stayed := [name for name in present if name not in sent and name != SUFFIX]:
        report.notes.append(f"No reader of the model needs these, so they stayed behind: {some(stayed, 20)}.")
    if pushed.removed:
        report.notes.append(f"These would be loaded with the new model, so they were removed: {some(pushed.removed)}.")
    if destination.is_private and destination.options.private is False:
        report.notes.append(f"{destination.repo} was private already, and stays so. Make it public in its settings.")
    elif not destination.is_private:
        report.notes.append(f"{destination.repo} is public.")


def _digests(folder: Folder, names: list[str], options: Options) -> dict[str, str]:
    names = sorted(names)
    files = folder.files(names, may_be_empty=True)
    digests, done, total = {}, 0, sum(file.size for file in files)
    for name, file in zip(names, files):
        options.tell("Comparing with the report", done, total)
        digests[name] = digest_of_file(file)
        done += file.size
    return digests


def _checked_again(folder: Path, report: Report, options: Options) -> list[Check]:
    """The source is not at hand, so no logits are compared."""
    from porting.jobs.verify import verify  # it imports transformers, which an unchanged folder does not need

    is_unknown = not report.digests
    # A folder without digests passed the text check on a text, or under a flag, that is not known here.
    allow_untrained = options.allow_untrained or is_unknown
    own = Options(
        progress=options.progress, trust_remote_code=options.trust_remote_code, allow_untrained=allow_untrained
    )
    if is_unknown and report.needs_remote_code and not options.trust_remote_code:
        return [Check("logits", "skipped", "not checked: the folder has code of its own, and no digests")]
    return verify(folder, None, own).checks


def push(model: PathLike, repo: str, options: Options) -> Report:
    path = Path(model).expanduser()
    folder = LocalFolder(path)
    stored = Report.load(path) if FILE_NAME in folder else None
    report = replace(stored, notes=[]) if stored else Report()
    if not report.ok:
        raise CheckFailed(f"{path} failed a check when it was written, so it is not pushed. See its {FILE_NAME}.")
    if path.resolve().parent.name.endswith(SUFFIX):
        raise BadInput(f"{path} is unfinished. Run the conversion again, which resumes it.")
    names = model_files(folder, report)
    check_can_push(repo)
    if stored and not stored.digests:
        report.checks = _checked_again(path, report, options)
        report.notes.append("The report has no digests, so the folder was checked again.")
    elif stored:
        digests = _digests(folder, names, options)
        changed = [name for name in {**stored.digests, **digests} if stored.digests.get(name) != digests.get(name)]
        if changed := [name for name in changed if not LICENCE.fullmatch(name)]:
            report.checks = _checked_again(path, report, options)
            report.notes.append(f"{some(changed)} changed after the conversion, so the folder was checked again.")
        stored = replace(stored, checks=report.checks, notes=stored.notes + report.notes, digests=digests)
    report.output = str(model)
    inputs = [InputRepo(entry.repo, entry.revision) for entry in report.inputs if entry.repo]
    push_folder(folder, Destination.open(repo, options, inputs), report, stored)
    return report
