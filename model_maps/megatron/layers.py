"""The rules and the config entries that Megatron's models share."""

from typing import Any

from model_maps import decoder as to
from model_maps.megatron import args as args_of
from porting.rules import (
    COLUMNS, COPIES, ROWS, Choice, Cut, Derived, Drop, Facts, Fill, Fused, Layout, Only, PlusOne, Read, Resized, RopePairs, Rule,
    Unsupported, zeros,
)  # fmt: skip

LAYER, OLD = "decoder.layers.{n}.", "language_model.encoder.layers.{n}."
EMBEDDING = ("embedding.word_embeddings", "language_model.embedding.word_embeddings")
QKV = (LAYER + "self_attention.linear_qkv", OLD + "self_attention.query_key_value")
EXPERT = LAYER + "mlp.experts.local_experts.{e}."
TO_EXPERT = to.LAYER + "mlp.experts.{e}."
FC1 = (LAYER + "mlp.linear_fc1", OLD + "mlp.dense_h_to_4h")
FC2 = (LAYER + "mlp.linear_fc2", OLD + "mlp.dense_4h_to_h")
ZERO_CENTRED = Only(
    lambda f: f.settings.get("layernorm_zero_centered_gamma") or f.settings.get("apply_layernorm_1p"), PlusOne()
)
INTERLEAVED = Only(lambda facts: facts.settings.get("rotary_interleaved"), RopePairs())
SHARED, ROUTER = LAYER + "mlp.shared_experts.", LAYER + "mlp.router"


def family(facts: Facts) -> str:
    """By the tensors, since a checkpoint may record no settings."""
    if facts.framework != "megatron":
        return ""
    if facts.has("{rest}.linear_kv_down_proj"):
        return "latent attention"
    if facts.has("{rest}.position_embeddings"):
        return "learned positions"
    if facts.has(SHARED + "gate_weight"):
        return "gated shared expert"
    return "shared expert" if facts.has(SHARED + "linear_fc1", ROUTER + ".expert_bias") else "plain"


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


FINAL_NORM = ("decoder.final_layernorm", "language_model.encoder.final_norm", "language_model.encoder.final_layernorm")
INPUT_NORM = (LAYER + "input_layernorm", OLD + "input_norm", OLD + "input_layernorm")
MLP_NORM = (LAYER + "pre_mlp_layernorm", OLD + "post_attention_norm", OLD + "post_attention_layernorm")
HEAD = Rule(("output_layer", "language_model.output_layer", "word_embeddings_for_head"), to.HEAD, ROWS, Resized())
ENDS = [
    Rule(EMBEDDING, to.EMBEDDING, ROWS, Resized()),
    Rule(FINAL_NORM, to.NORM, layout=ZERO_CENTRED),
    HEAD,
]  # fmt: skip
NORMS = [
    Rule(INPUT_NORM, to.INPUT_NORM, layout=ZERO_CENTRED),
    Rule(LAYER + "self_attention.linear_qkv.layer_norm_weight", to.INPUT_NORM + ".weight", layout=ZERO_CENTRED),
    Rule(MLP_NORM, to.MLP_NORM, layout=ZERO_CENTRED),
    Rule(LAYER + "mlp.linear_fc1.layer_norm_weight", to.MLP_NORM + ".weight", layout=ZERO_CENTRED),
]  # fmt: skip
OUTPUT = Rule((LAYER + "self_attention.linear_proj", OLD + "self_attention.dense"), to.OUT, COLUMNS)
BY_GROUP, GATE_THEN_UP = Fused(to.qkv, groups=to.kv_heads), Fused((1, 1))


def attention(qkv: Layout) -> list[Rule]:
    return [Rule(QKV, (to.Q, to.K, to.V), ROWS, (qkv, INTERLEAVED)), OUTPUT]


def dense(gate_up: Layout) -> list[Rule]:
    return [Rule(FC1, (to.GATE, to.UP), GATE_UP_ROWS, gate_up), Rule(FC2, to.DOWN, COLUMNS)]


ATTENTION, DENSE = attention(BY_GROUP), dense(GATE_THEN_UP)
HEAD_NORMS = [
    Rule(LAYER + "self_attention.q_layernorm", to.LAYER + "self_attn.q_norm", layout=(ZERO_CENTRED, INTERLEAVED)),
    Rule(LAYER + "self_attention.k_layernorm", to.LAYER + "self_attn.k_norm", layout=(ZERO_CENTRED, INTERLEAVED)),
]
EXPERTS = [
    Rule(ROUTER, to.LAYER + "mlp.gate"),
    Rule(EXPERT + "linear_fc1", (TO_EXPERT + "gate_proj", TO_EXPERT + "up_proj"), EXPERT_ROWS, EXPERT_GATE_UP),
    Rule(EXPERT + "linear_fc2", TO_EXPERT + "down_proj", EXPERT_COLUMNS),
]
ROUTER_BIAS = Rule(ROUTER + ".expert_bias", to.LAYER + "mlp.gate.e_score_correction_bias")
NO_ROUTER_BIAS = Fill(
    to.LAYER + "mlp.gate.e_score_correction_bias",
    zeros,
    "the router has no bias",
    lambda f: f.recorded and not f.settings.get("moe_router_enable_expert_bias"),
)


