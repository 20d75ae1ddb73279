"""PaddleNLP's Llama and Qwen2, unfused, and ERNIE 4.5, fused."""

from typing import Any

from model_maps import decoder as to
from model_maps import paddle
from model_maps.ernie import ERNIE
from model_maps.targets.common import LLAMA_LIKE, counts, require_plain_layers, rope_kind, token_ids
from porting.rules import Order, Rule, Target

SAME_KEYS = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads rms_norm_eps
    rope_theta max_position_embeddings tie_word_embeddings
"""
MOE_KEYS = """
    moe_num_experts moe_k moe_intermediate_size moe_num_shared_experts moe_layer_start_index moe_layer_end_index
    moe_layer_interval
"""


def family(order: Order) -> str:
    return "llama" if order.is_a("Llama", "Mistral") else order["model_type"]


def with_its_head(rules: list[Rule], order: Order) -> list[Rule]:
    """A tied head is stored as the embedding is."""
    return [rule for rule in rules if rule.when is not paddle.head_is_embedding or order["tie_word_embeddings"]]


def ernie_rules(order: Order) -> list[Rule]:
    """The fused rules go first. The one that stacks q, k and v is for grouped heads only."""
    is_grouped = order["num_key_value_heads"] != order["num_attention_heads"]
    rules = [
        rule
        for rule in ERNIE.rules
        if rule.target and (is_grouped or rule.target != (to.Q, to.K, to.V) or not rule.when)
    ]
    return with_its_head(sorted(rules, key=lambda rule: isinstance(rule.target, str)), order)


def spelled(name: str, order: Order) -> str:
    prefix = "ernie" if family(order).startswith("ernie") else family(order)
    return name.replace("{model}", prefix).replace("gate_up_fused_proj", "up_gate_proj")


def shared_config(order: Order) -> dict[str, Any]:
    architecture = "LlamaForCausalLM" if family(order) == "llama" else order.architecture
    config: dict[str, Any] = {"architectures": [architecture], "model_type": family(order), "dtype": order.dtype}
    config |= {key: order[key] for key in SAME_KEYS.split()} | token_ids(order)
    return config | {"tensor_parallel_degree": order.tensor_ranks} if order.tensor_ranks > 1 else config


def nlp_config(order: Order) -> dict[str, Any]:
    require_plain_layers(order, "attention_bias")
    config = shared_config(order) | {"paddlenlp_version": None}
    match rope_kind(order):
        case "llama3":
            config["rope_scaling"] = order["rope_scaling"]
        case "linear":
            config |= {"rope_scaling_type": "linear", "rope_scaling_factor": order["rope_scaling"]["factor"]}
    return config


def ernie_config(order: Order) -> dict[str, Any]:
    config = shared_config(order) | {"head_dim": order["head_dim"], "use_bias": order["use_bias"]}
    if order.is_a("Ernie4_5_Moe"):
        # With room for every token at every expert, Paddle drops none.
        config |= {key: order[key] for key in MOE_KEYS.split()}
        config |= {"moe_use_aux_free": True, "moe_capacity": [order["moe_num_experts"]] * 3}
    return config


def loading(order: Order, config: Any) -> str:
    ranks = (
        f", tensor_parallel_degree={order.tensor_ranks}, tensor_parallel_rank=RANK" if order.tensor_ranks > 1 else ""
    )
    name = config["architectures"][0]
    if order.stages > 1:
        name, ranks = f"{name}Pipe", f"{ranks}, pipeline_parallel_degree={order.stages}"
    return f"Load it in Paddle: {name}.from_pretrained('OUTPUT', dtype='{order.dtype}'{ranks})."


def divided(order: Order) -> dict[str, int]:
    return counts(order, "vocab_size", "moe_intermediate_size")


PADDLENLP = Target(
    ("paddle",),
    (*LLAMA_LIKE, "Qwen2ForCausalLM"),
    lambda order: with_its_head(paddle.RULES, order),
    nlp_config,
    loading,
    divided,
    spelled,
)
ERNIE_4_5 = Target(
    ("paddle",),
    ("Ernie4_5ForCausalLM", "Ernie4_5_MoeForCausalLM"),
    ernie_rules,
    ernie_config,
    loading,
    divided,
    spelled,
)
