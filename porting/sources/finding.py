"""Walking down from what the user gave to one step of one run. Each format says how its runs are laid out."""

import importlib
import pkgutil
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from porting.errors import BadInput, shortened, some
from porting.sources.base import Format, RawCheckpoint, Request, RunLayout
from porting.sources.plain import entry_file
from porting.storage import Folder

MOST_LEVELS = 6
VISIBLE_FOLDER = r"[^.].*(?<!\.port-staging)"


@cache
def all_formats() -> list[Format]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    formats = [module.FORMAT for module in modules if hasattr(module, "FORMAT")]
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


def _checkpoints_in(folder: Folder, request: Request, depth: int = 2) -> list[str]:
    names = []
    for found in folder.folders_like(VISIBLE_FOLDER):
        inner = folder / found[0]
        if _holds_checkpoint(inner, request) or (depth > 1 and _checkpoints_in(inner, request, depth - 1)):
            names.append(found[0])
    return names


def _step_folder(folder: Folder, tag: str) -> str | None:
    names = [tag, *(template.format(tag) for layout in _layouts() for template in layout.step_names)]
    return next((name for name in names if folder.folders_like(re.escape(name))), None)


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


def _only_checkpoint_in(request: Request) -> str:
    folder = request.folder
    inner = [] if request.file else _checkpoints_in(folder, request)
    if request.tag:
        advice = f" Choose among {some(inner)}." if inner else ""
        raise BadInput(f"{folder}: there is no step {request.tag!r}.{advice}")
    for layout in _layouts():
        if models := [name for name in layout.model_folders if name in inner]:
            return models[0]
    if len(inner) > 1:
        raise BadInput(f"{folder}: it holds several checkpoints: {some(inner, 12)}. Give one, or choose with --tag.")
    if not inner:
        above = " The folder above it holds one." if _holds_checkpoint(folder.parent, request) else ""
        raise BadInput(f"{folder}: no checkpoint was found here.{above} `port-model formats` lists what can be read.")
    return inner[0]


def read_source(request: Request) -> RawCheckpoint:
    """`request` has the folder and the file as the user gave them."""
    if stands_for_folder(request.file):
        request = replace(request, file=None)
    if _is_rank_folder(request.folder, request.file):
        request = replace(request, folder=request.folder.parent, file=None)
    chain = [request.folder]
    notes: list[str] = []
    for _ in range(MOST_LEVELS):
        folder = chain[0]
        step = None
        if request.file is None:
            step = _step_folder(folder, request.tag) if request.tag else _marked_step(folder, request, notes)
        if step:
            chain.insert(0, folder / step)
            request = replace(request, tag=None)
            continue
        request = replace(request, folder=folder, side_folders=_side_folders(chain))
        if raw := _read(request):
            raw.side_folders = request.side_folders + raw.side_folders
            raw.notes = notes + raw.notes
            raw.chain = chain
            if steps := [inner.name for inner in reversed(chain[:-1])]:
                raw.description += f" ({'/'.join(steps)})"
            return raw
        chain.insert(0, folder / _only_checkpoint_in(request))
    raise BadInput(f"{chain[-1]}: no checkpoint was found in the {MOST_LEVELS} levels below it. Give its own folder.")
