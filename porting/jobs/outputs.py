"""Taking hold of the folder that `port` writes, and telling its earlier model from what else it holds."""

import itertools
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from porting.errors import BadInput
from porting.hub import card
from porting.inputs import Inputs
from porting.jobs.common import output_path, protected
from porting.model_files import CARD, LICENCE, loaded_files
from porting.report import FILE_NAME, Report
from porting.storage import File, LocalFolder
from porting.writer.output import Output
from porting.writer.staging import Busy, Staging


def earlier_model(folder: Path) -> list[str]:
    """A card that someone wrote is not the model's."""
    earlier = LocalFolder(folder)
    names = loaded_files(earlier)
    if FILE_NAME in earlier:
        names += [FILE_NAME, *_named_by_report(folder)]
    if card.is_generated(card.card_in(earlier) or ""):
        names.append(CARD)
    return list(dict.fromkeys(names))


def _named_by_report(folder: Path) -> list[str]:
    if not (folder / FILE_NAME).is_file():
        return []
    try:
        names = [LocalFolder(folder).confined(name) for name in Report.load(folder).digests]
    except BadInput:
        return []
    return [name for name in names if (folder / name).is_file()]


def sparing_licences(carried: Mapping[str, File], output: Path) -> dict[str, File]:
    """The folder may be a project with a licence of its own."""
    theirs = {found[0] for found in LocalFolder(output).files_like(LICENCE.pattern)} - set(_named_by_report(output))
    spared = {}
    for name, file in carried.items():
        differs = name in theirs and (output / name).read_bytes() != file.content()
        spared[f"{Path(name).stem}-model{Path(name).suffix}" if differs else name] = file
    return spared


def lock_upload_folder(stack: ExitStack, repo: str, inputs: Inputs) -> Staging:
    """The first name that no other run is using, and that holds no model which is still to be pushed."""
    name = repo.rpartition("/")[2]
    for number in itertools.count(1):
        path = output_path(f"{name}.port-upload" if number == 1 else f"{name}-{number}.port-upload")
        with suppress(Busy):
            if not path.exists():
                return lock_output(stack, path, inputs)
    raise AssertionError


def lock_output(stack: ExitStack, path: Path, inputs: Inputs) -> Staging:
    staging = Staging(Output(path, inputs.options.overwrite, earlier_model))
    stack.enter_context(staging.locked(protected(inputs)))
    return staging
