"""What a format is asked, and what it answers."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from porting import limits
from porting.containers.torch_file import saved_as
from porting.errors import BadInput, Damaged, shortened, some
from porting.rules import Dialect
from porting.storage import File, Folder, each, first_with
from porting.tensors import LazyTensor

Tensors = dict[str, LazyTensor]
Checksum = Callable[[Callable[[float], None]], None]
"""Verifies a file, and tells its argument what share of it is done."""
NOTHING = "(?!)"
"""A pattern that no name matches."""
NUMBER = re.compile(r"\d{1,18}")


@dataclass(frozen=True)
class Request:
    folder: Folder
    file: str | None
    side_folders: list[Folder]
    """Where side files may lie, nearest first."""
    tag: str | None = None
    """Set only when no step folder has that name."""
    config: dict[str, Any] | None = None
    """The content of --config."""
    wants_adapter: bool = False
    verify: bool = False
    config_folder: Folder | None = None
    """Where --config lies."""
    dialects: Sequence[Dialect] = ()
    """The maps that may say by which files their models are known."""

    def declared[Declaration](self, kind: type[Declaration]) -> list[Declaration]:
        return [entry for dialect in self.dialects for entry in dialect.known_by if isinstance(entry, kind)]

    def points_at(self, pattern: str) -> bool:
        """Whether the folder has such files, and the user did not name another. One rank stands for all."""
        names = [found[0] for found in self.folder.files_like(pattern)]
        return bool(names) if self.file is None else self.file in names

    def settings(self, name: str) -> dict[str, Any] | None:
        folder = first_with(self.side_folders, name)
        return folder.settings(name) if folder else None


@dataclass
class Rank:
    label: str
    tensors: Tensors


@dataclass(frozen=True)
class AdapterForm:
    """A framework's own way to store a LoRA."""

    settings: dict[str, Any]
    """In the terms of adapter_config.json."""
    respelt: Callable[[Tensors], Tensors] = dict
    """Gives `lora_A` as [rank, in] and `lora_B` as [out, rank], each under its module's name in the framework."""


class NoWeights(BadInput):
    """A step's folder holds its settings alone, as some trainers leave it beside an export."""


@dataclass
class RawCheckpoint:
    """A checkpoint as its framework left it. Several ranks remain only where the files do not say how to join them."""

    framework: str
    description: str
    ranks: list[Rank]
    files: list[File]
    settings: dict[str, Any] | None = None
    """What the framework recorded, under its own keys."""
    is_module_state: bool = False
    """The tensors are a torch module's as it ran, so transformers' names mean transformers' layouts."""
    took_config: bool = False
    """--config was in the framework's own terms, and became the settings."""
    rank_file: Callable[[int], str] = "rank {}".format
    dropped: dict[str, str] = field(default_factory=dict)
    unsaved: list[str] = field(default_factory=list)
    """Parameters that are named, but whose values were not saved."""
    frozen: set[str] = field(default_factory=set)
    nesting: dict[str, tuple[str, ...]] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)
    """Those that need a file's bytes in order. A CRC of a range goes with its tensors."""
    shares: dict[str, Tensors] = field(default_factory=dict)
    """By file, for the files that cannot be equal: what each holds."""
    notes: list[str] = field(default_factory=list)
    side_folders: list[Folder] = field(default_factory=list)
    chain: list[Folder] = field(default_factory=list)
    """The checkpoint's own folder, then each above it up to the one that was given."""
    other_files: dict[str, str] = field(default_factory=dict)
    """Weight files in its folder that the framework is known not to load, with the reason."""
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)
    """What the run's settings say of the tokenizer, in the terms of tokenizer_config.json."""
    adapter: AdapterForm | None = None
    """If it holds a LoRA that is not stored as peft stores one."""
    dequantised: dict[str, str] = field(default_factory=dict)
    """The tensors that are computed from codes, each with the kind of its codes."""
    vocabulary: dict[str, Any] | None = None
    """A GGUF file's tokenizer. Such a file is complete, so a config or a tokenizer beside it may be another model's."""


@dataclass(frozen=True)
class RunLayout:
    """How a framework's trainers arrange the folders around a checkpoint. Patterns are regular expressions."""

    markers: tuple[str, ...] = ()
    """Files that name the latest step."""
    step_names: tuple[str, ...] = ()
    """The folder of a step, with a format field for its tag."""
    inner_folders: str = NOTHING
    """Folders whose config and tokenizer may lie in the folder above."""
    rank_folders: str = NOTHING
    """One of these, or a file in it, stands for all."""
    ranks_may_be_copies: bool = False
    """Then a file in a rank's folder stands for itself."""
    settings_files: tuple[str, ...] = ()
    """Given as the source, one of these stands for its folder."""
    side_folders: tuple[str, ...] = ()
    """Folders beside the weights that hold the config and the tokenizer."""
    model_folders: tuple[str, ...] = ()
    """Among several checkpoints side by side, the one that is the model."""
    written_last: tuple[str, ...] = ()
    """A step without this file is unfinished, if the run's earlier steps have it."""


@dataclass(frozen=True)
class Format:
    """A module of this package becomes a format by naming one of these FORMAT."""

    name: str
    about: str
    entries: str | Callable[[Request], list[str]]
    """A pattern for the names that give away a folder of this kind."""
    read: Callable[[Request], RawCheckpoint | None]
    """None if the content belongs to another format."""
    order: int = 0
    """Lower is asked first."""
    takes_tag: bool = False
    """Steps are files, not folders, so the format chooses among them."""
    runs: RunLayout = RunLayout()


def require_all(folder: Folder, wanted: Iterable[str], present: Collection[str]) -> list[str]:
    names = []
    for name in wanted:
        names.append(name)
        if len(names) > limits.RANKS:
            raise BadInput(f"{folder}: it claims more than the limit of {limits.RANKS:,} ranks.")
    if missing := [name for name in names if name not in present]:
        raise BadInput(f"{folder}: a rank is missing: {some(missing)}. Copy the files of all ranks into place.")
    if extra := sorted(set(present) - set(names)):
        raise BadInput(f"{folder}: {some(extra)} cannot belong to this save. Move files of other runs away.")
    return names


def numbered_files(folder: Folder, pattern: str, name: Callable[[int], str], count: int = 0) -> list[File]:
    """The files of ranks 0 to N - 1 in the order of their numbers. The pattern's first group is the number."""
    found = {match[0]: int(match[1]) for match in folder.files_like(pattern)}
    count = count or max(found.values()) + 1
    files = folder.files(require_all(folder, map(name, range(count)), found))
    if len(files) > 1:
        each(_require_own_name, files)
    return files


def _require_own_name(file: File) -> None:
    """A file may be renamed in any way, except to another rank's number."""
    recorded, present = saved_as(file), file.path.stem
    if recorded is None or NUMBER.split(recorded) != NUMBER.split(present):
        return
    if numbers_in(recorded) != numbers_in(present):
        raise Damaged(
            f"{file}: it was saved as {recorded}{file.path.suffix}, so ranks were swapped or doubled. "
            "Copy each rank's file again under its own name."
        )


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in NUMBER.findall(name)]


def require_same(what: str, values: Iterable[tuple[object, Any]]) -> None:
    """`values` pairs each file with something that all files of one save have in common."""
    (first, expected), *others = values
    for file, value in others:
        if value != expected:
            raise BadInput(
                f"{file}: its {what} ({shortened(value, 60)}) differs from that of {first} "
                f"({shortened(expected, 60)}). They come from different steps or runs: use the files of one save."
            )
