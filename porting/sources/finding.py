"""Walking down from what the user gave to one step of one run. Each format says how its runs are laid out."""

import re
from dataclasses import replace
from functools import cache

from porting.discovery import offered_as
from porting.errors import BadInput, shortened, some
from porting.sources.base import Format, NoWeights, RawCheckpoint, Request, RunLayout
from porting.sources.plain import entry_file
from porting.sources.steps import LATEST, counters, has_tag, last_finished, latest_first, spelling
from porting.storage import Folder

MOST_LEVELS = 6
VISIBLE_FOLDER = r"(?!tmp[-.])[^.].*(?<!\.port-staging)"
UNFINISHED_PREFIX = "tmp-"
EXPORT_SUFFIX = "-merged"
"""Of a step's adapter, merged into its base."""


@cache
def all_formats() -> list[Format]:
    formats = offered_as("FORMAT", "porting.sources")
    return sorted(formats, key=lambda candidate: candidate.order)


def _layouts() -> list[RunLayout]:
    return [candidate.runs for candidate in all_formats()]


def _markers() -> list[str]:
    return [marker for layout in _layouts() for marker in layout.markers]


def stands_for_folder(file: str | None) -> bool:
    return file is None or file in _markers() or any(file in layout.settings_files for layout in _layouts())


def _is_rank_folder(folder: Folder, file: str | None) -> bool:
    layouts = [layout for layout in _layouts() if re.fullmatch(layout.rank_folders, folder.name)]
    return any(file is None or not layout.ranks_may_be_copies for layout in layouts)


def _holds_checkpoint(folder: Folder, request: Request) -> bool:
    patterns = [re.escape(marker) for marker in _markers()]
    for candidate in all_formats():
        patterns += candidate.entries(request) if callable(candidate.entries) else [candidate.entries]
    return any(folder.files_like(pattern) or folder.folders_like(pattern) for pattern in patterns)


def _checkpoints_in(folder: Folder, request: Request, depth: int = 3) -> list[str]:
    names = []
    for found in folder.folders_like(VISIBLE_FOLDER):
        inner = folder / found[0]
        if _holds_checkpoint(inner, request) or (depth > 1 and _checkpoints_in(inner, request, depth - 1)):
            names.append(found[0])
    return names


def _step_folder(folder: Folder, tag: str) -> str | None:
    names = [tag, *(template.format(tag) for layout in _layouts() for template in layout.step_names)]
    exact = next((name for name in names if folder.folders_like(re.escape(name))), None)
    numbered = [found[0] for found in folder.folders_like(VISIBLE_FOLDER) if has_tag(found[0], tag)]
    return exact or (numbered[0] if len(numbered) == 1 else None)


def _marked_step(folder: Folder, request: Request, notes: list[str]) -> str | None:
    tags = {marker: folder.text(marker).strip() for marker in _markers() if folder.files_like(re.escape(marker))}
    for tag in tags.values():
        if step := _step_folder(folder, tag):
            return folder.confined(step)
    for marker, tag in tags.items():
        if not entry_file(Request(folder, None, [])):
            others = _checkpoints_in(folder, request)
            advice = f"Choose among {some(others)} with --tag." if others else "Copy that folder into place."
            raise BadInput(f"{folder}/{marker}: it names the step {shortened(tag, 80)!r}, which is not there. {advice}")
        notes.append(f"The step that `{marker}` names is absent, so the weights beside it were used.")
    return None


def _side_folders(chain: list[Folder]) -> list[Folder]:
    """A step's side files lie with its run. Files further up may belong to another model, so they are left alone."""
    top = chain[-1]
    is_inner = any(re.fullmatch(layout.inner_folders, top.name) for layout in _layouts())
    if is_inner or any(marker in top.parent for marker in _markers()):
        chain = [*chain, top.parent]
    names = dict.fromkeys(name for layout in _layouts() for name in layout.side_folders)
    folders = []
    for folder in chain:
        folders.append(folder)
        folders += [folder / name for name in names if name in folder]
    return folders


def _read(request: Request) -> RawCheckpoint | None:
    for candidate in all_formats():
        if (candidate.takes_tag or not request.tag) and (raw := candidate.read(request)):
            return raw
    return None


