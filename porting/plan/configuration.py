"""The architecture and the config: from a map's tables, or from the config.json of a source that needs no map."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from porting.checkpoint import Checkpoint, Level, Naming
from porting.checkpoint.settings import facts_of
from porting.errors import BadInput, MapError
from porting.modeling import classes
from porting.modeling.classes import Architecture
from porting.modeling.config import build_config, known_keys, overridden, unknown_key, without_idle_theta
from porting.modeling.meta_model import MetaModel
from porting.modeling.spellings import as_json
from porting.options import Options
from porting.plan.architecture import choose_architecture
from porting.publishable import publishable
from porting.rope import BESIDE_SCALING, reconciled
from porting.rules import Dialect, Facts, Unsupported
from porting.rules.provenance import Basis, Fact
from porting.rules.settings import FACTOR_WORDS, POSITION_WORDS, unknown_settings
from porting.storage import Folder

TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Configuration:
    """As far as it could be worked out. With problems, there may be no model."""

    architecture: Architecture | None = None
    model: MetaModel | None = None
    source_config: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    facts: Mapping[str, Fact] = field(default_factory=dict)
    unknown_settings: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()


@dataclass(frozen=True)
class Configurer:
    checkpoint: Checkpoint
    options: Options
    code_folder: Folder | None
    base_facts: set[str]
    """Keys of --set that are meant for the map of a base."""

    def by_map(self, dialect: Dialect, facts: Facts) -> Configuration:
        values, problems = _table_values(dialect, facts)
        name = values.pop("architecture", "")
        if not name:
            return Configuration(problems=tuple(problems))
        architecture = classes.from_module(dialect.code, name) if dialect.code else classes.built_in(name)
        if architecture is None:
            problems.append(f"transformers has no model class {name}. Correct the map or the config.")
            return Configuration(problems=tuple(problems))
        known = known_keys(architecture.model_class.config_class, values)
        problems += [f"The map sets {key}, which {name} does not have." for key in values if key not in known]
        problems += self._unknown_set_keys(known | set(dialect.table))
        if problems:
            return Configuration(architecture, problems=tuple(problems))

        not_of_the_config = {*dialect.facts, *self.base_facts, "architecture"}
        stated = {key: fact for key, fact in facts.given.items() if key not in not_of_the_config}
        notes = filter(None, (_contradiction(facts, key, fact) for key, fact in stated.items()))
        built = self._built(architecture, _without_default_tokens(values), stated)
        return replace(built, facts=stated, notes=tuple(notes))

    def without_map(self) -> Configuration:
        checkpoint, settings = self.checkpoint, self.checkpoint.settings
        if checkpoint.naming is Naming.FRAMEWORK:
            return self._needs_map()
        set_values = settings[Level.SET_OPTION]
        values = reconciled(without_idle_theta(settings.config), set_values)
        if not values:
            raise BadInput(
                f"{checkpoint.label}: no config.json lies with it, and the weights do not say which model they are. "
                "Give the config of the model that was trained with --config PATH_OR_REPO."
            )
        of_the_config = {key: value for key, value in set_values.items() if key not in self.base_facts}
        stated = facts_of(Level.SET_OPTION, of_the_config)
        identity = {key: set_values[key] for key in ("architectures", "model_type") if key in set_values}
        code_folder = self.code_folder if self.options.trust_remote_code else None
        architecture, notes = choose_architecture(checkpoint, values | identity, code_folder)
        known = known_keys(architecture.model_class.config_class, values)
        if problems := self._unknown_set_keys(known | set(values)):
            return Configuration(architecture, problems=tuple(problems))
        unknown = {}
        if "auto_map" in values and not architecture.code:
            # The model ran its own code, which may have read keys that transformers' class of that name ignores.
            unknown = unknown_settings(values, known, FACTOR_WORDS | POSITION_WORDS)
        facts = facts_of(settings.config_level, values) | stated
        return replace(self._built(architecture, values, stated), facts=facts, unknown_settings=unknown, notes=notes)

    def _needs_map(self) -> Configuration:
        """A given config is still built, so that `inspect` can list what a map would have to fill."""
        checkpoint = self.checkpoint
        problem = (
            f"{checkpoint.label}: no map fits this model, and {checkpoint.raw.description} files need one. "
            "Write one (docs/maps.md), or keep its own names with `port-model merge`."
        )
        config = checkpoint.settings[Level.CONFIG_OPTION]
        if not config:
            return Configuration(problems=(problem,))
        architecture, _ = choose_architecture(checkpoint, config, None)
        return replace(self._built(architecture, config, {}), problems=(problem,))

    def _unknown_set_keys(self, known: set[str]) -> list[str]:
        known = known | self.base_facts
        return [unknown_key(key, known) for key in self.checkpoint.settings[Level.SET_OPTION] if key not in known]

    def _built(
        self, architecture: Architecture, values: Mapping[str, Any], stated: Mapping[str, Fact]
    ) -> Configuration:
        config_class = architecture.model_class.config_class
        for key, fact in stated.items():
            values = overridden(values, key, fact.value, config_class.attribute_map)
        if values.get("quantization_config"):
            raise BadInput(
                f"{self.checkpoint.label}: its quantization_config names no quant_method. Correct it, or remove it."
            )
        values = {**values, "architectures": [architecture.name]}
        config = build_config(config_class, values)
        _refuse_ignored_rope(architecture, config, stated)
        written = as_json(config, values)
        if architecture.code:
            written["auto_map"] = dict(architecture.auto_map)
        model = MetaModel.build(architecture.model_class, config, getattr(torch, self.options.dtype or "float32"))
        return Configuration(architecture, model, values, written)


def _table_values(dialect: Dialect, facts: Facts) -> tuple[dict[str, Any], list[str]]:
    """The values that can be worked out, and the problems with the others."""
    problems = [str(Unsupported(key, facts.settings[key])) for key in dialect.unsupported_settings(facts)]
    values = {}
    for key in ("architecture", *dialect.config):
        try:
            if facts.applies(key):
                values[key] = facts[key]
        except MapError:
            raise
        except BadInput as error:
            problems += error.problems
    return values, list(dict.fromkeys(problems))


def _without_default_tokens(values: Mapping[str, Any]) -> dict[str, Any]:
    """A class's default token ids belong to some other model."""
    if values.get("text_config"):
        return {**values, "text_config": _without_default_tokens(values["text_config"])}
    return {**dict.fromkeys(TOKEN_KEYS), **values}


def _contradiction(facts: Facts, key: str, stated: Fact) -> str | None:
    if not stated.is_given or key not in facts.table or key == "tie_word_embeddings":
        return None
    try:
        own = replace(facts, used={}, open_choices={}).work_out(key)
    except BadInput:
        return None
    if own.basis is Basis.ASSUMED or own.value in (None, stated.value):
        return None
    return f"{key} is {publishable(stated.value)} from {stated.how}, where the source has {own.value}."


def _refuse_ignored_rope(architecture: Architecture, config: Any, stated: Mapping[str, Fact]) -> None:
    rope = getattr(config, "rope_parameters", None)
    if not isinstance(rope, dict):
        return
    for key in BESIDE_SCALING:
        if key in stated and key in rope and rope[key] != stated[key].value:
            raise BadInput(f"{architecture.name} ignores {key} beside its config's other keys. Set rope_parameters.")
