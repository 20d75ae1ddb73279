"""Meta's files, for llama-models and for mistral-inference."""

from typing import Any

from model_maps.llama.meta import DENSE_RULES, EXPERT_RULES
from model_maps.targets.common import counts, has_other_factor_than_llama_3_1, require_plain_layers, rope_kind
from porting.rules import Order, Target


def shared_params(order: Order) -> dict[str, Any]:
    return {
        "dim": order["hidden_size"],
        "n_layers": order["num_hidden_layers"],
        "n_heads": order["num_attention_heads"],
        "n_kv_heads": order["num_key_value_heads"],
        "vocab_size": order["vocab_size"],
        "norm_eps": order["rms_norm_eps"],
        "rope_theta": float(order["rope_theta"]),
        "max_position_embeddings": order["max_position_embeddings"],
    }


def llama_params(order: Order) -> dict[str, Any]:
    """Meta's code scales 8/3 of the width, and rounds that up to a multiple. So one multiple is the whole MLP."""
    require_plain_layers(order, "attention_bias")
    width = order["intermediate_size"]
    multiplier = min(1.0, width / (4 * order["hidden_size"]))
    params = shared_params(order) | {"multiple_of": width, "ffn_dim_multiplier": multiplier}
    return params | {"use_scaled_rope": True} if rope_kind(order) == "llama3" else params


def mistral_params(order: Order) -> dict[str, Any]:
    params = shared_params(order) | {"head_dim": order["head_dim"], "hidden_dim": order["intermediate_size"]}
    params["sliding_window"] = order["sliding_window"]
    if order.is_a("Ministral"):
        params["sliding_window"] = [
            order["sliding_window"] if "sliding" in kind else None for kind in order["layer_types"]
        ]
    if order.is_a("Mixtral"):
        params["moe"] = {"num_experts": order["num_local_experts"], "num_experts_per_tok": order["num_experts_per_tok"]}
    return params


def llama_loading(order: Order, params: Any) -> str:
    ranks = order.tensor_ranks
    return f"Load it with llama-models: Llama3.build('OUTPUT', ...) under torchrun --nproc_per_node {ranks}."


def ignores_rope_factor(order: Order) -> str | None:
    if has_other_factor_than_llama_3_1(order):
        return "params.json has no place for the factor, and llama-models applies 8"
    return None


LLAMA = Target(
    ("meta",),
    ("LlamaForCausalLM",),
    lambda order: DENSE_RULES,
    llama_params,
    llama_loading,
    divided=lambda order: counts(order, "vocab_size"),
    ignores_rope_factor=ignores_rope_factor,
)
MISTRAL = Target(
    ("meta",),
    ("MistralForCausalLM", "MinistralForCausalLM", "MixtralForCausalLM"),
    lambda order: [*DENSE_RULES, *EXPERT_RULES],
    mistral_params,
    lambda order, params: "Load it with mistral-inference: Transformer.from_folder('OUTPUT').",
    divided=lambda order: {},
)
