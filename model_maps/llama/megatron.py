"""Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE under Megatron's names, which newer mindformers models share."""

from typing import Any

from model_maps import decoder as to
from porting.rules import (
    COLUMNS, ROWS, Alternating, Choice, Cut, Derived, Dialect, Facts, Fused, Layout, Only, PlusOne, Read, Resized,
    RopePairs, Rows, Rule, Unsupported,
)  # fmt: skip

LAYER, OLD = "decoder.layers.{n}.", "language_model.encoder.layers.{n}."
EMBEDDING = ("embedding.word_embeddings", "language_model.embedding.word_embeddings")
QKV = (LAYER + "self_attention.linear_qkv", OLD + "self_attention.query_key_value")
EXPERT = LAYER + "mlp.experts.local_experts.{e}."
QWEN_EXPERT = to.LAYER + "mlp.experts.{e}."
GATE_UP_ROWS = Cut(0, parts=(1, 1))
EXPERT_ROWS, EXPERT_COLUMNS = Cut(0, parts=(1, 1), some_ranks=True), Cut(1, some_ranks=True)
ZERO_CENTRED = Only(
    lambda f: f.settings.get("layernorm_zero_centered_gamma") or f.settings.get("apply_layernorm_1p"), PlusOne()
)
INTERLEAVED = Only(lambda facts: facts.settings.get("rotary_interleaved"), RopePairs())
MOE, MIXTRAL, QWEN3_MOE = to.is_a("Mixtral", "Qwen3Moe"), to.is_a("Mixtral"), to.is_a("Qwen3Moe")


def rules(qkv: Layout, gate_up: Layout) -> list[Rule]:
    return [
        Rule(EMBEDDING, to.EMBEDDING, ROWS, Resized()),
        Rule((LAYER + "input_layernorm", OLD + "input_norm", OLD + "input_layernorm"), to.INPUT_NORM, layout=ZERO_CENTRED),
        Rule(LAYER + "self_attention.linear_qkv.layer_norm_weight", to.INPUT_NORM + ".weight", layout=ZERO_CENTRED),
        Rule(QKV, (to.Q, to.K, to.V), ROWS, (qkv, INTERLEAVED)),
        Rule(LAYER + "self_attention.q_layernorm", to.LAYER + "self_attn.q_norm", layout=(ZERO_CENTRED, INTERLEAVED)),
        Rule(LAYER + "self_attention.k_layernorm", to.LAYER + "self_attn.k_norm", layout=(ZERO_CENTRED, INTERLEAVED)),
        Rule((LAYER + "self_attention.linear_proj", OLD + "self_attention.dense"), to.OUT, COLUMNS),
        Rule((LAYER + "pre_mlp_layernorm", OLD + "post_attention_norm", OLD + "post_attention_layernorm"), to.MLP_NORM, layout=ZERO_CENTRED),
        Rule(LAYER + "mlp.linear_fc1.layer_norm_weight", to.MLP_NORM + ".weight", layout=ZERO_CENTRED),
        Rule((LAYER + "mlp.linear_fc1", OLD + "mlp.dense_h_to_4h"), (to.GATE, to.UP), GATE_UP_ROWS, gate_up),
        Rule((LAYER + "mlp.linear_fc2", OLD + "mlp.dense_4h_to_h"), to.DOWN, COLUMNS),
        Rule(LAYER + "mlp.router", to.MIXTRAL_ROUTER, when=MIXTRAL),
        Rule(EXPERT + "linear_fc1", (to.MIXTRAL_EXPERT + "w1", to.MIXTRAL_EXPERT + "w3"), EXPERT_ROWS, gate_up, MIXTRAL),
        Rule(EXPERT + "linear_fc2", to.MIXTRAL_EXPERT + "w2", EXPERT_COLUMNS, when=MIXTRAL),
        Rule(LAYER + "mlp.router", to.LAYER + "mlp.gate"),
        Rule(EXPERT + "linear_fc1", (QWEN_EXPERT + "gate_proj", QWEN_EXPERT + "up_proj"), EXPERT_ROWS, gate_up),
        Rule(EXPERT + "linear_fc2", QWEN_EXPERT + "down_proj", EXPERT_COLUMNS),
        Rule(("decoder.final_layernorm", "language_model.encoder.final_norm", "language_model.encoder.final_layernorm"), to.NORM, layout=ZERO_CENTRED),
        Rule(("output_layer", "language_model.output_layer", "word_embeddings_for_head"), to.HEAD, ROWS, Resized()),
    ]  # fmt: skip


