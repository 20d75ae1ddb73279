"""The model class of a source that needs no map."""

from collections.abc import Mapping
from typing import Any

from porting import maps
from porting.checkpoint import Checkpoint, without_wrappers
from porting.checkpoint.settings import first_class
from porting.errors import BadInput
from porting.modeling import classes
from porting.modeling.classes import Architecture
from porting.modeling.config import build_config
from porting.modeling.meta_model import MetaModel
from porting.plan.renaming import best_prefix
from porting.storage import Folder

MOST_CANDIDATES = 6


def choose_architecture(
    checkpoint: Checkpoint, config: Mapping[str, Any], trusted_code: Folder | None
) -> tuple[Architecture, tuple[str, ...]]:
    """The class, and a note if it had to be guessed. `trusted_code` is given only under --trust-remote-code."""
    name = first_class(config.get("architectures"))
    if shipped := _shipped_with_a_map(name):
        return shipped, ()
    if trusted_code and isinstance(config.get("auto_map"), dict):
        return classes.from_remote_code(trusted_code, config["auto_map"]), ()
    named = classes.built_in(name)
    if named and config.get("model_type") in (None, named.model_class.config_class.model_type):
        return named, ()

    model_type = str(config.get("model_type"))
    unknown = f"{checkpoint.label}: transformers has no model {name or model_type!r}."
    if "auto_map" in config:
        raise BadInput(f"{unknown} Its code lies in the source: pass --trust-remote-code if you trust it.")
    offered = list(classes.offered_for(model_type))[:MOST_CANDIDATES]
    candidates = list(filter(None, map(classes.built_in, offered)))
    if not candidates:
        raise BadInput(
            f"{unknown} Give a transformers --config with a --map, or keep its own names with `port-model merge`."
        )
    names = [without_wrappers(name) for name in checkpoint.tensors]
    best = min(candidates, key=lambda candidate: _unmatched_names(candidate, config, names))
    return best, (f"The config names no class that transformers has. {best.name} fits the tensors best.",)


def _shipped_with_a_map(name: str) -> Architecture | None:
    """One of our own outputs is read with our code, not with the copy that lies in it."""
    for dialect in maps.installed():
        if dialect.code and dialect.architecture == name:
            return classes.from_module(dialect.code, name)
    return None


def _unmatched_names(candidate: Architecture, config: Mapping[str, Any], names: list[str]) -> int:
    """Counted on both sides."""
    model = MetaModel.build(candidate.model_class, build_config(candidate.model_class.config_class, config))
    _, matched = best_prefix(names, model)
    expected = len(model.disk) - len(model.ties)
    return (len(names) - matched) + (expected - matched)
