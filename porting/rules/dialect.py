"""A dialect: one framework's way of storing one family of models."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from porting.rules.entries import Read
from porting.rules.facts import Condition, Facts
from porting.rules.files import Companion, Config, KnownBy
from porting.rules.names import compiled
from porting.rules.rule import Fill, Rule, several
from porting.rules.settings import ARITHMETIC_WORDS, is_switched_on, unknown_settings
from porting.rules.tokens import Tokens

SAMPLED_NAMES = 500


def _is_among(value: Any, allowed: Collection[Any]) -> bool:
    """Where nothing is allowed, the setting must be off. A list is judged item by item."""
    if not allowed:
        return not value
    items = value if isinstance(value, list) else [value]
    return all(item in allowed for item in items)


class Dialect:
    def __init__(
        self,
        name: str,
        *rules: Rule | Fill | Iterable[Rule | Fill],
        architecture: Any,
        config: Mapping[str, Any] | None = None,
        facts: Mapping[str, Any] | None = None,
        reference: Callable[..., Any] | None = None,
        trifle: Condition | None = None,
        doubts: Mapping[str, str] | None = None,
        supported: Mapping[str, Collection[Any] | Condition] | None = None,
        known: str | Callable[[Config], str] = "",
        suspect: Mapping[str, Collection[Any]] | None = None,
        leaves_behind: Mapping[str, str] | None = None,
        about: str = "",
        recognises: Condition | None = None,
        known_by: Sequence[KnownBy] = (),
        companions: Sequence[Companion] = (),
        rank_count: Condition | None = None,
        own_config: bool | Callable[[Config], bool] = False,
        overlay_adds: tuple[str, ...] = (),
        tokens: Tokens | Callable[[Facts], Tokens] | None = None,
        files: Callable[[Facts], Mapping[str, Any]] = lambda facts: {},
        code: str | None = None,
    ) -> None:
        """docs/maps.md describes each argument."""
        rows: list[Rule | Fill] = []
        for group in rules:
            rows += [group] if isinstance(group, Rule | Fill) else group
        self.name = name
        self.about = about
        self.rules = [row for row in rows if isinstance(row, Rule)]
        self.fills = [row for row in rows if isinstance(row, Fill)]
        self.architecture = architecture
        self.config = dict(config or {})
        self.facts = dict(facts or {})
        self.reference = reference
        self.trifle = trifle
        self.doubts = dict(doubts or {})
        self.goes_by_names = recognises is None
        self.supported = dict(supported or {})
        self.known = known
        self.suspect = dict(suspect or {})
        self.leaves_behind = dict(leaves_behind or {})
        self.recognises = recognises or self._knows_most_names
        self.known_by = known_by
        self.companions = companions
        self.rank_count = rank_count
        self.own_config = own_config
        self.overlay_adds = overlay_adds
        self.tokens = tokens or Tokens()
        self.files = files
        self.code = code

    @property
    def table(self) -> dict[str, Any]:
        return {**self.facts, **self.config, "architecture": self.architecture}

    def owns(self, config: Config) -> bool:
        """Whether a config.json is in the source's own terms, and not in transformers'."""
        return self.own_config(config) if callable(self.own_config) else self.own_config

    def tokens_for(self, facts: Facts) -> Tokens:
        if callable(self.tokens):
            return facts.run("described the tokenizer", self.tokens, facts)
        return self.tokens

    def unsupported_settings(self, facts: Facts) -> list[str]:
        """The names of the recorded settings whose values cannot be converted."""
        names = []
        for name, allowed in self.supported.items():
            value = facts.settings.get(name)
            if value is None:
                continue
            if callable(allowed):
                is_supported = facts.run(f"judged {name}", allowed, facts)
            else:
                is_supported = _is_among(value, allowed)
            if not is_supported:
                names.append(name)
        return names

    def unknown_settings(self, settings: Config, topic: frozenset[str]) -> dict[str, Any]:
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
        patterns = [compiled(source) for rule in self.rules if rule.target for source in several(rule.source)]
        step = len(facts.shapes) // SAMPLED_NAMES + 1
        sample = list(facts.shapes)[::step]
        known = [name for name in sample if any(pattern.fullmatch(name) for pattern in patterns)]
        return len(known) > len(sample) / 2

    def rule_for(self, name: str, facts: Facts) -> tuple[Rule, re.Match[str]] | None:
        for rule in self.rules:
            if found := rule.match(name, facts):
                return rule, found
        return None
