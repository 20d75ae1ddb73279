"""The settings by which a class computes, in one spelling."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from porting.modeling.classes import Architecture
from porting.modeling.config import build_config
from porting.rope import in_old_spelling

OF_TRAINING_OR_GENERATION = re.compile(
    r".*(dropout|pdrop|_token_id|_loss_coef|_noise)|initializer_range|use_cache|pretraining_tp|output_\w+|summary_\w+"
    r"|reorder_and_upcast_attn|num_nextn_predict_layers|num_mtp_layers|max_window_layers"
)
SHOWN_BY_THE_TENSORS = re.compile(
    r"vocab_size|head_dim|\w*intermediate_size|n_inner|decoder_sparse_step|mlp_only_layers|moe_layer_\w+"
)


def _built(architecture: Architecture, values: Mapping[str, Any]) -> Any:
    return build_config(architecture.model_class.config_class, values)


def flat_config(architecture: Architecture, values: Mapping[str, Any]) -> dict[str, Any]:
    """With the class's defaults, its aliases, a head's size, and RoPE in the old spelling."""
    return _flat(_built(architecture, values))


def _flat(config: Any) -> dict[str, Any]:
    flat: dict[str, Any] = in_old_spelling(config.to_dict())
    flat |= {alias: getattr(config, alias, None) for alias in config.attribute_map}
    if not flat.get("head_dim") and flat.get("num_attention_heads"):
        flat["head_dim"] = flat["hidden_size"] // flat["num_attention_heads"]
    return {"rope_theta": None, "rope_scaling": None} | flat


def _scale_rope_alike(first: Any, second: Any) -> bool:
    """One config may spell out what another leaves to its defaults."""
    ropes = [config.rope_parameters for config in (first, second)]
    if any(ropes[0].get(key) != ropes[1].get(key) for key in ("rope_type", "factor")):
        return False
    (ours, our_gain), (theirs, their_gain) = (
        ROPE_INIT_FUNCTIONS[ropes[0]["rope_type"]](c, "cpu") for c in (first, second)
    )
    return ours.shape == theirs.shape and torch.equal(ours, theirs) and abs(our_gain - their_gain) < 1e-9


def different_settings(
    first: tuple[Architecture, Mapping[str, Any]], second: tuple[Architecture, Mapping[str, Any]]
) -> dict[str, tuple[Any, Any]]:
    """Those that change what equal tensors compute. A setting that only one class has must be off."""
    return _different(_built(*first), _built(*second))


def _different(*configs: Any) -> dict[str, tuple[Any, Any]]:
    keys = {field.name for config in configs for field in dataclasses.fields(config)}
    keys -= {field.name for field in dataclasses.fields(PreTrainedConfig)} | {"rope_parameters"}
    ours, theirs = map(_flat, configs)
    different: dict[str, tuple[Any, Any]] = {}
    for key in sorted(keys | {"rope_theta", "rope_scaling"}):
        parts = [getattr(config, key, None) for config in configs]
        if all(isinstance(part, PreTrainedConfig) for part in parts):
            different |= {f"{key}.{inner}": values for inner, values in _different(*parts).items()}
            continue
        is_idle = OF_TRAINING_OR_GENERATION.fullmatch(key) or SHOWN_BY_THE_TENSORS.fullmatch(key)
        if not is_idle and (ours.get(key) or None) != (theirs.get(key) or None):
            different[key] = ours.get(key), theirs.get(key)
    if all(different.get("rope_scaling", [None])) and _scale_rope_alike(*configs):
        del different["rope_scaling"]
    if (ours.get("partial_rotary_factor") or 1) != (theirs.get("partial_rotary_factor") or 1):
        different["partial_rotary_factor"] = ours.get("partial_rotary_factor"), theirs.get("partial_rotary_factor")
    return different