def has_qkv_bias(facts: Facts) -> bool:
    return facts.has(*(name + ".bias" for name in QKV))


def has_other_biases(facts: Facts) -> bool:
    return facts.has("{rest}.linear_proj.bias", "{rest}.dense.bias")


def architecture(facts: Facts) -> str:
    norms_heads = facts.has(LAYER + "self_attention.q_layernorm")
    if facts.settings.get("num_experts"):
        return "Qwen3MoeForCausalLM" if norms_heads else "MixtralForCausalLM"
    if norms_heads:
        return "Qwen3ForCausalLM"
    return "Qwen2ForCausalLM" if has_qkv_bias(facts) and not has_other_biases(facts) else "LlamaForCausalLM"


def vocab_size(facts: Facts) -> int:
    """Trim only to a size from which Megatron's own padding gives the rows that are stored."""
    args, rows = facts.settings, facts.shape(*EMBEDDING)[0]
    step = (args.get("make_vocab_size_divisible_by") or 1) * (args.get("tensor_model_parallel_size") or 1)
    recorded = 0 if args.get("tokenizer_type") == "NullTokenizer" else args.get("vocab_size") or 0
    true = max(recorded, max(facts.vocabulary.values(), default=-1) + 1)
    return true if true and -(-true // step) * step == rows else rows


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    """Some releases record these factors and do not apply them, so a recorded one leaves a choice."""
    args = facts.settings
    linear = args.get("rotary_seq_len_interpolation_factor") or 1
    if args.get("use_rope_scaling"):
        if linear != 1:
            raise Unsupported("rotary_seq_len_interpolation_factor", linear, "cannot be combined with use_rope_scaling")
        return to.llama3_scaling(facts["rope_factor"])
    return None if linear == 1 else to.linear_scaling(facts["rope_factor"])


def rope_factors(facts: Facts) -> list[float]:
    if facts.settings.get("use_rope_scaling"):
        return [facts.settings.get("rope_scaling_factor") or 8.0, 8.0]
    return [facts.settings["rotary_seq_len_interpolation_factor"], 1.0]


def activation(facts: Facts) -> str:
    args = facts.settings
    if args.get("position_embedding_type") != "rope" and not args.get("use_rotary_position_embeddings"):
        raise Unsupported("position_embedding_type", args.get("position_embedding_type"), "is not RoPE")
    if not args.get("swiglu"):
        raise Unsupported("swiglu", False, "no Llama-like model has")
    if MIXTRAL(facts) and args.get("moe_router_pre_softmax"):
        raise Unsupported("moe_router_pre_softmax", True, "Mixtral cannot do")
    return "silu"


def expert_width(facts: Facts) -> int:
    return facts.settings.get("moe_ffn_hidden_size") or facts.settings["ffn_hidden_size"]


def dense_layers(facts: Facts) -> list[int]:
    return sorted(int(name.split(".")[2]) for name in facts.names(LAYER + "mlp.linear_fc2.weight"))


BIASES = {
    "attention_bias": Derived(has_qkv_bias, "the tensors", when=to.is_a("Llama", "Qwen3", "Qwen3Moe")),
    "mlp_bias": Derived(has_other_biases, "the tensors", when=to.is_a("Llama")),
}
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

MEGATRON = Dialect(
    "megatron",
    rules(Fused(to.qkv, groups=to.kv_heads), Fused((1, 1))),
    about="Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE from Megatron-LM",
    recognises=lambda facts: facts.framework == "megatron",
    architecture=Derived(architecture),
    facts={
        "rope_factor": Choice(
            rope_factors,
            "whether training applied the recorded RoPE factor",
            known=lambda facts: rope_factors(facts)[0] if len(set(rope_factors(facts))) == 1 else None,
        )
    },
    config={
        "vocab_size": Derived(vocab_size, "the embedding's rows, less padding that is known"),
        "hidden_size": Read(),
        "intermediate_size": Derived(
            lambda f: expert_width(f) if MIXTRAL(f) else f.settings["ffn_hidden_size"], "ffn_hidden_size"
        ),
        "num_hidden_layers": Read(("num_layers", "encoder_num_layers")),
        "num_attention_heads": Read(),
        "num_key_value_heads": Derived(
            lambda facts: (
                facts.settings["num_query_groups"] if facts.settings.get("group_query_attention") else to.heads(facts)
            ),
            "group_query_attention and num_query_groups",
        ),
        "head_dim": Read("kv_channels", absent=to.EVEN_HEADS),
        "hidden_act": Derived(activation, "swiglu"),
        "rms_norm_eps": Read(("norm_epsilon", "layernorm_epsilon")),
        "rope_theta": Read(("rotary_base", "rope_theta"), 1e4, float),
        "rope_scaling": Derived(rope_scaling, "use_rope_scaling and rotary_seq_len_interpolation_factor"),
        "max_position_embeddings": Read(),
        "tie_word_embeddings": Read("untie_embeddings_and_output_weights", True, lambda untied: not untied),
        **BIASES,
        "sliding_window": Derived(None, "Megatron has no window here", when=MIXTRAL),
        "num_local_experts": Read("num_experts", when=MIXTRAL),
        "num_experts": Read(when=QWEN3_MOE),
        "num_experts_per_tok": Read("moe_router_topk", when=MOE),
        "moe_intermediate_size": Derived(expert_width, "moe_ffn_hidden_size", when=QWEN3_MOE),
        "norm_topk_prob": Read("moe_router_pre_softmax", True, lambda before: not before, when=QWEN3_MOE),
        "mlp_only_layers": Derived(dense_layers, "the tensors", when=QWEN3_MOE),
    },
    supported={
        **dict.fromkeys(SWITCHED_OFF, ()),
        "normalization": ("RMSNorm",),
        "rotary_percent": (1,),
        "softmax_type": ("vanilla",),
        "moe_router_score_function": ("softmax",),
        "moe_router_topk_scaling_factor": (1,),
        "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none"),
    },
)

