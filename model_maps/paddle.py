"""What Paddle's Llama, Qwen2 and ERNIE share: transformers' names under another prefix, stored as [in, out]."""

from typing import Any

from model_maps import decoder as to
from porting.rules import Cut, Derived, Facts, Fused, Read, Rule, Transposed

LAYER = "{model}.layers.{n}."
T = Transposed()
OUTPUTS, INPUTS = Cut(-1), Cut(0, whole_bias=True)
KV_OUTPUTS = Cut(-1, whole=to.kv_rows)  # PaddleNLP leaves whole what the ranks do not divide
GATE_UP_OUTPUTS = Cut(-1, parts=(1, 1))


def head_is_embedding(facts: Facts) -> bool:
    """A tied head is stored too, as [vocab, hidden]."""
    return facts["tie_word_embeddings"] if facts.recorded is None else facts.settings.get("tie_word_embeddings", False)


def rope_parameters(facts: Facts) -> dict[str, Any]:
    """paddleformers 1.2 writes these, and goes by them."""
    return dict(facts.settings.get("rope_parameters") or {})


def recorded_theta(facts: Facts) -> Read:
    if rope_parameters(facts).get("rope_theta"):
        return Read("rope_parameters", convert=lambda rope: float(rope["rope_theta"]))
    return Read("rope_theta", 1e4, float)


def has_plain_rope(facts: Facts) -> bool:
    return rope_parameters(facts).get("rope_type", "default") == "default"


RULES = [
    Rule("{model}.embed_tokens", to.EMBEDDING, Cut(0, whole=to.vocabulary)),
    Rule(LAYER + "input_layernorm", to.INPUT_NORM),
    Rule(LAYER + "self_attn.q_proj", to.Q, OUTPUTS, T),
    Rule(LAYER + "self_attn.k_proj", to.K, KV_OUTPUTS, T),
    Rule(LAYER + "self_attn.v_proj", to.V, KV_OUTPUTS, T),
    Rule(LAYER + "self_attn.qkv_proj", (to.Q, to.K, to.V), OUTPUTS, (T, Fused(to.qkv, groups=to.kv_heads))),
    Rule(LAYER + "self_attn.o_proj", to.OUT, INPUTS, T),
    Rule(LAYER + "post_attention_layernorm", to.MLP_NORM),
    Rule(LAYER + "mlp.gate_proj", to.GATE, OUTPUTS, T),
    Rule(LAYER + "mlp.up_proj", to.UP, OUTPUTS, T),
    Rule((LAYER + "mlp.gate_up_fused_proj", LAYER + "mlp.up_gate_proj"), (to.GATE, to.UP), GATE_UP_OUTPUTS, (T, Fused((1, 1)))),
    Rule(LAYER + "mlp.down_proj", to.DOWN, INPUTS, T),
    Rule("{model}.norm", to.NORM),
    Rule("lm_head", to.HEAD, Cut(0, whole=to.vocabulary), when=head_is_embedding),
    Rule("lm_head", to.HEAD, Cut(-1, whole=to.vocabulary), T),
]  # fmt: skip

CONFIG: dict[str, Any] = {
    "vocab_size": Read(),
    "hidden_size": Read(),
    "intermediate_size": Read(("intermediate_size", "ffn_hidden_size")),
    "num_hidden_layers": Read(("num_hidden_layers", "num_layers")),
    "num_attention_heads": Read(),
    "num_key_value_heads": Read(absent=to.heads),
    "head_dim": Read(absent=to.EVEN_HEADS),
    "hidden_act": "silu",
    "rms_norm_eps": Read(absent=1e-6),
    "rope_theta": Derived(recorded_theta),
    "max_position_embeddings": Read(),
    "tie_word_embeddings": Read(absent=False),
    "bos_token_id": Read(absent=None),
    "eos_token_id": Read(absent=None),
    "pad_token_id": Read(absent=None),
}
SUPPORTED: dict[str, Any] = {"hidden_act": ("silu", "swiglu"), "rope_parameters": has_plain_rope}
KNOWN = "rope_theta quantization_config attention_bias mlp_bias"
"""Paddle writes a quantization_config for every model. Quantised tensors are known by their names."""


def family(facts: Facts) -> str:
    """`llama`, `qwen2`, `ernie4_5` and so on."""
    if facts.framework != "paddle":
        return ""
    return str(facts.settings.get("model_type") or next(iter(facts.names("{model}.embed_tokens")), "").split(".")[0])


def rank_count(facts: Facts) -> int | None:
    if "num_attention_heads" not in {*facts.settings, *facts.given}:
        return None
    return to.heads(facts) * facts["head_dim"] // facts.shape(LAYER + "self_attn.o_proj.weight")[0]
