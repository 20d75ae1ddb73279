"""All that is known of a checkpoint's settings, and which account wins where two differ."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any

from porting.rope import in_old_spelling
from porting.rules import Dialect
from porting.rules.files import Config
from porting.rules.provenance import Basis, Fact


class Level(IntEnum):
    """Each level overrides those before it."""

    RECORDED = auto()
    """By the framework, under its own keys. A --config in those terms stands in its place."""
    CONFIG_FILE = auto()
    """The config.json that lies with the weights."""
    CONFIG_OPTION = auto()
    SET_OPTION = auto()


PROVENANCE = {
    Level.CONFIG_FILE: (Basis.READ, "config.json"),
    Level.CONFIG_OPTION: (Basis.CONFIG_OPTION, "--config"),
    Level.SET_OPTION: (Basis.SET_OPTION, "--set"),
}


def facts_of(level: Level, values: Config) -> dict[str, Fact]:
    return {key: Fact(value, *PROVENANCE[level]) for key, value in values.items()}


@dataclass(frozen=True)
class Settings:
    levels: Mapping[Level, Config | None] = field(default_factory=dict)

    def __getitem__(self, level: Level) -> Config:
        return self.levels.get(level) or {}

    def with_level(self, level: Level, values: Config | None) -> Settings:
        return Settings({**self.levels, level: values})

    def or_else(self, level: Level, values: Config | None) -> Settings:
        return self if self[level] else self.with_level(level, values)

    def under(self, overlay: Settings) -> Settings:
        """What lies with an overlay describes the result."""
        return Settings({**self.levels, **{level: values for level, values in overlay.levels.items() if values}})

    @property
    def names(self) -> set[str]:
        """Of all that some file records."""
        return {name for level in Level if level is not Level.SET_OPTION for name in self[level]}

    @property
    def config_level(self) -> Level:
        """Where the whole config comes from, for a source that needs no map."""
        return max(
            (level for level in (Level.CONFIG_FILE, Level.CONFIG_OPTION) if self[level]), default=Level.CONFIG_FILE
        )

    @property
    def config(self) -> Config:
        return self[self.config_level]

    def own(self, dialect: Dialect) -> Config | None:
        """In the source's own terms. None if no file has any."""
        for level in sorted((Level.CONFIG_FILE, Level.CONFIG_OPTION), reverse=True):
            if self[level] and dialect.owns(self[level]):
                return {**self[Level.RECORDED], **self[level]}
        return self.levels.get(Level.RECORDED)

    def stated(self, dialect: Dialect) -> dict[str, Fact]:
        """In transformers' terms. These go before what the map works out."""
        facts: dict[str, Fact] = {}
        for level in sorted(PROVENANCE):
            if level is Level.SET_OPTION or not dialect.owns(self[level]):
                facts |= facts_of(level, in_old_spelling(self[level], self[Level.SET_OPTION]))
        for key, fact_name in dialect.doubts.items():
            if key in facts and key not in self[Level.SET_OPTION]:
                facts[fact_name] = facts.pop(key)
        named = facts.pop("architectures", None)
        if named and named.value:
            facts["architecture"] = replace(named, value=first_class(named.value))
        return facts

    def for_base(self, dialect: Dialect | None) -> Settings:
        """The options describe the result. They describe a base under an overlay only where its files are silent."""
        of_the_map = dialect.table.keys() - {"vocab_size"} if dialect else set()
        kept = {key: value for key, value in self[Level.SET_OPTION].items() if key in of_the_map}
        settings = self.with_level(Level.SET_OPTION, kept)
        if self[Level.CONFIG_FILE] or self[Level.RECORDED]:
            return settings.with_level(Level.CONFIG_OPTION, None)
        return settings


def first_class(architectures: Any) -> str:
    """The class that a config's `architectures` names, or nothing."""
    if isinstance(architectures, list):
        return str(architectures[0]) if architectures else ""
    return str(architectures or "")
