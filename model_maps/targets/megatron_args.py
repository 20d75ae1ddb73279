"""Megatron-LM's arguments for a transformers config."""

from typing import Any

from model_maps.targets.common import rope_kind
from porting.rules import Order, Unsupported

VOCABULARY_STEP = 128
SIGMOID = ("Glm4Moe", "DeepseekV3")
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("num_experts", "moe_ffn_hidden_size", "virtual_pipeline_model_parallel_size"), None),
    **dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"), None),
    **dict.fromkeys(("rotary_interleaved", "moe_router_pre_softmax", "qk_layernorm", "add_qkv_bias"), False),
    "add_position_embedding": True,
    "moe_layer_freq": 1,
    "moe_router_topk": 2,
    "rotary_percent": 1.0,
    "use_legacy_models": False,
}
"""Recorded too, since Megatron's tools expect them there. They need no flag."""


def padded_vocabulary(order: Order) -> int:
    step = VOCABULARY_STEP * order.tensor_ranks
    return -(-order["vocab_size"] // step) * step


def is_routed(order: Order, layer: int) -> bool:
    if order.is_a(*SIGMOID):
        return layer >= order["first_k_dense_replace"]
    if order.is_a("Qwen2Moe", "Qwen3Moe"):
        return layer not in (order["mlp_only_layers"] or ()) and (layer + 1) % order["decoder_sparse_step"] == 0
    return order.is_a("Mixtral")


def _biases(order: Order) -> dict[str, Any]:
    """Megatron has biases on q, k and v alone, or on every matrix."""
    attention, mlp = bool(order.config.get("attention_bias")), bool(order.config.get("mlp_bias"))
    if order.is_a("Qwen2", "Qwen2Moe", "Glm4Moe"):
        return {
            "add_bias_linear": False,
            "add_qkv_bias": order.config.get("qkv_bias", attention or order.is_a("Qwen2")),
        }
    if attention != mlp:
        raise Unsupported("attention_bias", attention, f"Megatron cannot combine with an mlp_bias of {mlp}")
    return {"add_bias_linear": mlp, "add_qkv_bias": attention}


def _whole(number: float) -> float:
    """For a flag that takes only whole numbers."""
    return int(number) if number % 1 == 0 else number


def _rope(order: Order) -> dict[str, Any]:
    args = {"position_embedding_type": "rope", "rotary_base": _whole(order["rope_theta"])}
    args["rotary_percent"] = order.config.get("partial_rotary_factor") or 1.0
    if rope_kind(order) == "llama3":
        args |= {"use_rope_scaling": True, "rope_scaling_factor": order["rope_scaling"]["factor"]}
    if rope_kind(order) == "linear":
        args["rotary_seq_len_interpolation_factor"] = _whole(order["rope_scaling"]["factor"])
    return args


def _decoder(order: Order) -> dict[str, Any]:
    return {
        "ffn_hidden_size": order["intermediate_size"],
        "group_query_attention": order["num_key_value_heads"] != order["num_attention_heads"],
        "num_query_groups": order["num_key_value_heads"],
        "kv_channels": order["head_dim"],
        "swiglu": True,
        "normalization": "RMSNorm",
        "layernorm_epsilon": order["rms_norm_eps"],
        "qk_layernorm": order.is_a("Qwen3", "Qwen3Moe", "DeepseekV3") or bool(order.config.get("use_qk_norm")),
        **_biases(order),
        **_rope(order),
    }


def _gpt_2(order: Order) -> dict[str, Any]:
    return {
        "ffn_hidden_size": order["n_inner"] or 4 * order["hidden_size"],
        "group_query_attention": False,
        "kv_channels": order["head_dim"],
        "normalization": "LayerNorm",
        "layernorm_epsilon": order["layer_norm_epsilon"],
        "position_embedding_type": "learned_absolute",
        "add_bias_linear": True,
        "bias_gelu_fusion": order["activation_function"] == "gelu_new",
    }


def _experts(order: Order) -> dict[str, Any]:
    routed = [int(is_routed(order, layer)) for layer in range(order["num_hidden_layers"])]
    args = {
        "num_experts": order.config.get("n_routed_experts")
        or order.config.get("num_experts")
        or order["num_local_experts"],
        "moe_ffn_hidden_size": order.config.get("moe_intermediate_size") or order["intermediate_size"],
        "moe_router_topk": order["num_experts_per_tok"],
        "moe_layer_freq": 1 if all(routed) else routed,
        "moe_router_pre_softmax": order.is_a("Qwen2Moe", "Qwen3Moe") and not order["norm_topk_prob"],
    }
    if order.is_a("Qwen2Moe"):
        args["moe_shared_expert_intermediate_size"] = order["shared_expert_intermediate_size"]
        args["moe_shared_expert_gate"] = True
    if order.is_a(*SIGMOID):
        args["moe_shared_expert_intermediate_size"] = order["n_shared_experts"] * order["moe_intermediate_size"]
        args |= {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
        args["moe_router_topk_scaling_factor"] = order["routed_scaling_factor"]
    if order.is_a(*SIGMOID) and order["n_group"] > 1:
        args |= {"moe_router_num_groups": order["n_group"], "moe_router_group_topk": order["topk_group"]}
    return args


def _latent_attention(order: Order) -> dict[str, Any]:
    """`cache_mla_latents` marks the releases from 0.14 on, whose softmax follows mscale_all_dim as transformers' does."""
    args = {key: order[key] for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
    args |= {"qk_head_dim": order["qk_nope_head_dim"], "qk_pos_emb_head_dim": order["qk_rope_head_dim"]}
    args |= {"multi_latent_attention": True, "cache_mla_latents": False, "kv_channels": order["v_head_dim"]}
    if rope_kind(order) != "yarn":
        return args | {"rope_type": "rope", "rotary_scaling_factor": 1.0}
    scaling = order["rope_scaling"]
    args |= {"rope_type": "yarn", "rotary_scaling_factor": scaling["factor"]}
    return args | {"mscale": scaling.get("mscale") or 1.0, "mscale_all_dim": scaling.get("mscale_all_dim") or 0.0}


def arguments(order: Order) -> dict[str, Any]:
    args = {
        "num_layers": order["num_hidden_layers"],
        "hidden_size": order["hidden_size"],
        "num_attention_heads": order["num_attention_heads"],
        "max_position_embeddings": order["max_position_embeddings"],
        **(_gpt_2(order) if order.architecture == "GPT2LMHeadModel" else _decoder(order)),
        **(_experts(order) if order.is_a("Mixtral", "Qwen2Moe", "Qwen3Moe", *SIGMOID) else {}),
        **(_latent_attention(order) if order.is_a("DeepseekV3") else {}),
        "untie_embeddings_and_output_weights": not order["tie_word_embeddings"],
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "vocab_size": order["vocab_size"],
        "make_vocab_size_divisible_by": VOCABULARY_STEP,
        "padded_vocab_size": padded_vocabulary(order),
        "tensor_model_parallel_size": order.tensor_ranks,
        "pipeline_model_parallel_size": order.stages,
        "expert_model_parallel_size": order.expert_ranks,
        "expert_tensor_parallel_size": order.tensor_ranks,
        "transformer_impl": order.variants["transformer_impl"],
        "ckpt_format": "torch" if order.format == "megatron" else "torch_dist",
        "bf16": order.dtype == "bfloat16",
        "fp16": order.dtype == "float16",
    }
    return args | {key: value for key, value in DEFAULTS.items() if key not in args}


def flags(args: dict[str, Any]) -> str:
    switched_off = {"add_bias_linear": "--disable-bias-linear", "bias_gelu_fusion": "--no-bias-gelu-fusion"}
    words = []
    for key, value in args.items():
        flag = "--norm-epsilon" if key == "layernorm_epsilon" else "--" + key.replace("_", "-")
        if key in switched_off:
            words += [] if value else [switched_off[key]]
        elif value is None or value is False or (key in DEFAULTS and value == DEFAULTS[key]):
            continue
        else:
            words.append(flag if value is True else f"{flag} {str(value).replace(' ', '')}")
    return " ".join(words)
