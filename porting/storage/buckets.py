"""Files and folders behind an fsspec URL, such as s3:// or gs://."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import PurePath, PurePosixPath
from typing import Any

from porting.errors import BadInput, EnvironmentFailure, PortError, cause_of, damaged
from porting.publishable import redacted_secrets
from porting.storage.file import REMOTE_THREADS, File
from porting.storage.folder import Folder, Location
from porting.storage.remote import RemoteFile

URL = re.compile(r"([a-z][a-z0-9+]*)(://|::).*", re.DOTALL)
DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "last_modified", "created")
TIME_KEYS = ("LastModified", "last_modified", "mtime", "created")
PAUSES = (0.5, 2, 6, 15)
SECONDS_BETWEEN_LOOKS = 20


def _retried[Result](what: object, step: Callable[[], Result]) -> Result:
    """Each driver has its own exceptions. FileNotFoundError passes, since a caller may expect it."""
    for pause in (*PAUSES, None):
        try:
            return step()
        except PortError, FileNotFoundError:
            raise
        except Exception as error:
            is_refusal = isinstance(error, PermissionError) or "Credential" in type(error).__name__
            if is_refusal or pause is None:
                advice = "Check your credentials." if is_refusal else "Run again; finished shards are kept."
                raise EnvironmentFailure(
                    f"Reading {what} failed ({redacted_secrets(cause_of(error))}). {advice}"
                ) from error
            time.sleep(pause)
    raise AssertionError


def _version(info: dict[str, Any]) -> str:
    return str(next((info[key] for key in VERSION_KEYS if info.get(key)), ""))


def _seconds(info: dict[str, Any]) -> float:
    written = next((info[key] for key in TIME_KEYS if info.get(key)), 0)
    if isinstance(written, datetime):
        return written.timestamp()
    return written if isinstance(written, int | float) else 0


@dataclass(frozen=True)
class Store:
    filesystem: Any = field(repr=False, compare=False)
    protocol: str

    def shown(self, key: str) -> str:
        return redacted_secrets(key if "://" in key else f"{self.protocol}://{key}")

    def identity(self, key: str) -> PurePosixPath:
        """No local path begins like this."""
        return PurePosixPath(f"/{self.protocol}:", key.lstrip("/"))

    def info(self, key: str) -> dict[str, Any]:
        self.filesystem.invalidate_cache()
        return _retried(self.shown(key), lambda: self.filesystem.info(key))


@dataclass(frozen=True)
class BucketFile(RemoteFile):
    """Not every driver can tie a read to a version, so the version is looked at now and then, and at the end."""

    store: Store
    key: str
    written: float = field(repr=False, compare=False)
    _last_look: list[float] = field(default_factory=lambda: [time.monotonic()], repr=False, compare=False)

    @classmethod
    def at(cls, store: Store, key: str) -> BucketFile:
        try:
            info = store.info(key)
        except FileNotFoundError as error:
            raise damaged(store.shown(key), "this file is missing") from error
        if info["type"] != "file" or info.get("size") is None:
            raise BadInput(f"{store.shown(key)}: this is no file of a known size. Give the checkpoint's own files.")
        return cls(store.identity(key), info["size"], _version(info), store, key, _seconds(info))

    def __str__(self) -> str:
        return self.store.shown(self.key)

    @property
    def modified(self) -> float:
        return self.written

    def require_unchanged(self) -> None:
        self._last_look[0] = time.monotonic()
        try:
            info = self.store.info(self.key)
        except FileNotFoundError as error:
            raise self.changed() from error
        if (info.get("size"), _version(info)) != (self.size, self.version):
            raise self.changed()

    def _fetch_once(self, start: int, stop: int) -> bytes:
        try:
            data = self.store.filesystem.cat_file(self.key, start=start, end=stop)
            if len(data) != stop - start:
                raise ConnectionError(f"{len(data)} bytes came, of {stop - start}")
        except Exception:
            self.require_unchanged()
            raise
        return data

    def fetch(self, start: int, stop: int) -> bytes:
        if time.monotonic() - self._last_look[0] > SECONDS_BETWEEN_LOOKS:
            self.require_unchanged()
        return _retried(self, lambda: self._fetch_once(start, stop))


class BucketFolder(Folder):
    def __init__(
        self, store: Store, key: str, opened: set[PurePath] | None = None, may_be_hidden: bool = False
    ) -> None:
        """Credentials may reach only what was given, and not the folders above it. Those `may_be_hidden`."""
        super().__init__(store.identity(key), opened)
        self.store, self.key, self.may_be_hidden = store, key, may_be_hidden

    def __str__(self) -> str:
        return self.store.shown(self.key)

    def __truediv__(self, name: str) -> Folder:
        return BucketFolder(self.store, f"{self.key}/{name}" if name not in ("", ".") else self.key, self.opened)

    @property
    def parent(self) -> Folder:
        return BucketFolder(self.store, self.key.rpartition("/")[0], self.opened, may_be_hidden=True)

    @cached_property
    def _listing(self) -> dict[str, bool]:
        if not self.key.rpartition("://")[2].strip("/"):  # above the bucket
            return {}
        try:
            entries = _retried(self, lambda: self.store.filesystem.ls(self.key, detail=True))
        except FileNotFoundError, NotADirectoryError:
            return {}
        except EnvironmentFailure as error:
            if isinstance(error.__cause__, PermissionError) and self.may_be_hidden:
                return {}
            raise
        names = {entry["name"].rstrip("/"): entry["type"] == "directory" for entry in entries}
        return {name.rpartition("/")[2]: is_folder for name, is_folder in names.items() if name != self.key}

    def _open(self, names: list[str]) -> list[File]:
        with ThreadPoolExecutor(REMOTE_THREADS) as pool:
            return list(pool.map(lambda name: BucketFile.at(self.store, f"{self.key}/{name}"), names))


def locate_url(url: str) -> Location:
    import fsspec

    protocol = url.partition(":")[0]
    try:
        filesystem, key = fsspec.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        advice = f"pip install {DRIVERS[protocol]}" if protocol in DRIVERS else cause_of(error)
        raise EnvironmentFailure(f"Reading {protocol}:// needs its driver: {advice}") from error
    except ValueError as error:
        raise BadInput(f"{redacted_secrets(url)} cannot be opened: {cause_of(error)}.") from error
    store, key = Store(filesystem, protocol), key.rstrip("/")
    try:
        is_folder = store.info(key)["type"] == "directory"
    except FileNotFoundError as error:
        raise BadInput(f"{store.shown(key)} does not exist.") from error
    above, _, name = key.rpartition("/")
    label = name.partition("?")[0]
    if is_folder:
        return Location(BucketFolder(store, key), None, label)
    return Location(BucketFolder(store, above, may_be_hidden=True), name, label)