def shared_expert(target: str) -> list[Rule]:
    return [
        Rule(
            SHARED + "linear_fc1",
            (f"{to.LAYER}{target}.gate_proj", f"{to.LAYER}{target}.up_proj"),
            Cut(0, parts=(1, 1)),
            GATE_THEN_UP,
        ),
        Rule(SHARED + "linear_fc2", f"{to.LAYER}{target}.down_proj", COLUMNS),
    ]


def with_prediction_layers(*groups: list[Rule]) -> list[Rule]:
    """Each layer of multi-token prediction holds an ordinary layer, which `merge` joins by the same rules."""
    rules = [rule for group in groups for rule in group]
    reason = "multi-token prediction, which transformers does not run"
    drops = [
        Drop("mtp.layers.{n}.eh_proj", reason, ROWS, trained=True),
        Drop("mtp.layers.{n}.{norm}", reason, COPIES, trained=True),
    ]
    for rule in rules:
        name = rule.source if isinstance(rule.source, str) else rule.source[0]
        if name.startswith(LAYER):
            drops.append(
                Drop("mtp.layers.{n}.{inner}." + name.removeprefix(LAYER), reason, rule.ranks, rule.when, trained=True)
            )
    return rules + drops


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
    if (
        facts.recorded
        and args.get("position_embedding_type") != "rope"
        and not args.get("use_rotary_position_embeddings")
    ):
        raise Unsupported("position_embedding_type", args.get("position_embedding_type"), "is not RoPE")
    if facts.recorded and not args.get("swiglu"):
        raise Unsupported("swiglu", False, "no Llama-like model has")
    return "silu"


def expert_width(facts: Facts) -> int:
    return facts.settings.get("moe_ffn_hidden_size") or facts.settings["ffn_hidden_size"]


def dense_layers(facts: Facts) -> list[int]:
    return sorted(int(name.split(".")[2]) for name in facts.names(LAYER + "mlp.linear_fc2.weight"))


def is_tied(facts: Facts) -> Any:
    if facts.recorded is None:
        return not facts.has("output_layer")
    return Read("untie_embeddings_and_output_weights", True, lambda untied: not untied)


def first_routed_layer(facts: Facts) -> int:
    dense = dense_layers(facts)
    if dense != list(range(len(dense))):
        raise Unsupported("moe_layer_freq", facts.settings.get("moe_layer_freq"), "puts dense layers after routed ones")
    return len(dense)


def shared_experts(facts: Facts) -> int:
    return facts.shape(SHARED + "linear_fc2.weight")[1] // facts["moe_intermediate_size"]


def groups_are_scored_alike(facts: Facts) -> bool:
    """transformers scores a group by its best two experts."""
    args = facts.settings
    groups = args["moe_router_group_topk"]
    return groups == args.get("moe_router_num_groups") or args["moe_router_topk"] // groups == 2


def has_qkv_bias(facts: Facts) -> bool:
    return facts.has(*(name + ".bias" for name in QKV))


FACTS = {
    "rope_factor": Choice(args_of.rope_factors, "whether training applied this RoPE factor", args_of.known_rope_factor),
    "original_rope_theta": Choice(
        [1e4, 5e5, 1e6],
        "Pai's converters record 10000 for every model",
        lambda facts: args_of.original_rope(facts).get("rope_theta"),
    ),
    "glu_rows": Choice(["interleaved", "stacked"], "whether the experts' rows were saved interleaved", known_glu_rows),
}
VOCABULARY = Derived(vocab_size, "the embedding's rows, less padding that is known")
CONFIG: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": Read(),
    "intermediate_size": Read("ffn_hidden_size"),
    "num_hidden_layers": Read(("num_layers", "encoder_num_layers")),
    "num_attention_heads": Read(),
    "num_key_value_heads": Derived(
        lambda f: f.settings["num_query_groups"] if f.settings.get("group_query_attention") else to.heads(f),
        "group_query_attention and num_query_groups",
    ),
    "hidden_act": Derived(activation, "swiglu"),
    "rms_norm_eps": Derived(args_of.norm_epsilon),
    "rope_theta": Derived(args_of.rope_theta, "the original model's"),
    "rope_scaling": Derived(args_of.rope_scaling, "the RoPE arguments"),
    "max_position_embeddings": Derived(args_of.context_length),
    "tie_word_embeddings": Derived(is_tied, "the tensors"),
}
HEAD_SIZE = Read("kv_channels", absent=to.EVEN_HEADS)
SIGMOID_CONFIG = {
    "n_routed_experts": Read("num_experts"),
    "num_experts_per_tok": Read("moe_router_topk"),
    "moe_intermediate_size": Derived(expert_width, "moe_ffn_hidden_size"),
    "n_shared_experts": Derived(shared_experts, "the shared expert's width"),
    "first_k_dense_replace": Derived(first_routed_layer, "the tensors"),
    "n_group": Derived(
        lambda f: f.settings["moe_router_num_groups"] if f.settings.get("moe_router_group_topk") else 1,
        "moe_router_num_groups",
    ),
    "topk_group": Read("moe_router_group_topk", 1),
    "routed_scaling_factor": Read("moe_router_topk_scaling_factor", 1.0, float),
    "norm_topk_prob": Derived(lambda facts: facts["num_experts_per_tok"] > 1, "Megatron normalises several sigmoids"),
}
SIGMOID_SUPPORTED = args_of.supported_with(
    "moe_shared_expert_intermediate_size moe_router_enable_expert_bias moe_router_topk_scaling_factor",
    moe_router_score_function=("sigmoid",),
    moe_router_group_topk=groups_are_scored_alike,
)
