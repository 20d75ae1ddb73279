"""The rows of a map's table of tensors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from porting.errors import MapError
from porting.rules.facts import Condition, Facts
from porting.rules.layouts import Layout
from porting.rules.names import compiled, filled, placeholders
from porting.rules.ranks import COPIES, Cut
from porting.tensors import Constant, Identity, LazyTensor, Shape

Names = str | tuple[str, ...]


def several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


@dataclass(frozen=True)
class Beside:
    """Several rules give one target. Their tensors lie side by side along `axis`, each at its `place`."""

    place: int
    axis: int = 0


@dataclass(frozen=True)
class Rule:
    """Source names, with or without `.weight` or `.bias`, and what they become. The first rule that matches wins."""

    source: Names
    """Several are spellings of the same tensor."""
    target: Names
    """Several take the parts that a layout gives."""
    ranks: Cut = COPIES
    layout: Layout | tuple[Layout, ...] = ()
    when: Condition | None = None
    doubt: str = ""
    """A drafted rule that nobody has reviewed. A map that has one does not run."""
    beside: Beside | None = None

    def __post_init__(self) -> None:
        wanted = {word for target in several(self.target) for word in placeholders(target)}
        for source in several(self.source):
            if unknown := wanted - placeholders(source):
                raise MapError(f"The rule for {source} uses {{{min(unknown)}}} in its target but not in its source.")

    def match(self, name: str, facts: Facts) -> re.Match[str] | None:
        for source in several(self.source):
            if found := compiled(source).fullmatch(name):
                applies = self.when is None or facts.run(f"chose a rule for {name}", self.when, facts)
                return found if applies else None
        return None

    def apply(self, found: re.Match[str], tensor: LazyTensor, facts: Facts) -> dict[str, LazyTensor]:
        parts = [tensor]
        for layout in several(self.layout):
            parts = facts.run(f"arranged {found.string} {list(tensor.shape)}", layout, parts, facts)
        targets = several(self.target)
        if len(parts) != len(targets):
            raise MapError(
                f"The rule for {several(self.source)[0]} has {len(targets)} targets, and its layout gives "
                f"{len(parts)} tensors. Correct the map."
            )
        return {filled(target, found): part for target, part in zip(targets, parts)}


@dataclass(frozen=True, init=False)
class Drop(Rule):
    """A tensor that the model does not need. `ranks` still serves `merge`."""

    reason: str = ""
    buffer: bool = False
    """It names a buffer, and so takes no `.weight` or `.bias` of a module with that name."""
    trained: bool = False
    """It holds trained weights, so the summary says how to keep them."""

    def __init__(
        self,
        source: Names,
        reason: str,
        ranks: Cut = COPIES,
        when: Condition | None = None,
        buffer: bool = False,
        trained: bool = False,
    ) -> None:
        super().__init__(source, (), ranks, when=when)
        object.__setattr__(self, "reason", reason)
        object.__setattr__(self, "buffer", buffer)
        object.__setattr__(self, "trained", trained)

    def match(self, name: str, facts: Facts) -> re.Match[str] | None:
        found = super().match(name, facts)
        if found and self.buffer and found["_suffix"]:
            return None
        return found


@dataclass(frozen=True)
class Fill:
    """A tensor that transformers expects and the source has no use for."""

    target: str
    make: Callable[[Shape, torch.dtype], LazyTensor]
    reason: str
    when: Condition = lambda facts: True


zeros, identity = Constant, Identity
