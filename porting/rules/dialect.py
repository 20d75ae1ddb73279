"""Rules, and the dialect that gathers them: one framework's way of storing one family of models."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from porting.errors import BadInput
from porting.rules.facts import Condition, Facts, Read
from porting.rules.layouts import Layout
from porting.rules.names import PLACEHOLDER, compiled, filled
from porting.rules.ranks import COPIES, Cut
from porting.rules.settings import ARITHMETIC_WORDS, is_switched_on, unknown_settings
from porting.rules.tokens import Tokens
from porting.tensors import Constant, Identity, LazyTensor, Shape

Names = str | tuple[str, ...]


def _several(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_among(value: Any, allowed: Collection[Any]) -> bool:
    """Where nothing is allowed, the setting must be off. A list is judged item by item."""
    if not allowed:
        return not value
    return all(item in allowed for item in (value if isinstance(value, list) else [value]))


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

    def __post_init__(self) -> None:
        for source in _several(self.source):
            known = set(PLACEHOLDER.findall(source))
            if unknown := {word for target in _several(self.target) for word in PLACEHOLDER.findall(target)} - known:
                raise BadInput(f"The rule for {source} uses {{{min(unknown)}}} in its target but not in its source.")

    def match(self, name: str, facts: Facts) -> re.Match[str] | None:
        for source in _several(self.source):
            if found := compiled(source).fullmatch(name):
                return found if self.when is None or self.when(facts) else None
        return None

    def apply(self, found: re.Match[str], tensor: LazyTensor, facts: Facts) -> dict[str, LazyTensor]:
        tensors, targets = [tensor], _several(self.target)
        for layout in _several(self.layout):
            tensors = layout(tensors, facts)
        if len(tensors) != len(targets):
            raise ValueError(f"its rule has {len(targets)} targets, but its layout gives {len(tensors)}")
        return {filled(target, found): part for target, part in zip(targets, tensors)}


@dataclass(frozen=True, init=False)
class Drop(Rule):
    """A tensor that the model does not need. `ranks` still serves `merge`."""

    reason: str = ""
    buffer: bool = False
    """It names a buffer, and so takes no `.weight` or `.bias` of a module with that name."""

    def __init__(
        self, source: Names, reason: str, ranks: Cut = COPIES, when: Condition | None = None, buffer: bool = False
    ) -> None:
        super().__init__(source, (), ranks, when=when)
        object.__setattr__(self, "reason", reason)
        object.__setattr__(self, "buffer", buffer)

    def match(self, name: str, facts: Facts) -> re.Match[str] | None:
        found = super().match(name, facts)
        return None if found and self.buffer and found["_suffix"] else found


@dataclass(frozen=True)
class Fill:
    """A tensor that transformers expects and the source has no use for."""

    target: str
    make: Callable[[Shape, torch.dtype], LazyTensor]
    reason: str
    when: Condition = lambda facts: True


zeros, identity = Constant, Identity


class Dialect:
    def __init__(
        self,
        name: str,
        *rules: Rule | Fill | Iterable[Rule | Fill],
        architecture: Any,
        config: Mapping[str, Any] | None = None,
        facts: Mapping[str, Any] | None = None,
        supported: Mapping[str, Collection[Any] | Condition] | None = None,
        known: str | Callable[[Mapping[str, Any]], str] = "",
        suspect: Mapping[str, Collection[Any]] | None = None,
        leaves_behind: Mapping[str, str] | None = None,
        about: str = "",
        recognises: Condition | None = None,
        rank_count: Condition | None = None,
        own_config: Callable[[Mapping[str, Any]], bool] = lambda config: False,
        overlay_adds: tuple[str, ...] = (),
        tokens: Callable[[Facts], Tokens] = lambda facts: Tokens(),
        files: Callable[[Facts], Mapping[str, Any]] = lambda facts: {},
        code: str | None = None,
    ) -> None:
        """docs/maps.md describes each argument."""
        rows = [row for group in rules for row in ([group] if isinstance(group, Rule | Fill) else group)]
        self.name, self.about = name, about
        self.rules = [row for row in rows if isinstance(row, Rule)]
        self.fills = [row for row in rows if isinstance(row, Fill)]
        self.config, self.facts, self.supported = dict(config or {}), dict(facts or {}), dict(supported or {})
        self.known, self.suspect = known, dict(suspect or {})
        self.leaves_behind = dict(leaves_behind or {})
        self.architecture, self.code = architecture, code
        self.recognises = recognises or self._knows_most_names
        self.rank_count, self.own_config, self.overlay_adds = rank_count, own_config, overlay_adds
        self.tokens, self.files = tokens, files

    @property
    def table(self) -> dict[str, Any]:
        return {**self.facts, **self.config, "architecture": self.architecture}

    def unsupported_settings(self, facts: Facts) -> list[str]:
        """The names of the recorded settings whose values cannot be converted."""
        names = []
        for name, allowed in self.supported.items():
            value = facts.settings.get(name)
            if value is not None and not (allowed(facts) if callable(allowed) else _is_among(value, allowed)):
                names.append(name)
        return names

    def unknown_settings(self, settings: Mapping[str, Any], topic: frozenset[str]) -> dict[str, Any]:
        """The recorded settings that may matter, and of which this map says nothing."""
        read = [name for key, entry in self.table.items() if isinstance(entry, Read) for name in entry.spellings(key)]
        known = self.known(settings) if callable(self.known) else self.known
        unknown = unknown_settings(settings, [*read, *self.supported, *self.suspect, *known.split()], topic)
        if topic is ARITHMETIC_WORDS:
            for name, ordinary in self.suspect.items():
                if is_switched_on(name, settings.get(name)) and not _is_among(settings[name], ordinary):
                    unknown[name] = settings[name]
        return unknown

    def _knows_most_names(self, facts: Facts) -> bool:
        sources = [source for rule in self.rules if rule.target for source in _several(rule.source)]
        sample = list(facts.shapes)[:: len(facts.shapes) // 500 + 1]
        return 2 * sum(any(compiled(source).fullmatch(name) for source in sources) for name in sample) > len(sample)

    def rule_for(self, name: str, facts: Facts) -> tuple[Rule, re.Match[str]] | None:
        for rule in self.rules:
            if found := rule.match(name, facts):
                return rule, found
        return None
