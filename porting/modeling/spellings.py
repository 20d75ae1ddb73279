"""Writing a config so that transformers 4 and 5 read the same model. Version 4 silently takes its own defaults."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from porting import maps
from porting.errors import BadInput
from porting.modeling.config import ROPE_KEYS, build_config
from porting.rope import is_by_layer_type
from porting.rules import OldSpelling

OLD_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
NOT_OF_THE_MODEL = re.compile(r"_.*|transformers_.*|num_labels|torch_dtype|dtype|auto_map|.*_implementation.*")


def as_json(config: Any, source: Mapping[str, Any]) -> dict[str, Any]:
    """`source` has the values that `config` was built from."""
    values = json.loads(config.to_json_string(use_diff=True))
    _add_old_spellings(values, config, source)
    return values


def _of_one_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    old = {key: rope[key] for key in ROPE_KEYS if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in ROPE_KEYS}
    if scaling.get("rope_type", "default") in OLD_ROPE_TYPES:
        old["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
    return old


def _old_spellings(values: Mapping[str, Any], config: Any) -> dict[str, Any]:
    fields = {field.name for field in dataclasses.fields(config)}
    old = {alias: values[key] for alias, key in config.attribute_map.items() if alias in fields and key in values}
    if hasattr(config, "tie_word_embeddings"):
        old["tie_word_embeddings"] = config.tie_word_embeddings
    rope = values.get("rope_parameters")
    if rope and not is_by_layer_type(rope):
        old |= _of_one_rope(rope)
    for spelling in maps.offered(OldSpelling):
        if re.fullmatch(spelling.model_types, config.model_type):
            old |= spelling.keys({**values, **old})
    return old


def _means_the_same(config: Any, values: Mapping[str, Any], added: Mapping[str, Any]) -> bool:
    """To transformers 5."""
    try:
        plain, with_added = (build_config(type(config), own).to_dict() for own in (values, {**values, **added}))
    except BadInput:
        return False
    return all(with_added.get(key) == value for key, value in plain.items() if key not in added)


def _is_default(value: Any, default: Any) -> bool:
    return (tuple(value) if isinstance(value, list) else value) == default


def _add_old_spellings(values: dict[str, Any], config: Any, source: Mapping[str, Any]) -> None:
    values |= _old_spellings(values, config)
    for field in dataclasses.fields(config):  # version 4 cannot read how 5 writes infinity
        if "__float__" in str(values.get(field.name)) and _is_default(getattr(config, field.name), field.default):
            del values[field.name]
    own = {key: value for key, value in source.items() if key not in values and not NOT_OF_THE_MODEL.fullmatch(key)}
    own = {key: value for key, value in own.items() if not hasattr(config, key)}
    if own and _means_the_same(config, values, own):
        values |= own
    for name in config.sub_configs:
        if isinstance(values.get(name), dict):
            inner = source.get(name)
            _add_old_spellings(values[name], getattr(config, name), inner if isinstance(inner, dict) else {})
