"""The arguments of Megatron-LM and of the stacks built on it: ms-swift, slime, Pai-Megatron-Patch and MindSpeed.

The settings of Bridge and NeMo arrive here under the same keys.
"""

import re
from collections.abc import Mapping
from typing import Any

from model_maps import decoder as to
from porting.rules import Assumed, Derived, Facts, Read, Unknown, Unsupported

PLACEHOLDER_LENGTH = 10
"""Pai's converters record a context of 1 or 10 tokens."""
SLIME_ARGUMENTS = {"hf_checkpoint", "rollout_batch_size"}
USUAL_LENGTHS = {"Qwen2": 32768, "Qwen3": 40960, "Qwen3Moe": 40960, "Mixtral": 32768}


def is_pai(facts: Facts) -> bool:
    return "patch_tokenizer_type" in facts.settings


def is_slime(facts: Facts) -> bool:
    return bool(SLIME_ARGUMENTS & facts.settings.keys())


def is_swift(facts: Facts) -> bool:
    return bool({"hf_model_type", "architectures", "swift_version"} & facts.settings.keys())


def original_rope(facts: Facts) -> dict[str, Any]:
    """Pai's scripts copy the original model's config.json into the checkpoint."""
    config = facts.config
    return config.get("rope_parameters") or {
        "rope_theta": config.get("rope_theta"),
        **(config.get("rope_scaling") or {}),
    }


def rope_theta(facts: Facts) -> Any:
    args = facts.settings
    recorded = Read(("rotary_base", "rope_theta"), 1e4, float)
    scaling = args.get("rope_scaling") or {}
    if isinstance(scaling, dict) and scaling.get("alpha"):  # ms-swift's "dynamic" with an alpha only moves the base
        size = facts["head_dim"]
        return Derived(args["rotary_base"] * scaling["alpha"] ** (size / (size - 2)), "rotary_base and rope_scaling")
    was_converted_by_pai = is_pai(facts) and (args.get("seq_length") or 2048) <= PLACEHOLDER_LENGTH
    if not (was_converted_by_pai and args.get("rotary_base") == 10000):
        return recorded
    return float(facts["original_rope_theta"])


def may_be_pais_llama_3_1(facts: Facts) -> bool:
    """Its code always scales RoPE, and no argument says that this code ran. The scripts for Llama 3 record 8192."""
    args = facts.settings
    if not (is_pai(facts) and to.is_a("Llama")(facts)) or args.get("max_position_embeddings") == 8192:
        return False
    has_its_tokenizer = "llama3" in str(args["patch_tokenizer_type"]).lower()
    return facts["rope_theta"] == 5e5 or (has_its_tokenizer and args.get("max_position_embeddings") == 131072)


def rope_factors(facts: Facts) -> list[float]:
    """Some releases record a factor and do not apply it."""
    args = facts.settings
    if args.get("use_rope_scaling"):
        return [args.get("rope_scaling_factor") or 8.0, 8.0]
    return [args.get("rotary_seq_len_interpolation_factor") or 8.0, 1.0]


def known_rope_factor(facts: Facts) -> Any:
    args, (recorded, other) = facts.settings, rope_factors(facts)
    if recorded == other:
        return recorded
    if facts.config and not (args.get("use_rope_scaling") or args.get("rotary_seq_len_interpolation_factor")):
        return Derived(8.0 if original_rope(facts).get("rope_type") == "llama3" else 1.0, "config.json")
    return None


def swift_scaling(facts: Facts) -> dict[str, Any] | None:
    """ms-swift hands this dict to transformers' own functions."""
    args = facts.settings
    scaling = dict(args["rope_scaling"])
    kind = scaling.pop("type", "default")
    kind = scaling.setdefault("rope_type", kind)
    scaling.pop("rope_theta", None)
    if kind == "default" or scaling.get("alpha"):
        return None
    if kind == "llama3":
        return to.llama3_scaling(**scaling)
    if kind == "yarn":
        length = args.get("original_max_position_embeddings") or args["max_position_embeddings"]
        return {"original_max_position_embeddings": length} | scaling
    if kind in ("linear", "dynamic"):
        return {"rope_type": kind, "factor": float(scaling["factor"])}
    raise Unsupported("rope_scaling", args["rope_scaling"], "is of a kind that cannot be checked here")


