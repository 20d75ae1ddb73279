"""What a map says about files: those by which its model is known, and the companions that come with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Config = Mapping[str, Any]


@dataclass(frozen=True)
class RankFiles:
    """One torch file for each tensor-parallel rank."""

    label: str
    template: str
    """The file's name, with a format field for the rank, as in `rank_{:02d}.pt`."""
    holds: str
    """A tensor that tells these files from others of the same name."""


@dataclass(frozen=True)
class ArrayFiles:
    """One `.npy` file for each tensor, named after it."""

    label: str
    names: str


@dataclass(frozen=True)
class TensorNames:
    """Names that give a framework away, in files that do not say who wrote them."""

    framework: str
    names: str


@dataclass(frozen=True)
class TensorShapes:
    """Shapes that give a framework away, where torch models have the same names."""

    framework: str
    fit: Callable[[Mapping[str, tuple[int, ...]]], bool]


KnownBy = RankFiles | ArrayFiles | TensorNames | TensorShapes


@dataclass(frozen=True)
class Unused:
    """A part of a tower that the model does not run."""

    part: str
    reason: str


@dataclass(frozen=True)
class TowerFiles:
    """The settings that lie with a tower."""

    label: str
    config: Config
    image_processor: Config


@dataclass(frozen=True)
class Tower:
    """A pretrained vision model that the checkpoint's config names, and that the checkpoint seldom holds."""

    named_by: str
    """The config's key for its path or repo."""
    prefix: str
    """Where its tensors go among the checkpoint's."""
    place: Callable[[str, TowerFiles], str | Unused]
    """A tensor's name under the prefix, from its name in the tower's own files."""
    settings: Callable[[TowerFiles], Config]
    """What it adds to the checkpoint's settings. This may refuse a tower of the wrong kind."""
    was_trained: Callable[[Config], bool]
    """Whether the checkpoint's config says that the tower inside it was trained."""


@dataclass(frozen=True)
class Projector:
    """A part that is trained and saved alone, and laid over a base as an adapter is."""

    file: str
    names: str


Companion = Tower | Projector
