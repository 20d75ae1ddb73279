"""The checkpoint as a value: its tensors, its settings, its map, and what overlays did to it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch

from porting import maps
from porting.checkpoint.settings import Level, Settings, first_class
from porting.errors import some
from porting.rules import Dialect, Facts
from porting.rules.provenance import Fact
from porting.sources.base import RawCheckpoint, Tensors
from porting.storage import first_with
from porting.tensors import dtype_name

WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")


def without_wrappers(name: str) -> str:
    return WRAPPERS.sub("", name)


class Naming(Enum):
    """What the tensors' names say about their layouts."""

    FRAMEWORK = auto()
    """Nothing without a map. Paddle has transformers' names for matrices that lie the other way round."""
    MODULE = auto()
    """They are a torch module's, so transformers' names mean transformers' layouts."""
    CONVERTED = auto()
    """They are the result of a plan, made so that an overlay fits."""


class Change(Enum):
    """What an overlay did to a tensor, in the report's words."""

    DELTA_ADDED = "plus the delta"
    FROM_DELTA = "from the delta"
    LORA_MERGED = "merged with the LoRA"
    FROM_ADAPTER = "from the adapter's files"
    ROWS_TRAINED = "with the adapter's trained tokens"
    TIED = "tied"


@dataclass(frozen=True)
class Checkpoint:
    label: str
    raw: RawCheckpoint
    tensors: Tensors
    naming: Naming
    settings: Settings
    dropped: Mapping[str, str]
    dialect: Dialect | None = None
    dialect_is_given: bool = False
    round_to: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Overlays and dequantising give float32, and name here the dtype that the result is stored in."""
    changes: Mapping[str, Change] = field(default_factory=dict)

    @property
    def framework(self) -> str:
        return "" if self.naming is Naming.CONVERTED else self.raw.framework

    @property
    def shards(self) -> list[Tensors]:
        """Each rank's own tensors. An overlay lies on the joined ones, which then stand as one rank."""
        if len(self.raw.ranks) == 1 or self.changes or self.naming is Naming.CONVERTED:
            return [self.tensors]
        return [
            {name: shard for name, shard in rank.tensors.items() if name in self.tensors} for rank in self.raw.ranks
        ]

    def origin_of(self, *names: str) -> str:
        change = self.changes.get(names[0])
        return f"{some(names, 2)} {change.value}" if change else some(names, 2)

    def recognised(self) -> Checkpoint:
        """With the first installed map that fits, unless --map named one. Names alone are the weakest sign."""
        if self.dialect_is_given:
            return self
        shapes = self._shapes()
        for dialect in sorted(maps.installed(), key=lambda dialect: dialect.goes_by_names):
            facts = Facts({}, shapes, self.settings.own(dialect), framework=self.framework)
            if facts.run(f"{dialect.name} looked at the source", dialect.recognises, facts):
                return replace(self, dialect=dialect)
        return replace(self, dialect=None)

    def stated(self) -> dict[str, Fact]:
        assert self.dialect
        settings = self.settings
        if not self._config_file_describes_result(self.dialect):
            settings = settings.with_level(Level.CONFIG_FILE, None)
        return settings.stated(self.dialect)

    def _config_file_describes_result(self, dialect: Dialect) -> bool:
        """Beside a framework's own settings, a config.json is a leftover of the model that training began with."""
        if self.naming is Naming.FRAMEWORK and self.settings.levels.get(Level.RECORDED) is not None:
            return False
        named = first_class(self.settings[Level.CONFIG_FILE].get("architectures"))
        return not isinstance(dialect.architecture, str) or named == dialect.architecture

    def facts(self, settled: Mapping[str, Fact] | None = None, vocabulary: Mapping[str, int] | None = None) -> Facts:
        assert self.dialect
        return Facts(
            self.dialect.table,
            self._shapes(),
            self.settings.own(self.dialect),
            {**(settled or {}), **self.stated()},
            self.framework,
            vocabulary or {},
            dtypes={without_wrappers(name): dtype_name(tensor.dtype) for name, tensor in self.tensors.items()},
            config=self.settings[Level.CONFIG_FILE],
            text=self._side_file_text,
        )

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {without_wrappers(name): tensor.shape for name, tensor in self.tensors.items()}

    def _side_file_text(self, name: str) -> str:
        folder = first_with(self.raw.side_folders, name)
        return folder.text(folder.confined(name)) if folder else ""