def mindspeed_scaling(facts: Facts) -> dict[str, Any] | None:
    args = facts.settings
    match args["rope_scaling_type"]:
        case "llama3":
            length = int(args["original_max_position_embeddings"])
            return to.llama3_scaling(
                args["rope_scaling_factor"], args["low_freq_factor"], args["high_freq_factor"], length
            )
        case "yarn":
            return to.yarn_scaling(
                args["rope_scaling_factor"],
                args["rope_scaling_original_max_position_embeddings"],
                args.get("beta_fast") or args.get("rope_scaling_beta_fast") or 32,
                args.get("beta_slow") or args.get("rope_scaling_beta_slow") or 1,
                args.get("rope_scaling_mscale", 1),
                args.get("rope_scaling_mscale_all_dim", 0),
            )
    raise Unsupported("rope_scaling_type", args["rope_scaling_type"])


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    args = facts.settings
    switches = [
        name for name in ("rope_scaling", "rope_scaling_type", "use_rope_scaling", "rope_bands") if args.get(name)
    ]
    if (args.get("rotary_seq_len_interpolation_factor") or 1) != 1:
        switches.append("rotary_seq_len_interpolation_factor")
    match switches:
        case [] if may_be_pais_llama_3_1(facts):
            return None if facts["rope_factor"] == 1 else to.llama3_scaling(facts["rope_factor"])
        case []:
            return None
        case ["rope_scaling"]:
            return swift_scaling(facts)
        case ["rope_scaling_type"]:
            return mindspeed_scaling(facts)
        case ["rope_bands"]:
            return to.llama3_scaling(*args["rope_bands"])
        case ["use_rope_scaling"]:
            return to.llama3_scaling(facts["rope_factor"])
        case ["rotary_seq_len_interpolation_factor"]:
            return to.linear_scaling(facts["rope_factor"])
    raise Unsupported(switches[1], args[switches[1]], f"cannot be combined with {switches[0]}")


def usual_length(facts: Facts) -> int:
    if family_length := USUAL_LENGTHS.get(facts["architecture"].removesuffix("ForCausalLM")):
        return family_length
    if (facts["rope_scaling"] or {}).get("rope_type") == "llama3":
        return 131072
    return 4096 if facts["rope_theta"] == 1e4 else 8192


def context_length(facts: Facts) -> Any:
    """slime overwrites it with the length of the training samples, and so do some of Pai's scripts."""
    recorded = facts.settings.get("max_position_embeddings")
    is_overwritten = (is_slime(facts) or is_pai(facts)) and recorded == facts.settings.get("seq_length")
    if recorded is None or not (is_overwritten or recorded <= PLACEHOLDER_LENGTH):
        return Read()
    if original := facts.config.get("max_position_embeddings"):
        return Derived(original, "config.json")
    return Assumed(
        max(recorded, usual_length(facts)), f"the family's usual one; the recorded {recorded} is not the model's"
    )


def norm_epsilon(facts: Facts) -> Read:
    """Megatron renamed it in 0.16, and a fork may record both names."""
    old, new = facts.settings.get("norm_epsilon"), facts.settings.get("layernorm_epsilon")
    if old and new and old != new:
        raise Unknown("rms_norm_eps", f"norm_epsilon is {old} and layernorm_epsilon is {new}")
    return Read(("norm_epsilon", "layernorm_epsilon"))


def window_is_idle(facts: Facts) -> bool:
    """Pai records Mixtral's window, which its models never read."""
    window = facts.settings["sliding_window"]
    return not window or is_pai(facts) or window >= facts.settings["max_position_embeddings"]


PLAIN_CLASSES = re.compile(
    r"(GPT|MLA|(Code)?Llama(2|3[123]?)?|Qwen(25?|3(MoE)?)|Mi[sx]tral|DeepSeek(V3)?|Moonlight|GLM(MoE|45(Air)?))"
    r"(Model)?(Config|Provider)[\dxABMP_]*"
)
PLAIN_LAYERS = "default_layer_spec local_layer_spec transformer_engine_layer_spec get_gpt_decoder_block_spec"


def has_plain_class(facts: Facts) -> bool:
    """Bridge's and NeMo's other classes may change the model in their code alone, as Gemma's scales its embedding."""
    package, _, name = facts.settings["config_class"].rpartition(".")
    return package.startswith(("megatron.bridge.", "nemo.")) and bool(PLAIN_CLASSES.fullmatch(name))


def has_plain_layers(facts: Facts) -> bool:
    return facts.settings["transformer_layer_spec"].rpartition(".")[2] in PLAIN_LAYERS.split()


SWITCHED_OFF = """
    squared_relu openai_gelu quick_geglu glu_linear_offset activation_func_clamp_value softmax_scale window_size
    apply_residual_connection_post_layernorm multi_latent_attention qk_l2_norm attention_output_gate no_rope_freq
    experimental_attention_variant linear_attention_type mrope_section is_hybrid_model hybrid_override_pattern
    hybrid_layer_pattern hybrid_attention_ratio heterogeneous_layers_config_path retro_add_retriever use_mup
    attention_chunk_size rotary_base_per_layer embedding_multiplier scale_embedding final_logit_softcapping
    attn_logit_softcapping enable_hyper_connections moe_shared_expert_intermediate_size moe_router_enable_expert_bias
    moe_router_group_topk moe_router_topk_limited_devices moe_apply_probs_on_input moe_latent_size
    moe_router_force_load_balancing moe_router_force_biased
""".split()  # noqa: SIM905
SUPPORTED: dict[str, Any] = {
    **dict.fromkeys(SWITCHED_OFF, ()),
    "normalization": ("RMSNorm",),
    "config_class": has_plain_class,
    "transformer_layer_spec": has_plain_layers,
    "rotary_percent": (1,),
    "partial_rotary_factor": (0, 1),
    "softmax_type": ("vanilla",),
    "sliding_window": window_is_idle,
    "moe_router_score_function": ("softmax",),
    "moe_router_topk_scaling_factor": (1,),
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
}


