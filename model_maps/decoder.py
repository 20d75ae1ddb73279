"""Names and facts that the Llama-like families share."""

import math
from typing import Any

from porting.rules import Derived, Facts, Unsupported

LAYER = "model.layers.{n}."
EMBEDDING, NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
INPUT_NORM, MLP_NORM = LAYER + "input_layernorm", LAYER + "post_attention_layernorm"
Q, K, V, OUT = (LAYER + f"self_attn.{part}_proj" for part in "qkvo")
GATE, UP, DOWN = (LAYER + f"mlp.{part}_proj" for part in ("gate", "up", "down"))
MIXTRAL_ROUTER, MIXTRAL_EXPERT = LAYER + "block_sparse_moe.gate", LAYER + "block_sparse_moe.experts.{e}."

EVEN_HEADS = Derived(lambda facts: facts["hidden_size"] // facts["num_attention_heads"], "hidden size / heads")


def heads(facts: Facts) -> int:
    return facts["num_attention_heads"]


def kv_heads(facts: Facts) -> int:
    return facts["num_key_value_heads"]


def kv_rows(facts: Facts) -> int:
    return kv_heads(facts) * facts["head_dim"]


def vocabulary(facts: Facts) -> int:
    return facts["vocab_size"]


def qkv(facts: Facts) -> tuple[int, int, int]:
    return heads(facts), kv_heads(facts), kv_heads(facts)


def is_a(*families: str) -> Any:
    return lambda facts: facts["architecture"].removesuffix("ForCausalLM") in families


def linear_scaling(factor: float) -> dict[str, Any] | None:
    return None if factor == 1 else {"rope_type": "linear", "factor": float(factor)}


def yarn_scaling(
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float,
    beta_slow: float,
    mscale: float,
    mscale_all_dim: float,
    **others: Any,
) -> dict[str, Any]:
    growth = 0.1 * math.log(max(factor, 1))
    return {
        "rope_type": "yarn",
        "factor": float(factor),
        "beta_fast": float(beta_fast),
        "beta_slow": float(beta_slow),
        "attention_factor": (growth * mscale + 1) / (growth * mscale_all_dim + 1),
        "original_max_position_embeddings": int(original_max_position_embeddings),
    }


def llama3_scaling(
    factor: float,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    original_max_position_embeddings: int = 8192,
    **others: Any,
) -> dict[str, Any]:
    if unknown := others.keys() - {"rope_type", "type"}:
        raise Unsupported("RoPE scaling", sorted(unknown))
    return {
        "rope_type": "llama3",
        "factor": float(factor),
        "low_freq_factor": float(low_freq_factor),
        "high_freq_factor": float(high_freq_factor),
        "original_max_position_embeddings": original_max_position_embeddings,
    }
