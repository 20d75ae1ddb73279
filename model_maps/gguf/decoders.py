"""Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen's MoEs from GGUF."""

from collections.abc import Callable

from model_maps import decoder as to
from model_maps.gguf.forward import forward
from model_maps.gguf.rope import rope_scaling
from porting.rules import (
    Assumed, Beside, Derived, Dialect, Drop, Facts, Only, Read, RopePairs, Rows, Rule, Unsupported,
)  # fmt: skip

LAYER = "blk.{n}."
ROUTER, EXPERTS, SHARED = LAYER + "ffn_gate_inp", to.LAYER + "mlp.experts.", to.LAYER + "mlp.shared_expert"
FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen2moe": "Qwen2Moe", "qwen3moe": "Qwen3Moe"}
MIXTRAL, QWEN_MOE = to.is_a("Mixtral"), to.is_a("Qwen2Moe", "Qwen3Moe")
PAIRS = Only(lambda facts: facts.settings["general.architecture"] == "llama", RopePairs())


def architecture(facts: Facts) -> str:
    """A Mistral is stored as a Llama, and without its window. Other architectures alter values in ways of their own."""
    name = facts.settings["general.architecture"]
    if name not in FAMILIES:
        raise Unsupported("general.architecture", name, f"is none of {', '.join(FAMILIES)}")
    return "MixtralForCausalLM" if name == "llama" and facts.has(ROUTER) else f"{FAMILIES[name]}ForCausalLM"


def is_whole_head(key: str) -> Callable[[Facts], bool]:
    return lambda facts: facts.settings[key] == facts["head_dim"]


def has(name: str) -> Callable[[Facts], bool]:
    return lambda facts: facts.has(name)


GGUF = Dialect(
    "gguf",
    Rule("token_embd", to.EMBEDDING),
    Rule(LAYER + "attn_norm", to.INPUT_NORM),
    Rule(LAYER + "attn_q", to.Q, layout=PAIRS),
    Rule(LAYER + "attn_k", to.K, layout=PAIRS),
    Rule(LAYER + "attn_v", to.V),
    Rule(LAYER + "attn_{part}_norm", to.LAYER + "self_attn.{part}_norm"),
    Rule(LAYER + "attn_output", to.OUT),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "ffn_gate", to.GATE),
    Rule(LAYER + "ffn_up", to.UP),
    Rule(LAYER + "ffn_down", to.DOWN),
    Rule(ROUTER, to.LAYER + "mlp.gate"),
    Rule(LAYER + "ffn_gate_exps.weight", EXPERTS + "gate_up_proj", beside=Beside(0, axis=1)),
    Rule(LAYER + "ffn_up_exps.weight", EXPERTS + "gate_up_proj", beside=Beside(1, axis=1)),
    Rule(LAYER + "ffn_down_exps.weight", EXPERTS + "down_proj"),
    Rule(LAYER + "ffn_gate.{e}", to.MIXTRAL_EXPERT + "w1"),  # the first Mixtral files have a tensor for each expert
    Rule(LAYER + "ffn_up.{e}", to.MIXTRAL_EXPERT + "w3"),
    Rule(LAYER + "ffn_down.{e}", to.MIXTRAL_EXPERT + "w2"),
    Rule(LAYER + "ffn_gate_inp_shexp", SHARED + "_gate", layout=lambda tensors, facts: [tensors[0].reshape((1, -1))]),
    Rule(LAYER + "ffn_{part}_shexp", SHARED + ".{part}_proj"),
    Rule("output_norm", to.NORM),
    Rule("output", to.HEAD),
    Drop("rope_freqs", "the config's rope_scaling gives these"),
    about="Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen's MoEs from GGUF",
    recognises=lambda facts: facts.framework == "gguf",
    architecture=Derived(architecture),
    reference=forward,
    config={
        "vocab_size": Rows("token_embd"),
        "hidden_size": Read("embedding_length"),
        "intermediate_size": Read("feed_forward_length"),
        "num_hidden_layers": Read("block_count"),
        "num_attention_heads": Read("attention.head_count"),
        "num_key_value_heads": Read("attention.head_count_kv", absent=to.heads),
        "head_dim": Read("attention.key_length", absent=to.EVEN_HEADS),
        "hidden_act": "silu",
        "rms_norm_eps": Read("attention.layer_norm_rms_epsilon"),
        "rope_theta": Read("rope.freq_base", 1e4, float),
        "rope_scaling": Derived(rope_scaling, "rope.scaling, or the tensor rope_freqs"),
        "max_position_embeddings": Read("context_length"),
        "tie_word_embeddings": Derived(lambda facts: not facts.has("output"), "the tensors"),
        "attention_bias": Derived(
            has(LAYER + "attn_q.bias"), "the tensors", when=to.is_a("Llama", "Qwen3", "Qwen3Moe")
        ),
        "mlp_bias": Derived(has(LAYER + "ffn_up.bias"), "the tensors", when=to.is_a("Llama")),
        "qkv_bias": Derived(has(LAYER + "attn_q.bias"), "the tensors", when=to.is_a("Qwen2Moe")),
        "num_local_experts": Read("expert_count", when=MIXTRAL),
        "num_experts": Read("expert_count", when=QWEN_MOE),
        "num_experts_per_tok": Read("expert_used_count", when=has(ROUTER)),
        "moe_intermediate_size": Rows(LAYER + "ffn_up_exps", 1, when=QWEN_MOE),
        "shared_expert_intermediate_size": Rows(LAYER + "ffn_up_shexp", when=to.is_a("Qwen2Moe")),
        "norm_topk_prob": Assumed(
            to.is_a("Qwen3Moe"), "what llama.cpp does; the file does not record it", when=QWEN_MOE
        ),
    },
    supported={
        **{key: is_whole_head(key) for key in ("rope.dimension_count", "attention.value_length")},
        **dict.fromkeys(
            ("attention.sliding_window", "rope.dimension_sections", "pooling_type", "expert_weights_norm"), ()
        ),
        **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_gating_func"), (1,)),
        "rope.scaling.type": ("none", "linear", "yarn"),
        "attention.causal": (True,),
    },
    known="""
        rope_freqs rope.scale_linear rope.scaling.factor rope.scaling.original_context_length rope.scaling.finetuned
        rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_* expert_feed_forward_length expert_shared_feed_forward_length
    """,
)
