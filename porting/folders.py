"""A folder of input files, on this machine or in a Hub repo, and the text files in it."""

from __future__ import annotations

import copy
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from porting import limits
from porting.errors import BadInput, cause_of, damaged
from porting.tensors import File


class _Yaml(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, in which `1e-5` is a string."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > limits.YAML_BYTES // 100:
            raise ValueError("its merge keys multiply beyond the limit")


_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def parse_yaml(text: str) -> Any:
    return _bounded(yaml.load(text, _Yaml))


def _bounded(values: Any) -> Any:
    """Anchors let a few lines stand for more values than fit in memory."""
    level, seen = [values], 0
    for _ in range(limits.NESTING):
        nested = [
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        ]
        if (seen := seen + sum(map(len, nested))) > limits.YAML_BYTES:
            break
        if not (level := [value for inner in nested for value in inner]):
            return values
    raise ValueError(f"it is over the limit of {limits.NESTING} levels or {limits.YAML_BYTES:,} values")


class Folder:
    keeps_times = True
    """Whether a file's time says when it was written."""

    def __init__(self, path: Path, opened: set[Path] | None = None) -> None:
        self.path = path
        self.opened = set() if opened is None else opened
        """The files that were asked for, shared with every folder that is reached from this one."""

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Folder:
        return Folder(self.path / name, self.opened)

    @property
    def parent(self) -> Folder:
        return Folder(self.absolute.parent, self.opened)

    @property
    def name(self) -> str:
        return self.absolute.name

    @property
    def absolute(self) -> Path:
        return Path(os.path.abspath(self.path))

    @cached_property
    def _listing(self) -> dict[str, bool]:
        """Each entry's name, and whether it is a folder."""
        try:
            return {entry.name: entry.is_dir() for entry in os.scandir(self.path)}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _fetch(self, names: list[str]) -> list[Path]:
        return [self.path / name for name in names]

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
        self.opened.update(self.absolute / name for name in names)
        files = [File.at(path) for path in self._fetch(names)]
        for file in files:
            if not (file.size or may_be_empty):
                raise damaged(file.path, "the file is empty")
            if file.size < 1024 and file.bytes_at(0, file.size).startswith(b"version https://git-lfs"):
                raise BadInput(f"{file.path}: this is a Git LFS pointer, not the file. Run `git lfs pull`.")
        return files

    def unrecorded(self) -> Folder:
        """The same folder, for a look at files that does not count as using them."""
        twin = copy.copy(self)
        twin.opened = set()
        return twin

    def file(self, name: str, may_be_empty: bool = False) -> File:
        return self.files([name], may_be_empty)[0]

    def content(self, name: str) -> bytes:
        file = self.file(name)
        return bytes(file.bytes_at(0, file.size))

    def confined(self, name: str) -> str:
        """A name that the checkpoint itself gave, once it is known not to lead to other people's files."""
        parts = PurePosixPath(name).parts
        leaves = not parts or "\0" in name or name.startswith("/") or ".." in parts
        if not leaves:
            home, path = Path(os.path.realpath(self.path)), self.path / name
            target = Path(os.path.realpath(path))
            # A link may go to the Hub cache's blobs, or to a file of the same name, as `cp -s` makes.
            linked = "blobs" in target.parts[-3:-1] or target.name == path.name
            stays = Path(os.path.realpath(path.parent)).is_relative_to(home)
            leaves = not (stays and (linked or target.is_relative_to(home)))
        if leaves:
            raise BadInput(f"{self}: {name!r} leads out of this folder. Put the file itself into the folder.")
        return name

    def text(self, name: str, limit: int = limits.HEADER_BYTES) -> str:
        file = self.file(name, may_be_empty=not name.endswith(".json"))
        if file.size > limit:
            raise BadInput(f"{file.path}: it is over the limit of {limit:,} bytes for a file of its kind.")
        try:
            return file.path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise BadInput(f"{file.path}: it is not UTF-8 text. Save it as UTF-8.") from error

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


@dataclass(frozen=True)
class Location:
    """What a path or a repo id points at. `label` is safe to publish."""

    folder: Folder
    file: str | None = None
    label: str = ""
    repo: str | None = None
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.folder}/{self.file}" if self.file else str(self.folder)


def first_with(folders: Iterable[Folder], name: str) -> Folder | None:
    return next((folder for folder in folders if name in folder), None)
