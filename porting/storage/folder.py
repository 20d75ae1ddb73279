"""A folder of input files, and the text files in it."""

import copy
import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import yaml

from porting import limits
from porting.errors import BadInput, cause_of, damaged
from porting.storage.file import File, GrowingFile, LocalFile
from porting.storage.text import parse_yaml


class Folder(ABC):
    is_release = False
    """A published repo, whose files' times say nothing, and which often holds one model in several formats."""

    def __init__(self, path: PurePath, opened: set[PurePath] | None = None) -> None:
        self.path = path
        """Absolute, and the same for the same folder."""
        self.opened = set() if opened is None else opened
        """The files that were asked for, shared with every folder that is reached from this one."""
        self._files: dict[str, File] = {}

    @abstractmethod
    def __truediv__(self, name: str) -> Folder: ...

    @property
    @abstractmethod
    def parent(self) -> Folder: ...

    @property
    @abstractmethod
    def _listing(self) -> dict[str, bool]:
        """Each entry's name, and whether it is a folder."""

    @abstractmethod
    def _open(self, names: list[str]) -> list[File]: ...

    def _links_out(self, name: str) -> bool:
        return False

    @property
    def name(self) -> str:
        return self.path.name

    def __contains__(self, name: str) -> bool:
        return name in self._listing

    def _matching(self, pattern: str, folders: bool) -> list[re.Match[str]]:
        names = sorted(name for name, is_folder in self._listing.items() if is_folder == folders)
        # macOS leaves a ._name beside each file that it copies to another filesystem.
        return [found for name in names if not name.startswith("._") and (found := re.fullmatch(pattern, name))]

    def files_like(self, pattern: str) -> list[re.Match[str]]:
        return self._matching(pattern, folders=False)

    def folders_like(self, pattern: str) -> list[re.Match[str]]:
        return self._matching(pattern, folders=True)

    def files(self, names: Iterable[str], may_be_empty: bool = False) -> list[File]:
        names = list(names)
        self.opened.update(self.path / name for name in names)
        if new := [name for name in names if name not in self._files]:
            self._files.update(zip(new, self._open(new)))
        files = [self._files[name] for name in names]
        for file in files:
            if not (file.size or may_be_empty):
                raise damaged(file, "the file is empty")
            if file.size < 1024 and file.content().startswith(b"version https://git-lfs"):
                raise BadInput(f"{file}: this is a Git LFS pointer, not the file. Run `git lfs pull`.")
        return files

    def file(self, name: str, may_be_empty: bool = False) -> File:
        return self.files([name], may_be_empty)[0]

    def unrecorded(self) -> Folder:
        """The same folder, for a look at files that does not count as using them."""
        twin = copy.copy(self)
        twin.opened = set()
        return twin

    def content(self, name: str) -> bytes:
        return self.file(name).content()

    def confined(self, name: str) -> str:
        """A name that the checkpoint itself gave, once it is known not to lead to other people's files."""
        parts = PurePosixPath(name).parts
        if not parts or "\0" in name or name.startswith("/") or ".." in parts or self._links_out(name):
            raise BadInput(f"{self}: {name!r} leads out of this folder. Put the file itself into the folder.")
        return name

    def text(self, name: str, limit: int = limits.HEADER_BYTES) -> str:
        file = self.file(name, may_be_empty=not name.endswith(".json"))
        if file.size > limit:
            raise BadInput(f"{file}: it is over the limit of {limit:,} bytes for a file of its kind.")
        try:
            return io.TextIOWrapper(io.BytesIO(file.content()), encoding="utf-8-sig").read()
        except UnicodeError as error:
            raise BadInput(f"{file}: it is not UTF-8 text. Save it as UTF-8.") from error

    def parsed(self, name: str) -> Any:
        """The values in a JSON or YAML file."""
        is_yaml = name.endswith((".yaml", ".yml"))
        text = self.text(name, limits.YAML_BYTES if is_yaml else limits.HEADER_BYTES)
        try:
            return parse_yaml(text) if is_yaml else json.loads(text)
        except (ValueError, RecursionError, yaml.YAMLError) as error:
            kind = "YAML" if is_yaml else "JSON"
            raise BadInput(f"{self}/{name}: it is not valid {kind} ({cause_of(error)}). Correct it.") from error

    def settings(self, name: str) -> dict[str, Any]:
        values = self.parsed(name)
        if not isinstance(values, dict):
            raise damaged(f"{self}/{name}", "it does not hold a mapping of settings")
        return values


class LocalFolder(Folder):
    path: Path

    def __init__(self, given: Path, opened: set[PurePath] | None = None) -> None:
        super().__init__(Path(os.path.abspath(given)), opened)
        self.given = given

    def __str__(self) -> str:
        return str(self.given)

    def _at(self, path: Path) -> Folder:
        return type(self)(path, self.opened)

    def __truediv__(self, name: str) -> Folder:
        return self._at(self.given / name)

    @property
    def parent(self) -> Folder:
        return self._at(self.path.parent)

    @cached_property
    def _listing(self) -> dict[str, bool]:
        try:
            return {entry.name: entry.is_dir() for entry in os.scandir(self.path)}
        except FileNotFoundError, NotADirectoryError:
            return {}

    def _open(self, names: list[str]) -> list[File]:
        return [LocalFile.at(self.given / name) for name in names]

    def _links_out(self, name: str) -> bool:
        return links_out(self.path, name)


class GrowingFolder(LocalFolder):
    """Its files have their full sizes, and we are still filling them."""

    def _open(self, names: list[str]) -> list[File]:
        return [GrowingFile(file.path, file.size, 0) for file in super()._open(names)]


def links_out(folder: Path, name: str) -> bool:
    """A link may go to the Hub cache's blobs, or to a file of the same name, as `cp -s` makes."""
    home, path = Path(os.path.realpath(folder)), folder / name
    target = Path(os.path.realpath(path))
    is_usual_link = "blobs" in target.parts[-3:-1] or target.name == path.name
    parent_stays = Path(os.path.realpath(path.parent)).is_relative_to(home)
    return not (parent_stays and (is_usual_link or target.is_relative_to(home)))


@dataclass(frozen=True)
class Location:
    """What a path, a URL or a repo id points at. `label` is safe to publish."""

    folder: Folder
    file: str | None = None
    label: str = ""
    repo: str | None = None
    revision: str | None = None
    """The commit that was read."""
    branch: str | None = None
    """The revision as it was asked for."""

    def __str__(self) -> str:
        return f"{self.folder}/{self.file}" if self.file else str(self.folder)


def first_with(folders: Iterable[Folder], name: str) -> Folder | None:
    return next((folder for folder in folders if name in folder), None)
