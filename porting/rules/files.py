"""What a map says about files: those by which its model is known, and the companions that come with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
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


@dataclass(frozen=True)
class SettingsFile:
    """One file of weights, whose settings lie beside it in a JSON or YAML file."""

    label: str
    weights: str
    settings: str


KnownBy = SettingsFile | RankFiles | ArrayFiles | TensorNames | TensorShapes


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


@dataclass(frozen=True)
class BundlePart:
    """Some of a bundle's tensors. They are laid over the base as one adapter."""

    prefixes: Mapping[str, str]
    """Those of its tensors, and what each becomes."""
    lora: Config | None = None
    """In the terms of adapter_config.json."""
    config: Config = field(default_factory=dict)
    """What it adds to the base's config."""


@dataclass(frozen=True)
class Bundle:
    """One checkpoint with all that a run trained, over several pretrained models. Each function takes its settings."""

    recognises: Callable[[Config], bool]
    parts: Callable[[Config], Sequence[BundlePart]]
    base: Callable[[Config], str]
    """The path or repo of the model that goes under the parts."""


Companion = Tower | Projector | Bundle
