"""A path or a repo id as a folder. A repo's files are fetched when they are asked for, all at one commit."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import tqdm

from porting.errors import BadInput, EnvironmentFailure, did_you_mean
from porting.folders import Folder, Location
from porting.hub.retry import retried, without_progress_bars
from porting.options import PathLike, Progress

REPO_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    sizes: dict[str, int]
    progress: Progress | None


def _counter(reach: Callable[[int], None]) -> Any:
    """A progress bar for the client that only reports its count."""

    class Counter(tqdm):
        count = 0

        def update(self, n: float | None = 1) -> None:
            self.count += int(n or 0)
            reach(self.count)

    return Counter


class HubFolder(Folder):
    keeps_times = False

    def __init__(self, snapshot: Snapshot, inside: PurePosixPath, opened: set[Path] | None = None) -> None:
        cache = Path(constants.HF_HUB_CACHE, "models--" + snapshot.repo.replace("/", "--"), "snapshots")
        super().__init__(cache / snapshot.commit / inside, opened)
        self.snapshot, self.inside = snapshot, inside

    def __str__(self) -> str:
        return str(self.snapshot.repo / self.inside)

    def __truediv__(self, name: str) -> Folder:
        return HubFolder(self.snapshot, self.inside / name, self.opened)

    @property
    def parent(self) -> Folder:
        return (
            HubFolder(self.snapshot, self.inside.parent, self.opened) if self.inside.parts else Folder(Path(os.devnull))
        )

    @cached_property
    def _listing(self) -> dict[str, bool]:
        prefix = "".join(f"{part}/" for part in self.inside.parts)
        below = [name.removeprefix(prefix).partition("/") for name in self.snapshot.sizes if name.startswith(prefix)]
        return {name: bool(rest) for name, _, rest in below}

    def _fetch(self, names: list[str]) -> list[Path]:
        snapshot = self.snapshot
        inside = [str(self.inside / name) for name in names]
        wanted = [
            name for name, short in zip(inside, names) if name in snapshot.sizes and not (self.path / short).exists()
        ]

        done, total = dict.fromkeys(wanted, 0), sum(snapshot.sizes[name] for name in wanted)

        def download(name: str) -> None:
            def reach(count: int) -> None:
                done[name] = min(max(done[name], count), snapshot.sizes[name])
                if snapshot.progress:
                    snapshot.progress("Downloading", sum(done.values()), total)

            fetch = partial(hf_hub_download, snapshot.repo, name, revision=snapshot.commit, tqdm_class=_counter(reach))
            retried(f"Downloading {snapshot.repo}/{name}", fetch)
            reach(snapshot.sizes[name])

        pool = ThreadPoolExecutor(8)
        try:
            with without_progress_bars():
                list(pool.map(download, wanted))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for large files
        return super()._fetch(names)


def _repo_folder(repo: str, revision: str | None, progress: Progress | None) -> tuple[Folder, str]:
    if constants.HF_HUB_OFFLINE:
        try:
            path = Path(snapshot_download(repo, revision=revision, local_files_only=True))
        except LocalEntryNotFoundError as error:
            raise EnvironmentFailure(
                f"{repo} is no path, and is not in the cache while HF_HUB_OFFLINE is set."
            ) from error
        return Folder(path), path.name

    def look() -> Snapshot:
        try:
            info = HfApi().model_info(repo, revision=revision, files_metadata=True)
        except RevisionNotFoundError as error:
            raise BadInput(f"{repo} has no revision {revision}. Check --revision.") from error
        except RepositoryNotFoundError as error:
            raise BadInput(
                f"{repo} is neither a path nor a Hub repo that you can see. Check the name; for a private or gated "
                "repo, log in with `hf auth login`."
            ) from error
        return Snapshot(repo, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}, progress)

    snapshot = retried(f"{repo} is no path here, and looking it up on the Hub", look)
    return HubFolder(snapshot, PurePosixPath()), snapshot.commit


def locate(
    given: PathLike, revision: str | None = None, subfolder: str | None = None, progress: Progress | None = None
) -> Location:
    """A path wins over a repo of the same name. `owner/name@revision` pins any repo."""
    path, repo = Path(given).expanduser(), REPO_ID.fullmatch(os.fspath(given))
    siblings = [] if path.exists() or not path.parent.is_dir() else [entry.name for entry in path.parent.iterdir()]
    misspelt = did_you_mean(path.name, siblings)
    if path.exists():
        if revision:
            raise BadInput(f"--revision is for a Hub repo, and {path} is a path. To choose a step, use --tag.")
        label = Path(os.path.abspath(path)).name
        location = (
            Location(Folder(path), None, label) if path.is_dir() else Location(Folder(path.parent), path.name, label)
        )
    elif repo and isinstance(given, str) and not misspelt:
        folder, commit = _repo_folder(repo[1], revision or repo[2], progress)
        location = Location(folder, None, repo[1], repo[1], commit)
    else:
        raise BadInput(f"{path} does not exist, and is no Hub repo id (owner/name).{misspelt}")
    if not subfolder:
        return location
    inner = location.folder / location.folder.confined(subfolder)
    if inner.name not in inner.parent:
        raise BadInput(f"{location} has no subfolder {subfolder}.")
    return Location(inner, None, location.label, location.repo, location.revision)
