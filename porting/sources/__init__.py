"""One module for each framework: which files, which ranks, and what settings were recorded."""

import importlib
import pkgutil
import re
from functools import cache
from typing import Any

from porting.errors import BadInput, some
from porting.sources.base import Format, RawCheckpoint, Request
from porting.sources.plain import entry_file
from porting.storage import Folder, Location

MARKERS = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")
SIDE_FILES = ("config.json", "params.json", "adapter_config.json", *MARKERS)
STEP = re.compile(
    r"global_step_?\d+.*|iter_\d+|release|checkpoint(_network)?|actor|pytorch_model_fsdp_0|original|step.?\d+"
)


@cache
def all_formats() -> list[Format]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return sorted((module.FORMAT for module in modules if hasattr(module, "FORMAT")), key=lambda source: source.order)


def _holds_checkpoint(folder: Folder) -> bool:
    pattern = "|".join([*(source.entries for source in all_formats()), *MARKERS])
    return bool(folder.files_like(pattern) or folder.folders_like(pattern))


def _checkpoints_in(folder: Folder, depth: int = 2) -> list[str]:
    names = [found[0] for found in folder.folders_like(r"[^.].*(?<!\.port-staging)")]
    return [n for n in names if _holds_checkpoint(folder / n) or (depth > 1 and _checkpoints_in(folder / n, depth - 1))]


def _step_folder(folder: Folder, tag: str) -> str | None:
    names = [tag, f"global_step{tag}", f"global_step_{tag}", f"checkpoint-{tag}", f"iter_{tag:0>7}"]
    return next((name for name in names if folder.folders_like(re.escape(name))), None)


def _marked_step(folder: Folder, notes: list[str]) -> str | None:
    tags = {marker: folder.text(marker).strip() for marker in MARKERS if folder.files_like(re.escape(marker))}
    if step := next(filter(None, (_step_folder(folder, tag) for tag in tags.values())), None):
        return folder.confined(step)
    for marker, tag in tags.items():
        if not entry_file(Request(folder, None, [])):
            others = _checkpoints_in(folder)
            advice = f"Choose among {some(others)} with --tag." if others else "Copy that folder into place."
            raise BadInput(f"{folder}/{marker}: it names the step {tag[:80]!r}, which is not there. {advice}")
        notes.append(f"The step that `{marker}` names is absent, so the weights beside it were used.")
    return None


def read_source(
    location: Location,
    tag: str | None = None,
    config: dict[str, Any] | None = None,
    wants_adapter: bool = False,
    verify: bool = False,
    config_folder: Folder | None = None,
) -> RawCheckpoint:
    """Walk down from what the user gave to one step of one run, and read it."""
    chain, file = [location.folder], location.file
    notes: list[str] = []
    if file in SIDE_FILES:
        file = None
    if re.fullmatch(r"pp\d+|mp_rank_[\d_]+", chain[0].name) or (
        file is None and re.fullmatch(r"rank_\d+", chain[0].name)
    ):
        chain, file = [chain[0].parent], None  # one rank's folder stands for all
    for _ in range(6):
        folder = chain[0]
        step = None if file else _step_folder(folder, tag) if tag else _marked_step(folder, notes)
        if step:
            chain.insert(0, folder / step)
            tag = None
            continue
        request = Request(folder, file, _side_folders(chain), tag, config, wants_adapter, verify, config_folder)
        answers = (source.read(request) for source in all_formats() if source.takes_tag or not tag)
        if raw := next(filter(None, answers), None):
            raw.side_folders, raw.notes = request.side_folders + raw.side_folders, notes
            raw.chain = chain
            if steps := [inner.name for inner in reversed(chain[:-1])]:
                raw.description += f" ({'/'.join(steps)})"
            return raw
        inner = [] if file else _checkpoints_in(folder)
        if tag:
            raise BadInput(f"{folder}: there is no step {tag!r}." + (f" Choose among {some(inner)}." if inner else ""))
        if "actor" in inner:  # verl saves the critic beside it
            inner = ["actor"]
        if len(inner) != 1:
            break
        chain.insert(0, folder / inner[0])
    if inner:
        raise BadInput(f"{folder}: it holds several checkpoints: {some(inner, 12)}. Give one, or choose with --tag.")
    above = " The folder above it holds one." if _holds_checkpoint(folder.parent) else ""
    raise BadInput(f"{folder}: no checkpoint was found here.{above} `port-model formats` lists what can be read.")


def _side_folders(chain: list[Folder]) -> list[Folder]:
    """A step's side files lie with its run. Files further up may belong to another model, so they are left alone."""
    top = chain[-1]
    is_step = STEP.fullmatch(top.name) or any(marker in top.parent for marker in MARKERS)
    folders = [*chain, *[top.parent] * bool(is_step)]
    return [place for f in folders for place in (f, *[f / "huggingface"] * ("huggingface" in f))]