def _steps_in(folder: Folder, inner: list[str]) -> list[str]:
    """The latest first. A step's folder counts even if no weights have reached it."""
    exports = {name + EXPORT_SUFFIX for name in inner}
    spellings = {spelling(name) for name in inner if counters(name) and name not in exports}
    return latest_first(found[0] for found in folder.folders_like(VISIBLE_FOLDER) if spelling(found[0]) in spellings)


def _require_finished(run: Folder, step: str, steps: list[str]) -> None:
    for name in (name for layout in _layouts() for name in layout.written_last):
        if name not in run / step and any(name in run / other for other in steps[steps.index(step) :]):
            raise BadInput(f"{run / step}: it lacks {name}, which is written last.")


def _latest_step(request: Request, chain: list[Folder], steps: list[str]) -> RawCheckpoint:
    run = chain[0]

    def read(step: str) -> RawCheckpoint:
        _require_finished(run, step, steps)
        return _descend(replace(request, tag=None), [run / step, *chain])

    raw = last_finished(run, steps, read)
    for found in run.folders_like(re.escape(UNFINISHED_PREFIX) + ".*"):
        raw.notes.append(f"{found[0]} is unfinished, and was not used.")
    return raw


def _inner_checkpoint(request: Request, chain: list[Folder]) -> RawCheckpoint:
    folder = request.folder
    inner = [] if request.file else _checkpoints_in(folder, request)
    for layout in _layouts():
        if models := [name for name in layout.model_folders if name in inner]:
            inner = models[:1]
    steps = _steps_in(folder, inner)
    others = [name for name in inner if not counters(name)]
    if steps and (request.tag == LATEST or not (request.tag or others)):
        return _latest_step(request, chain, steps)
    if len(inner) == 1 and not steps:
        return _descend(request, [folder / inner[0], *chain])
    if request.tag:
        advice = f" Choose among {some(inner)}." if inner else " Leave out --tag."
        raise BadInput(f"{folder}: there is no step {request.tag!r}.{advice}")
    if inner:
        raise BadInput(f"{folder}: it holds several checkpoints: {some(inner, 12)}. Give one, or choose with --tag.")
    above = " The folder above it holds one." if _holds_checkpoint(folder.parent, request) else ""
    raise BadInput(f"{folder}: no checkpoint was found here.{above} `port-model formats` lists what can be read.")


def _read_here(request: Request, chain: list[Folder]) -> RawCheckpoint | None:
    if request.tag == LATEST:
        if request.file is None and _steps_in(request.folder, _checkpoints_in(request.folder, request)):
            return None
        request = replace(request, tag=None)
    raw = _read(request)
    if raw:
        raw.side_folders = request.side_folders + raw.side_folders
        raw.chain = chain
        if steps := [inner.name for inner in reversed(chain[:-1])]:
            raw.description += f" ({'/'.join(steps)})"
    return raw


def _descend(request: Request, chain: list[Folder]) -> RawCheckpoint:
    """`chain` has the folder to look in, then each above it."""
    if len(chain) > MOST_LEVELS:
        raise BadInput(
            f"{chain[-1]}: no checkpoint was found in the {MOST_LEVELS} levels below it. Give its own folder."
        )
    folder = chain[0]
    request = replace(request, folder=folder, side_folders=_side_folders(chain))
    notes: list[str] = []
    step = None
    if request.file is None and request.tag:
        step = _step_folder(folder, request.tag)
    if request.file is None and not step and request.tag in (None, LATEST):
        step = _marked_step(folder, request, notes)
    if step:
        try:
            return _descend(replace(request, tag=None), [folder / step, *chain])
        except NoWeights:
            if not entry_file(request):
                raise
            notes.append(f"{step} holds no weights, so those beside it were used.")
    raw = _read_here(request, chain) or _inner_checkpoint(request, chain)
    raw.notes = notes + raw.notes
    return raw


def read_source(request: Request) -> RawCheckpoint:
    """`request` has the folder and the file as the user gave them."""
    if stands_for_folder(request.file):
        request = replace(request, file=None)
    if _is_rank_folder(request.folder, request.file):
        request = replace(request, folder=request.folder.parent, file=None)
    return _descend(request, [request.folder])