def supported_with(features: str, **others: Any) -> dict[str, Any]:
    """For a model that has these features, which the plain ones must not have."""
    return {name: values for name, values in SUPPORTED.items() if name not in features.split()} | others


APPLIED = """
    position_embedding_type use_rotary_position_embeddings rotary_base rope_theta rotary_interleaved use_rope_scaling
    rope_scaling_factor rotary_seq_len_interpolation_factor rope_scaling rope_scaling_type rope_scaling_beta_fast
    rope_scaling_beta_slow rope_scaling_mscale rope_scaling_mscale_all_dim original_max_position_embeddings
    rope_scaling_original_max_position_embeddings max_position_embeddings swiglu group_query_attention num_query_groups
    layernorm_zero_centered_gamma apply_layernorm_1p ffn_hidden_size moe_ffn_hidden_size moe_router_pre_softmax
    norm_epsilon layernorm_epsilon norm_topk_prob moe_mlp_glu_interleave_size rope_bands multi_latent_attention
    rotary_percent moe_router_enable_expert_bias moe_router_topk_scaling_factor untie_embeddings_and_output_weights
    kv_channels moe_router_topk
"""
SHOWN_BY_THE_TENSORS = """
    add_qkv_bias add_bias_attn_fc qk_layernorm embed_layernorm post_mlp_layernorm post_self_attn_layernorm n_head_kv
    no_enable_linear_qkv no_post_layer_norm moe_layer_freq moe_intermediate_size moe_single_grouped_* *shared_expert*
    shared_moe_ffn_hidden_size expert_*parallel_* expert_interval expert_gtp_weight_remat_size
"""
OF_SOME_MODELS = """
    rope_type rope_factor rotary_scaling_factor mscale mscale_all_dim long_mscale short_mscale longrope_freqs_type
    kv_lora_rank qk_head_dim qk_pos_emb_head_dim qk_nope_head_dim qk_rope_head_dim mla_* mamba_* mup_* yarn_* mtp_*
    dsa_* csa_* index_* mhc_* hc_* compress_rope_theta wide_residual_retention_* retro_* relative_attention_*
    sliding_window_size window_attn_skip_freq moe_topk moe_router_num_groups moe_router_qb_* moe_router_quantile_*
    bnb_4bit_*
"""
HARMLESS = """
    add_position_embedding apply_query_key_layer_scaling *persist_layer_norm attention_mask_type reset_attention_mask
    reset_position_ids qk_clip* mlp_chunks_for_* *layer_wise_param_layout use_kitchen_attention use_te_activation_func
    use_llama2_rotary_position_embeddings use_mistral_rotary_position_embeddings apply_rope_no_in_complex
    moe_router_bias_update_rate moe_min_capacity moe_expert_capacity_factor moe_pad_expert_input_to_capacity moe_zerc
    moe_use_grouped_tensor moe_without_activation moe_revert_type_after_topk moe_bmm_mc2 use_pipe_experts
    embedding_min_norm quant_states* epsilon epsilon_high eps_clip* tau_pos gkd_* retriever_* biencoder_*
    moe_ep_invariant_combine noisy_gate_policy norm_bbox output_bert_embeddings
"""


def known(args: Mapping[str, Any]) -> str:
    of_the_stack = "router_type"
    if SLIME_ARGUMENTS & args.keys():
        of_the_stack = "router_*"  # slime's HTTP load balancer
    return f"{APPLIED} {SHOWN_BY_THE_TENSORS} {OF_SOME_MODELS} {HARMLESS} {of_the_stack}"


FAMILIES = ("Llama", "Qwen2", "Qwen3", "Mixtral", "Qwen3Moe", "Qwen2Moe", "Glm4Moe", "DeepseekV3")
CLASSES = tuple(f"{name}ForCausalLM" for name in FAMILIES)
SUSPECT: dict[str, Any] = {
    **dict.fromkeys(("custom_model_provider_path", "yaml_cfg", "dim_model_base", "share_kvstates", "fc_type"), ()),
    **dict.fromkeys(("heterogeneous_layers_config_encoded_json", "layer_types", "compress_ratios"), ()),
    **dict.fromkeys(("enable_mhc", "enable_mhc_connections", "enable_dsa_indexer", "n_hash_layers", "qat_scheme"), ()),
    **dict.fromkeys(("use_sparse_flash_attn", "use_grouped_gemm_for_dense_mlp", "csa_compress_ratios"), ()),
    "spec": ("mindspeed_llm.tasks.models.spec.qwen3_spec", "layer_spec", "local"),
    "architectures": CLASSES,
    "llm_architectures": CLASSES,
    "task_type": ("causal_lm", "generative_reranker"),
    "transformer_type": ("megatron",),
    "attention_head_type": ("multihead",),
    "glu_activation": ("swiglu",),
    "dynamic_factor": (1,),
}
