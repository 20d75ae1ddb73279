"""RoPE and attention windows for references. What the user gives goes before what the source records."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from porting.reference import Params, Rope, Weights, banded_frequencies, plain_frequencies, yarn_frequencies, yarn_gain

Scaling = Mapping[str, Any] | None
"""In transformers' terms."""


def banded(factor: float, low: float = 1, high: float = 4, length: int = 8192) -> Scaling:
    """Llama 3.1's scaling."""
    bands = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    return {"rope_type": "llama3", "factor": factor, **bands}


def _yarn(positions: Tensor, size: int, theta: float, scaling: Mapping[str, Any], length: int) -> Rope:
    factor = scaling["factor"]
    fast, slow = scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1
    frequencies = yarn_frequencies(size, theta, factor, length, fast, slow, scaling.get("truncate", True))
    gain = yarn_gain(factor)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        gain = yarn_gain(factor, scaling["mscale"]) / yarn_gain(factor, scaling["mscale_all_dim"])
    return Rope.at(positions, frequencies, scaling.get("attention_factor") or gain)


def rope_for(params: Params, positions: Tensor, size: int, theta: float, scaling: Scaling = None) -> Rope:
    theta = params.given.get("rope_theta") or theta
    scaling = params.given.get("rope_scaling", scaling) or {}
    length = scaling.get("original_max_position_embeddings") or params.setting("max_position_embeddings")
    plain = plain_frequencies(size, theta)
    match scaling.get("rope_type", scaling.get("type")):
        case None | "default":
            return Rope.at(positions, plain)
        case "dynamic":
            excess = max(0, (int(positions.max()) + 1) / (length or math.inf) - 1)
            growth = (1 + scaling["factor"] * excess) ** (size / (size - 2))
            return Rope.at(positions, plain_frequencies(size, theta * growth))
        case "linear":
            return Rope.at(positions, plain / scaling["factor"])
        case "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            return Rope.at(positions, banded_frequencies(plain, scaling["factor"], low, high, length))
        case "yarn":
            return _yarn(positions, size, theta, scaling, length)
        case kind:
            raise NotImplementedError(f"RoPE scaling of the kind {kind}")


def window_for(model: Weights, params: Params, recorded: int | None = None) -> int | None:
    """A probe is shorter than a real window, so the output's config is held to it too."""
    window = params.given.get("sliding_window", recorded) if params.given.get("use_sliding_window", True) else None
    model.expect(sliding_window=window)
    return window
