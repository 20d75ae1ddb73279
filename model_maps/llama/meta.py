"""Llama, Mistral and Mixtral under Meta's names."""

from typing import Any

from model_maps import decoder as to
from porting.rules import (
    COLUMNS, ROWS, Assumed, Cut, Derived, Dialect, Drop, Facts, Read, RopePairs, Rows, Rule, Unsupported,
)  # fmt: skip

LAYER = "layers.{n}."
KV_ROWS = Cut(0, whole=to.kv_rows)  # with more ranks than key/value heads, neighbours hold the same head
LLAMA_3_2 = {(2048, 16), (3072, 28)}


def architecture(facts: Facts) -> str:
    if facts.has(LAYER + "feed_forward.gate"):
        return "MixtralForCausalLM"
    return "MistralForCausalLM" if {"hidden_dim", "head_dim"} <= facts.settings.keys() else "LlamaForCausalLM"


def cut_by_width(facts: Facts) -> bool:
    """Llama 1 and 2 cut the embedding's columns, Llama 3 its rows."""
    return facts.shape("tok_embeddings")[1] < facts.shape("norm")[0]


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    """Llama 3.2 1B and 3B need the factor 32, and only their size tells them from the others."""
    if not facts.settings.get("use_scaled_rope"):
        return None
    usual = 32 if (facts["hidden_size"], facts["num_hidden_layers"]) in LLAMA_3_2 else 8
    return to.llama3_scaling(
        facts.settings.get("rope_scaling_factor", usual), 1, facts.settings.get("rope_high_freq_factor", 4)
    )


def rope_theta(facts: Facts) -> float:
    """The first Mistral 7B, known by its window, used 10000; Mistral's code now uses a million."""
    return 1e4 if to.is_a("Llama")(facts) or facts["sliding_window"] == 4096 else 1e6


def context_length(facts: Facts) -> int:
    if recorded := facts.settings.get("max_position_embeddings") or facts.settings.get("max_seq_len"):
        return recorded
    if not to.is_a("Llama")(facts):
        return 32768
    if facts["rope_scaling"]:
        return 131072
    by_base = {1e4: 2048 if facts["rms_norm_eps"] == 1e-6 else 4096, 1e6: 16384}
    return by_base.get(facts["rope_theta"], 8192)


def one_window(window: Any) -> int | None:
    if isinstance(window, list) and len(set(window)) > 1:
        raise Unsupported("sliding_window", window, "differs by layer")
    return window[0] if isinstance(window, list) else window


META = Dialect(
    "meta",
    Rule("tok_embeddings", to.EMBEDDING, COLUMNS, when=cut_by_width),
    Rule("tok_embeddings", to.EMBEDDING, ROWS),
    Rule(LAYER + "attention_norm", to.INPUT_NORM),
    Rule(LAYER + "attention.wq", to.Q, ROWS, RopePairs()),
    Rule(LAYER + "attention.wk", to.K, KV_ROWS, RopePairs()),
    Rule(LAYER + "attention.wv", to.V, KV_ROWS),
    Rule(LAYER + "attention.wo", to.OUT, COLUMNS),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "feed_forward.w1", to.GATE, ROWS),
    Rule(LAYER + "feed_forward.w3", to.UP, ROWS),
    Rule(LAYER + "feed_forward.w2", to.DOWN, COLUMNS),
    Rule(LAYER + "feed_forward.gate", to.MIXTRAL_ROUTER),
    Rule(LAYER + "feed_forward.experts.{e}.{matrix}", to.MIXTRAL_EXPERT + "{matrix}"),
    Rule("norm", to.NORM),
    Rule("output", to.HEAD, ROWS),
    Drop(("rope.freqs", LAYER + "attention.inner_attention.rope.freqs"), "computed from the config"),
    about="Llama 1 to 3.3, Mistral and Mixtral under Meta's names",
    architecture=Derived(architecture),
    rank_count=lambda facts: to.heads(facts) * facts["head_dim"] // facts.shape(LAYER + "attention.wq")[0],
    config={
        "vocab_size": Rows("tok_embeddings"),
        "hidden_size": Read("dim", absent=Rows("norm")),
        "intermediate_size": Derived(
            lambda facts: facts.shape(LAYER + "feed_forward.w1", "{rest}.experts.0.w1")[0], "the shape of w1"
        ),
        "num_hidden_layers": Read("n_layers", absent=Derived(lambda facts: facts.count(LAYER + "ffn_norm"))),
        "num_attention_heads": Read("n_heads"),
        "num_key_value_heads": Read("n_kv_heads", absent=to.heads),
        "head_dim": Read(absent=to.EVEN_HEADS),
        "hidden_act": "silu",
        "rms_norm_eps": Read("norm_eps"),
        "rope_theta": Read(absent=rope_theta, convert=float),
        "rope_scaling": Derived(rope_scaling, "use_scaled_rope and the model's size"),
        "max_position_embeddings": Assumed(context_length, "the release that the settings suggest"),
        "sliding_window": Read(
            ("sliding_window", "_sliding_window"), None, one_window, when=to.is_a("Mistral", "Mixtral")
        ),
        "num_local_experts": Read("moe", convert=lambda moe: moe["num_experts"], when=to.is_a("Mixtral")),
        "num_experts_per_tok": Read("moe", convert=lambda moe: moe["num_experts_per_tok"], when=to.is_a("Mixtral")),
        "tie_word_embeddings": Derived(
            lambda facts: facts.has("output") or bool(facts.settings.get("tied_embeddings"))
        ),
    },
    supported={
        **dict.fromkeys(("moe_args", "quantization_args", "quantization", "lora_args", "lora", "vision_encoder"), ()),
        **dict.fromkeys(("yarn", "llama_4_scaling", "use_qk_norm", "nope_layer_interval", "attention_chunk_size"), ()),
        "vision_chunk_size": (-1,),
        "vision_num_cross_attention_layers": (-1,),
    },
)
