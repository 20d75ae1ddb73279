"""A Hub repo at one commit, as a folder. Its files are downloaded into the client's cache, or read by range."""

import glob
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import httpx2
from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from porting.errors import BadInput, EnvironmentFailure, damaged
from porting.hub.retry import retried
from porting.options import Progress
from porting.storage import File, Folder, LocalFile, LocalFolder
from porting.storage.remote import RemoteFile

RANGE_TIMEOUT_SECONDS = 60
WHOLE_INSTEAD_OF_RANGE = 32 << 20
"""A mirror may ignore the range for files that are not in LFS, which are no larger than this."""


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    sizes: dict[str, int] = field(repr=False, compare=False)
    progress: Progress | None = field(repr=False, compare=False)

    def size_of(self, name: str) -> int:
        """A mirror's listing may have no sizes."""
        if self.sizes[name]:
            return self.sizes[name]
        url = hf_hub_url(self.repo, name, revision=self.commit)

        def ask() -> int:
            return get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0

        return retried(f"Reading {self.repo}/{name}", ask, self.progress)

    def download(self, names: list[str]) -> Path:
        """The snapshot's folder in the cache."""
        total = sum(self.sizes[name] for name in names)
        progress = self.progress

        class Counter(tqdm):
            """The client makes several bars. One counts the bytes that were written."""

            def __init__(self, *args: Any, **options: Any) -> None:
                self.counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"
                self.done = 0
                super().__init__(*args, **options | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                if progress and self.counts_bytes:
                    self.done += int(n or 0)
                    progress("Downloading", min(self.done, total), total)

        def fetch() -> str:
            patterns = [glob.escape(name) for name in names]
            return snapshot_download(self.repo, revision=self.commit, allow_patterns=patterns, tqdm_class=Counter)

        return Path(retried(f"Downloading from {self.repo}", fetch, progress))


@dataclass(frozen=True)
class DownloadedFile(File):
    """It is known by its place in the repo, and read from the cache."""

    cached: File

    def __str__(self) -> str:
        return str(self.cached)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.cached.read_into(offset, buffer)

    def window(self, offset: int, length: int) -> memoryview:
        return self.cached.window(offset, length)


@dataclass(frozen=True)
class HubFile(RemoteFile):
    snapshot: Snapshot
    inside: str

    def __str__(self) -> str:
        return f"{self.snapshot.repo}/{self.inside}"

    def _fetch_once(self, start: int, stop: int) -> bytes:
        """The Hub redirects to a signed URL that expires, so each read asks the Hub anew. The token stays behind."""
        url = hf_hub_url(self.snapshot.repo, self.inside, revision=self.snapshot.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=RANGE_TIMEOUT_SECONDS) as response:
            if response.status_code == 200 and self.size > stop - start:
                if self.size > WHOLE_INSTEAD_OF_RANGE:
                    raise EnvironmentFailure(f"{self}: the server cannot send a part of it. Download the repo first.")
                return response.read()[start:stop]
            data = response.read()
            hf_raise_for_status(response)
        if len(data) != stop - start:
            raise httpx2.ReadError(f"{len(data)} bytes came, of {stop - start}")
        return data

    def fetch(self, start: int, stop: int) -> bytes:
        return retried(f"Reading {self}", lambda: self._fetch_once(start, stop), self.snapshot.progress)


class HubFolder(Folder):
    is_release = True

    def __init__(
        self, snapshot: Snapshot, inside: PurePosixPath, downloads: bool, opened: set[PurePath] | None = None
    ) -> None:
        super().__init__(PurePosixPath("/hub:", snapshot.repo, snapshot.commit, inside), opened)
        self.snapshot, self.inside, self.downloads = snapshot, inside, downloads

    def __str__(self) -> str:
        return str(self.snapshot.repo / self.inside)

    def __truediv__(self, name: str) -> Folder:
        return HubFolder(self.snapshot, self.inside / name, self.downloads, self.opened)

    @property
    def parent(self) -> Folder:
        inside = self.inside.parent if self.inside.parts else PurePosixPath("..")  # which holds nothing
        return HubFolder(self.snapshot, inside, self.downloads, self.opened)

    @property
    def name(self) -> str:
        return self.inside.name

    def unrecorded(self) -> Folder:
        return HubFolder(self.snapshot, self.inside, downloads=False)

    @cached_property
    def _listing(self) -> dict[str, bool]:
        prefix = "".join(f"{part}/" for part in self.inside.parts)
        below = [name.removeprefix(prefix).partition("/") for name in self.snapshot.sizes if name.startswith(prefix)]
        return {name: bool(rest) for name, _, rest in below}

    def _open(self, names: list[str]) -> list[File]:
        snapshot, paths = self.snapshot, [str(self.inside / name) for name in names]
        for path in paths:
            if path not in snapshot.sizes:
                raise damaged(f"{snapshot.repo}/{path}", "this file is missing")
        if not (self.downloads and names):
            return [
                HubFile(self.path / name, snapshot.size_of(path), snapshot.commit, snapshot, path)
                for name, path in zip(names, paths)
            ]
        cache = snapshot.download(paths)
        cached = [LocalFile.at(cache / path) for path in paths]
        return [DownloadedFile(self.path / name, file.size, file.version, file) for name, file in zip(names, cached)]


class CachedFolder(LocalFolder):
    is_release = True


def _cached(repo: str, revision: str | None) -> tuple[Folder, str]:
    """Whatever an earlier run fetched, though that is seldom the whole repo."""
    try:
        path = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[]))
    except LocalEntryNotFoundError as error:
        raise EnvironmentFailure(f"{repo} is no path, and is not in the cache while HF_HUB_OFFLINE is set.") from error
    return CachedFolder(path), path.name


def open_repo(repo: str, revision: str | None, downloads: bool, progress: Progress | None) -> tuple[Folder, str]:
    """The folder and its commit."""
    if constants.HF_HUB_OFFLINE:
        return _cached(repo, revision)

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
        if downloads:  # notes the branch's commit in the cache, which offline mode needs
            HfApi().resolve_revision(repo, revision=revision)
        return Snapshot(repo, str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}, progress)

    snapshot = retried(f"{repo} is no path here, and looking it up on the Hub", look, progress)
    return HubFolder(snapshot, PurePosixPath(), downloads), snapshot.commit
