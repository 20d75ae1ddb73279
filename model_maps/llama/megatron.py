"""Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE under Megatron's names."""

from typing import Any

from model_maps import decoder as to
from model_maps.llama import megatron_args as args_of
from model_maps.llama.megatron_forward import forward
from porting.rules import (
    COLUMNS, ROWS, Choice, Cut, Derived, Dialect, Facts, Fused, Layout, Only, PlusOne, Read, Resized,
    RopePairs, Rule, Unsupported,
)  # fmt: skip

LAYER, OLD = "decoder.layers.{n}.", "language_model.encoder.layers.{n}."
EMBEDDING = ("embedding.word_embeddings", "language_model.embedding.word_embeddings")
QKV = (LAYER + "self_attention.linear_qkv", OLD + "self_attention.query_key_value")
EXPERT = LAYER + "mlp.experts.local_experts.{e}."
QWEN_EXPERT = to.LAYER + "mlp.experts.{e}."
FC1 = (LAYER + "mlp.linear_fc1", OLD + "mlp.dense_h_to_4h")
FC2 = (LAYER + "mlp.linear_fc2", OLD + "mlp.dense_4h_to_h")
ZERO_CENTRED = Only(
    lambda f: f.settings.get("layernorm_zero_centered_gamma") or f.settings.get("apply_layernorm_1p"), PlusOne()
)
INTERLEAVED = Only(lambda facts: facts.settings.get("rotary_interleaved"), RopePairs())
MOE, MIXTRAL, QWEN3_MOE = to.is_a("Mixtral", "Qwen3Moe"), to.is_a("Mixtral"), to.is_a("Qwen3Moe")


def halves(first: tuple[str, ...], second: tuple[str, ...], facts: Facts) -> tuple[int, ...]:
    """A gated MLP's first matrix has two rows for each column of its second. No setting says so in every stack."""
    first, second = (tuple(name + ".weight" for name in names) for names in (first, second))
    return (1, 1) if facts.shape(*first)[0] == 2 * facts.shape(*second)[1] else (1,)


def known_glu_rows(facts: Facts) -> str | None:
    """Only Transformer Engine's grouped experts interleave. Core 0.20 saves them so and 0.21 does not, both as 3.1."""
    args = facts.settings
    is_grouped = args.get("moe_grouped_gemm") and not args.get("moe_use_legacy_grouped_gemm")
    if not (args.get("moe_mlp_glu_interleave_size") and is_grouped) or args.get("transformer_impl") == "local":
        return "stacked"
    return "interleaved" if args["checkpoint_version"] < 3.1 else None


def expert_halves(facts: Facts) -> tuple[int, ...]:
    if facts["glu_rows"] == "interleaved":
        return (1,)
    return halves((EXPERT + "linear_fc1",), (EXPERT + "linear_fc2",), facts)


def glu_blocks(tensors: list[Any], facts: Facts) -> list[Any]:
    """A block of gate rows, then one of up rows, and so on."""
    args, (fused,) = facts.settings, tensors
    rows, block = fused.shape[0], args["moe_mlp_glu_interleave_size"]
    if args["ckpt_format"] == "torch_dist":  # it stores the first halves of all ranks' rows, then the second halves
        ranks = args.get("expert_tensor_parallel_size") or args.get("tensor_model_parallel_size") or 1
        half = rows // (2 * ranks)
        starts = [(part * ranks + rank) * half for rank in range(ranks) for part in (0, 1)]
        fused = fused.reorder_rows(rows, [start + row for start in starts for row in range(half)])
    return [fused.reorder_rows(2 * block, range(block)), fused.reorder_rows(2 * block, range(block, 2 * block))]


GATE_UP_ROWS = Cut(0, parts=lambda facts: halves(FC1, FC2, facts))
EXPERT_ROWS = Cut(0, parts=expert_halves, some_ranks=True)
EXPERT_COLUMNS = Cut(1, whole_bias=True, some_ranks=True)
EXPERT_GATE_UP = Only(lambda facts: facts["glu_rows"] == "interleaved", glu_blocks, otherwise=Fused((1, 1)))


