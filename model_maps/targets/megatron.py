"""Megatron-Core's GPTModel, with its local layers or with Transformer Engine's."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from model_maps import decoder as to
from model_maps.megatron import deepseek, glm, gpt2, llama, qwen2_moe
from model_maps.targets import megatron_args
from model_maps.targets.common import LLAMA_LIKE, counts, has_other_factor_than_llama_3_1, rope_kind
from porting.rules import COPIES, Dialect, Order, Rule, Target

NORM = re.compile(r"decoder\.layers\.(\d+)\.(input|pre_mlp|self_attention\.q|self_attention\.kv)_layernorm\.(\w+)")
HOLDERS = {
    "input": "self_attention.linear_qkv",
    "pre_mlp": "mlp.linear_fc1",
    "self_attention.q": "self_attention.linear_q_up_proj",
    "self_attention.kv": "self_attention.linear_kv_up_proj",
}


def is_engine(order: Order) -> bool:
    return order.variants["transformer_impl"] == "transformer_engine"


def rules_of(dialect: Dialect) -> Callable[[Order], list[Rule]]:
    def rules(order: Order) -> list[Rule]:
        """A tied head is stored only on the last of several stages. The engine does not cut the latent projections."""
        has_head = not order["tie_word_embeddings"] or (order.stages > 1 and order.format == "megatron")
        stored = [rule for rule in dialect.rules if rule.target and (has_head or rule.target != to.HEAD)]
        return [
            replace(rule, ranks=COPIES) if is_engine(order) and "_down_proj" in str(rule.source) else rule
            for rule in stored
        ]

    return rules


def spelled(name: str, order: Order) -> str:
    """The engine keeps a norm inside the matrix after it. In torch_dist, the local layers use those names too."""
    norm, is_latent = NORM.fullmatch(name), order.is_a("DeepseekV3")
    if not norm:
        return name
    layer, place, part = norm.groups()
    if place.startswith("self_attention"):
        is_inside = is_latent and is_engine(order)
    elif is_engine(order):
        is_inside = not is_latent if place == "input" else not megatron_args.is_routed(order, int(layer))
    else:
        is_inside = order.format == "megatron-dist" and not is_latent
    return f"decoder.layers.{layer}.{HOLDERS[place]}.layer_norm_{part}" if is_inside else name


def loading(order: Order, args: Any) -> str:
    words = "--load OUTPUT --finetune --tokenizer-type HuggingFaceTokenizer --tokenizer-model OUTPUT"
    if order.format == "megatron-dist":
        words += " --dist-ckpt-strictness log_unexpected"
    return f"Load it with Megatron-LM's arguments: {words} {megatron_args.flags(args)}"


def ignores_rope_factor(order: Order) -> str | None:
    if rope_kind(order) == "linear":
        return "Megatron-LM 0.16 reads a linear factor and does not apply it"
    if has_other_factor_than_llama_3_1(order):
        return "Megatron-LM 0.16 reads the factor and applies 8"
    return None


def target(dialect: Dialect, *architectures: str) -> Target:
    return Target(
        ("megatron", "megatron-dist"),
        architectures,
        rules_of(dialect),
        megatron_args.arguments,
        loading,
        lambda order: counts(
            order,
            "moe_intermediate_size",
            "shared_expert_intermediate_size",
            "n_inner",
            "q_lora_rank",
            "kv_lora_rank",
            "qk_rope_head_dim",
        ),
        spelled,
        megatron_args.padded_vocabulary,
        variants={"transformer_impl": ("local", "transformer_engine")},
        ignores_rope_factor=ignores_rope_factor,
    )


PLAIN = target(
    llama.MEGATRON, *LLAMA_LIKE, *(f"{name}ForCausalLM" for name in ("Qwen2", "Qwen3", "Mixtral", "Qwen3Moe"))
)
QWEN2_MOE = target(qwen2_moe.QWEN2_MOE, "Qwen2MoeForCausalLM")
GLM_MOE = target(glm.GLM_MOE, "Glm4MoeForCausalLM")
DEEPSEEK = target(deepseek.DEEPSEEK, "DeepseekV3ForCausalLM")
GPT_2 = target(gpt2.GPT_2, "GPT2LMHeadModel")
