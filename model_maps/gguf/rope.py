"""RoPE scaling from what a GGUF file keeps of it."""

import math
from typing import Any

import torch

from model_maps import decoder as to
from porting.reference import banded_frequencies, plain_frequencies
from porting.rules import Facts, Unsupported

YARN_KEYS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
USUAL_LENGTH = 8192


def from_divisors(facts: Facts) -> dict[str, Any] | None:
    """Llama 3's scaling is kept only as a divisor for each frequency. Settings count if they give those again."""
    divisors = torch.tensor(facts.settings["rope_freqs"], dtype=torch.float32, device="cpu")
    plain, factor = plain_frequencies(facts["head_dim"], facts["rope_theta"]), round(divisors.max().item(), 4)
    if torch.allclose(divisors, torch.ones(())):
        return None
    if divisors.shape == plain.shape and factor > 1 and divisors.min() > 0:
        kept = (1 / divisors.double() - 1 / factor) / (1 - 1 / factor)
        lengths = 2 * math.pi / plain * (1 + 3 * kept)  # exact for a pair between the bands, and a bound for the others
        for length in (USUAL_LENGTH, *lengths.round().long().tolist()):
            if torch.allclose(plain / banded_frequencies(plain, factor, length=length), divisors, rtol=1e-5):
                return to.llama3_scaling(factor, original_max_position_embeddings=length)
    raise Unsupported("rope_freqs", facts.settings["rope_freqs"], "is not Llama 3's scaling with its usual bands")


def from_keys(facts: Facts) -> dict[str, Any] | None:
    settings = facts.settings
    kind = settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor") or settings.get("rope.scale_linear") or 1
    if kind != "yarn":
        return to.linear_scaling(factor) if kind == "linear" else None
    length = settings.get("rope.scaling.original_context_length") or settings["context_length"]
    recorded = {key: settings.get(f"rope.scaling.{own}") for key, own in YARN_KEYS.items()}
    others = {key: value for key, value in recorded.items() if value is not None}
    return {"rope_type": "yarn", "factor": float(factor), "original_max_position_embeddings": length, **others}


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    stated = from_keys(facts)
    if "rope_freqs" not in facts.settings:
        return stated
    if stated:
        raise Unsupported("rope.scaling", stated, "comes on top of rope_freqs")
    return from_divisors(facts)
