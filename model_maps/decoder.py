"""Names and facts that the Llama-like families share."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from porting.rules import Derived, Facts, Read, Rule, Unsupported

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


def is_class(*names: str) -> Callable[[Mapping[str, Any]], bool]:
    """Whether a config names one of these."""
    return lambda config: config.get("architectures") in [[name] for name in names]


SAME_KEYS: dict[str, Any] = {
    "vocab_size": Read(),
    "hidden_size": Read(),
    "intermediate_size": Read(),
    "num_hidden_layers": Read(),
    "num_attention_heads": Read(),
    "hidden_act": "silu",
    "rms_norm_eps": Read(),
    "max_position_embeddings": Read(),
    **{f"{role}_token_id": Read(absent=None) for role in ("bos", "eos", "pad")},
}
"""For a config that was copied from Llama's."""


def stretched_rope(scaling: Mapping[str, Any]) -> dict[str, Any]:
    """The two kinds that transformers' early Llama had, and that models copied from it have."""
    kind = scaling.get("rope_type", scaling.get("type"))
    if kind not in ("linear", "dynamic"):
        raise Unsupported("rope_scaling", scaling)
    return {"rope_type": kind, "factor": float(scaling["factor"])}


def same_names(*names: str) -> list[Rule]:
    return [Rule(name, name) for name in names]


def under(prefix: str, rules: Iterable[Rule]) -> list[Rule]:
    """A text model's rules, for the class that holds it beside a vision model."""
    return [replace(rule, target=prefixed(prefix, rule.target)) if rule.target else rule for rule in rules]


def prefixed(prefix: str, target: str | tuple[str, ...]) -> str | tuple[str, ...]:
    return prefix + target if isinstance(target, str) else tuple(prefix + name for name in target)


def nested(model_type: str, keys: Iterable[str]) -> Derived:
    """A text model's config, from the facts that have its keys."""
    return Derived(lambda facts: {"model_type": model_type} | {key: facts[key] for key in keys}, "the flat settings")
