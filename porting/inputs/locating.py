"""What a path, a URL or a repo id points at."""

import os
import re
from dataclasses import replace
from pathlib import Path

from porting.errors import BadInput, PortError, did_you_mean, shortened
from porting.hub.repos import open_repo
from porting.options import PathLike, Progress
from porting.storage import LocalFolder, Location
from porting.storage.buckets import URL, locate_url

REPO_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
"""The oldest repos have no owner."""
IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})/?$", re.ASCII)


def _local(path: Path) -> Location:
    label = Path(os.path.abspath(path)).name
    if path.is_dir():
        return Location(LocalFolder(path), None, label)
    return Location(LocalFolder(path.parent), path.name, label)


def _similar_path(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return did_you_mean(path.name, neighbours)


def locate(given: PathLike, revision: str | None, downloads: bool, progress: Progress | None) -> Location:
    """A path wins over a repo of the same name. `owner/name@revision` pins any repo."""
    text = os.fspath(given).removeprefix("file://")
    path, is_url = Path(text).expanduser(), isinstance(given, str) and bool(URL.fullmatch(text))
    if is_url or path.exists():
        if revision:
            raise BadInput("--revision is for a Hub repo, and the source is none. To choose a step, use --tag.")
        return locate_url(text) if is_url else _local(path)
    repo = REPO_ID.fullmatch(text) if isinstance(given, str) else None
    if not repo:
        raise BadInput(f"{path} does not exist, and is no Hub repo id (owner/name).{_similar_path(path)}")
    branch = revision or repo[2]
    try:
        folder, commit = open_repo(repo[1], branch, downloads, progress)
    except PortError as error:
        if hint := _similar_path(path):
            raise BadInput(f"{error}{hint}") from error
        raise
    return Location(folder, None, repo[1], repo[1], commit, branch)


def inside(location: Location, subfolder: str) -> Location:
    inner = location.folder / location.folder.confined(subfolder.rstrip("/"))
    if inner.name not in inner.parent:
        raise BadInput(f"{location} has no subfolder {subfolder}.")
    return replace(location, folder=inner, file=None)


def locate_base(
    adapter: Location, named: str, revision: str | None, downloads: bool, progress: Progress | None
) -> Location:
    """The base that an adapter records. One from a repo or a bucket may not name files on this machine."""
    advice = "Give the base as the source, and this with --lora."
    if not named:
        raise BadInput(f"{adapter}: this is an adapter, and it does not record its base. {advice}")
    if isinstance(adapter.folder, LocalFolder) and not adapter.repo:
        places = [Path.cwd(), *adapter.folder.path.parents]  # a relative path began where the trainer ran
        if path := next((place / named for place in places if os.path.isdir(place / named)), None):
            return _local(path)
    repo = named
    if cached := IN_HUB_CACHE.search(named):
        repo, revision = f"{cached[1]}/{cached[2]}", cached[3]
    if not HUB_NAME.fullmatch(repo):
        raise BadInput(f"{adapter}: this is an adapter, and its base {shortened(named)!r} is not here. {advice}")
    try:
        folder, commit = open_repo(repo, revision, downloads, progress)
    except PortError as error:
        raise type(error)(f"{adapter} is an adapter, and records {repo} as its base. {error}\n{advice}") from error
    return Location(folder, None, repo, repo, commit, revision)
