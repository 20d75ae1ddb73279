"""What a kind of quantisation is asked, and what it answers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from porting.errors import shortened
from porting.rules.files import Config
from porting.sources.base import Tensors
from porting.tensors import LazyTensor


class NotExact(Exception):
    """An option or a form that is not handled. Whoever knows the checkpoint's name reports it."""

    def __init__(self, key: str, value: object) -> None:
        super().__init__(f"{key} = {shortened(repr(value), 80)}")


def require(settings: Config, key: str, *allowed: Any) -> None:
    """An option that is absent or empty passes."""
    value = settings.get(key)
    plain = value.lower() if isinstance(value, str) else value
    if value not in (None, {}, [], "") and plain not in allowed:
        raise NotExact(key, value)


@dataclass
class Parts:
    """The tensors that stand for one weight. Their names begin with `stem`."""

    stem: str
    _tensors: Tensors
    taken: list[str] = field(default_factory=list)

    def optional(self, *endings: str) -> LazyTensor | None:
        """Several endings are spellings of one part."""
        for name in (self.stem + ending for ending in endings):
            if name in self._tensors:
                self.taken.append(name)
                return self._tensors[name]
        return None

    def take(self, *endings: str) -> LazyTensor:
        part = self.optional(*endings)
        if part is None:
            raise KeyError(self.stem + endings[0])
        return part


@dataclass(frozen=True)
class Restored:
    name: str
    tensor: LazyTensor
    title: str
    """What it was dequantised from, for the summary."""


@dataclass(frozen=True)
class Quantisation:
    methods: Collection[str]
    """Its values of `quant_method`."""
    sign: str
    """A pattern for the name of one part of each weight. Its first group is the stem."""
    restore: Callable[[Parts, Config], Restored | None]
    """None if the name belongs to an ordinary tensor."""
    check: Callable[[Config], None] = lambda settings: None
    """Raises NotExact."""
    needs_settings: bool = True