def rules(qkv: Layout, gate_up: Layout, expert_gate_up: Layout) -> list[Rule]:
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
        Rule(FC1, (to.GATE, to.UP), GATE_UP_ROWS, gate_up),
        Rule(FC2, to.DOWN, COLUMNS),
        Rule(LAYER + "mlp.router", to.MIXTRAL_ROUTER, when=MIXTRAL),
        Rule(EXPERT + "linear_fc1", (to.MIXTRAL_EXPERT + "w1", to.MIXTRAL_EXPERT + "w3"), EXPERT_ROWS, expert_gate_up, MIXTRAL),
        Rule(EXPERT + "linear_fc2", to.MIXTRAL_EXPERT + "w2", EXPERT_COLUMNS, when=MIXTRAL),
        Rule(LAYER + "mlp.router", to.LAYER + "mlp.gate"),
        Rule(EXPERT + "linear_fc1", (QWEN_EXPERT + "gate_proj", QWEN_EXPERT + "up_proj"), EXPERT_ROWS, expert_gate_up),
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
    if args_of.is_swift(facts):  # its padded size is the original model's own
        return rows
    step = (args.get("make_vocab_size_divisible_by") or 1) * (args.get("tensor_model_parallel_size") or 1)
    recorded = 0 if args.get("tokenizer_type") == "NullTokenizer" else args.get("vocab_size") or 0
    true = max(recorded, max(facts.vocabulary.values(), default=-1) + 1)
    return true if true and -(-true // step) * step == rows else rows


def normalises_routing(facts: Facts) -> bool:
    """MindSpeed's norm_topk_prob makes the weights sum to 1 even after the softmax."""
    return not facts.settings.get("moe_router_pre_softmax") or bool(facts.settings.get("norm_topk_prob"))


def activation(facts: Facts) -> str:
    args = facts.settings
    if args.get("position_embedding_type") != "rope" and not args.get("use_rotary_position_embeddings"):
        raise Unsupported("position_embedding_type", args.get("position_embedding_type"), "is not RoPE")
    if not args.get("swiglu"):
        raise Unsupported("swiglu", False, "no Llama-like model has")
    if MIXTRAL(facts) and not normalises_routing(facts):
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

MEGATRON = Dialect(
    "megatron",
    rules(Fused(to.qkv, groups=to.kv_heads), Fused((1, 1)), EXPERT_GATE_UP),
    about="Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE from Megatron-LM",
    recognises=lambda facts: facts.framework == "megatron",
    architecture=Derived(architecture),
    reference=forward,
    facts={
        "rope_factor": Choice(
            args_of.rope_factors, "whether training applied this RoPE factor", args_of.known_rope_factor
        ),
        "original_rope_theta": Choice(
            [1e4, 5e5, 1e6],
            "Pai's converters record 10000 for every model",
            lambda facts: args_of.original_rope(facts).get("rope_theta"),
        ),
        "glu_rows": Choice(
            ["interleaved", "stacked"], "whether the experts' rows were saved interleaved", known_glu_rows
        ),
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
        "rms_norm_eps": Derived(args_of.norm_epsilon),
        "rope_theta": Derived(args_of.rope_theta, "the original model's"),
        "rope_scaling": Derived(args_of.rope_scaling, "the RoPE arguments"),
        "max_position_embeddings": Derived(args_of.context_length),
        "tie_word_embeddings": Read("untie_embeddings_and_output_weights", True, lambda untied: not untied),
        **BIASES,
        "sliding_window": Derived(None, "Megatron has no window here", when=MIXTRAL),
        "num_local_experts": Read("num_experts", when=MIXTRAL),
        "num_experts": Read(when=QWEN3_MOE),
        "num_experts_per_tok": Read("moe_router_topk", when=MOE),
        "moe_intermediate_size": Derived(expert_width, "moe_ffn_hidden_size", when=QWEN3_MOE),
        "norm_topk_prob": Derived(normalises_routing, "moe_router_pre_softmax", when=QWEN3_MOE),
        "mlp_only_layers": Derived(dense_layers, "the tensors", when=QWEN3_MOE),
    },
    supported=args_of.SUPPORTED,
    known=args_of.known,
    suspect=args_of.SUSPECT,
)
