"""RoPE settings in transformers' two spellings: `rope_parameters`, and `rope_theta` with `rope_scaling`."""

from collections.abc import Collection, Mapping
from typing import Any

from porting.errors import BadInput

BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
"""Version 5 keeps these in one dict with the scaling."""


def scaling_in(rope: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The scaling alone, under today's key for its kind. None if there is none."""
    scaling = {key: value for key, value in (rope or {}).items() if key not in BESIDE_SCALING}
    kind = scaling.pop("type", "default")
    scaling.setdefault("rope_type", kind)
    return None if scaling["rope_type"] == "default" else scaling


def is_by_layer_type(rope: Mapping[str, Any]) -> bool:
    return any(isinstance(inner, dict) for inner in rope.values())


def reconciled(config: Mapping[str, Any], settled: Collection[str] = ()) -> dict[str, Any]:
    """People add `rope_scaling` to a config by hand, as model cards tell them to. transformers 5 then loses the theta.

    `settled` has the keys that the user has set, and which therefore cannot contradict each other.
    """
    result = {
        key: reconciled(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    rope, added = config.get("rope_parameters"), config.get("rope_scaling")
    if not isinstance(rope, dict) or is_by_layer_type(rope) or "rope_parameters" in settled:
        return result
    old = {key: config.get(key) for key in BESIDE_SCALING}
    new = {key: rope.get(key) for key in BESIDE_SCALING}
    old["rope_scaling"] = scaling_in(added) if isinstance(added, dict) else None
    new["rope_scaling"] = scaling_in(rope)
    for key in old:
        if None not in (old[key], new[key]) and old[key] != new[key] and key not in settled:
            raise BadInput(
                f"The config has {key} = {old[key]}, but {new[key]} in rope_parameters. "
                f"Remove the wrong one, or say which holds with --set {key}=VALUE."
            )
    if old["rope_scaling"] and not new["rope_scaling"]:
        result["rope_parameters"] = {key: rope[key] for key in BESIDE_SCALING if key in rope} | old["rope_scaling"]
    result.pop("rope_scaling", None)
    return result


def in_old_spelling(config: Mapping[str, Any], settled: Collection[str] = ()) -> dict[str, Any]:
    """Maps speak of `rope_theta` and `rope_scaling`."""
    flat = reconciled(config, settled)
    rope = flat.pop("rope_parameters", None)
    if isinstance(rope, dict):
        flat |= {key: rope[key] for key in BESIDE_SCALING if key in rope}
        flat["rope_scaling"] = scaling_in(rope)
    return flat