MINDFORMERS_CORE = Dialect(
    "mindformers-mcore",
    rules(
        Only(lambda facts: facts["fused_order"] == "interleaved", Fused(to.qkv, groups=to.kv_heads), Fused(to.qkv)),
        Only(lambda facts: facts["fused_order"] == "interleaved", Alternating(), Fused((1, 1))),
    ),
    about="dense Qwen2, Qwen3 and Llama under mindformers' Megatron-style names",
    recognises=lambda facts: facts.framework == "mindspore" and facts.has(QKV[0]),
    architecture=Derived(architecture),
    facts={
        "fused_order": Choice(["interleaved", "stacked"], "training interleaves the fused rows", first_is_default=True)
    },
    config={
        "vocab_size": Read(absent=Rows(EMBEDDING[0])),
        "hidden_size": Read(),
        "intermediate_size": Read(("intermediate_size", "ffn_hidden_size")),
        "num_hidden_layers": Read(("num_hidden_layers", "num_layers")),
        "num_attention_heads": Read(("num_attention_heads", "num_heads")),
        "num_key_value_heads": Read(("num_key_value_heads", "num_query_groups", "n_kv_heads"), absent=to.heads),
        "head_dim": Derived(
            lambda facts: facts.shape(LAYER + "self_attention.linear_proj")[1] // to.heads(facts),
            "the shape of linear_proj",
        ),
        "hidden_act": "silu",
        "rms_norm_eps": Read(("rms_norm_eps", "layernorm_epsilon")),
        "rope_theta": Read(("rope_theta", "rotary_base"), convert=float),
        "max_position_embeddings": Read(("max_position_embeddings", "seq_length")),
        "tie_word_embeddings": Read(absent=False),
        **BIASES,
    },
    supported={
        **dict.fromkeys([*SWITCHED_OFF, "rope_scaling", "use_sliding_window", "num_experts"], ()),
        "hidden_act": ("silu", "swiglu", "fusedswiglu"),
        "position_embedding_type": ("rope",),
    },
)
