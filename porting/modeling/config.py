"""Building a transformers config from plain values."""

import copy
import dataclasses
import inspect
import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from porting import limits
from porting.errors import BadInput, cause_of, did_you_mean

ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
COUNTS = re.compile(r"\w*(layers?|experts|depth|blocks)")


def known_keys(config_class: Any, values: Mapping[str, Any]) -> set[str]:
    """The keys that mean something to a class, with those of nested configs after a dot."""
    keys = {field.name for field in dataclasses.fields(config_class)} | set(config_class.attribute_map)
    keys |= set(inspect.signature(config_class.__init__).parameters) - {"self", "kwargs"}
    keys |= {"tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "num_labels", "model_type"}
    keys |= {*ROPE_KEYS, "head_dim"} if "rope_parameters" in keys else set()
    for name, inner in values.items():
        if isinstance(inner, dict):
            inner_class = CONFIG_MAPPING[inner["model_type"]] if inner.get("model_type") in CONFIG_MAPPING else None
            nested = known_keys(inner_class, inner) if inner_class else set()
            keys |= {f"{name}.{key}" for key in (*inner, *nested)}
    return keys


def unknown_key(key: str, known: set[str]) -> str:
    nested = sorted(other for other in known if other.endswith(f".{key}"))
    hint = f" Did you mean {nested[0]}?" if nested else did_you_mean(key, sorted(known))
    return f"--set {key}: neither the model's config nor the map has this key.{hint}"


def overridden(values: Mapping[str, Any], key: str, value: Any, aliases: Mapping[str, str]) -> dict[str, Any]:
    """transformers ignores rope_theta beside rope_parameters, and keeps both spellings of an alias."""
    head, _, rest = key.partition(".")
    if rest:
        return {**values, head: overridden(values.get(head) or {}, rest, value, {})}
    meant = aliases.get(key, key)
    result = {name: old for name, old in values.items() if aliases.get(name, name) != meant} | {key: value}
    if key == "rope_parameters":
        return {name: old for name, old in result.items() if name != "rope_scaling"}
    if key in ROPE_KEYS and isinstance(rope := result.get("rope_parameters"), dict):
        if any(isinstance(inner, dict) for inner in rope.values()):
            raise BadInput(f"--set {key}: this model has one RoPE for each kind of layer. Set rope_parameters instead.")
        kept = {name: rope[name] for name in ROPE_KEYS if name in rope}
        scaled = kept | (value or {"rope_type": "default"}) if key == "rope_scaling" else rope | {key: value}
        result = {name: old for name, old in result.items() if name not in ROPE_KEYS} | {"rope_parameters": scaled}
    return result


def _check_counts(values: Mapping[str, Any]) -> None:
    counts = {key: value for key, value in values.items() if COUNTS.fullmatch(key) and isinstance(value, int)}
    largest = [max([1, *(n for key, n in counts.items() if ("expert" in key) == side)]) for side in (True, False)]
    if max(largest) > limits.LAYERS or math.prod(largest) > limits.TENSORS:
        raise BadInput(f"The config asks for {counts}, over the limit of {limits.LAYERS:,} layers or experts.")
    for inner in values.values():
        if isinstance(inner, dict):
            _check_counts(inner)


def build_config(config_class: Any, values: Mapping[str, Any]) -> Any:
    _check_counts(values)
    # The last three would let a file choose an attention kernel, which transformers downloads and runs.
    unwanted = re.compile(r"transformers_\w+|dtype|torch_dtype|auto_map|_\w+|\w*(attn|experts)_implementation\w*")

    def cleaned(level: Mapping[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in level.items() if not (isinstance(key, str) and unwanted.fullmatch(key))}
        return {k: cleaned(v) if isinstance(v, dict) and k.endswith("config") else v for k, v in kept.items()}

    values = PreTrainedConfig._decode_special_floats(dict(values))  # JSON has no infinity
    try:
        return config_class(**copy.deepcopy({k: v for k, v in cleaned(values).items() if k != "model_type"}))
    except Exception as error:
        raise BadInput(f"The config is not valid for {config_class.__name__}: {cause_of(error)}.") from error


def without_idle_theta(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A few classes save their default `rope_theta` beside the `rope_parameters` that they go by."""
    model_type = values.get("model_type")
    if not (values.get("rope_parameters") and isinstance(model_type, str) and model_type in CONFIG_MAPPING):
        return values
    defaults = {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    return {key: value for key, value in values.items() if key != "rope_theta" or value != defaults.get(key)}
