"""Llama, Qwen2 and Qwen3 from LitGPT."""

from typing import Any

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import banded, rope_for
from porting.reference import Batch, Params, Rope, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import Derived, Dialect, Facts, Fused, Read, Rows, Rule, SettingsFile, Unsupported

LAYER = "transformer.h.{n}."
BANDS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_seq_len")


def architecture(facts: Facts) -> str:
    if facts.has(LAYER + "attn.norm_q"):
        return "Qwen3ForCausalLM"
    return "Qwen2ForCausalLM" if facts.has(LAYER + "attn.{fused}.bias") else "LlamaForCausalLM"


def rope_scaling(adjustments: dict[str, Any]) -> dict[str, Any]:
    if adjustments.keys() != set(BANDS):
        raise Unsupported("rope_adjustments", adjustments, "is not Llama 3's scaling")
    return to.llama3_scaling(*(adjustments[key] for key in BANDS))


# The reference, after LitGPT's model.py.


def self_attention(module: Weights, x: Tensor, rope: Rope, head_size: int, params: Params) -> Tensor:
    heads, eps = params.setting("num_attention_heads", "n_head"), params.setting("rms_norm_eps", "norm_eps")
    groups = params.setting("num_key_value_heads", "n_query_groups", absent=heads)
    parts = split_fused(module.linear(x, "qkv", "attn"), (heads, groups, groups), 1 if module.has("qkv") else groups)
    q, k, v = (split_heads(part, head_size) for part in parts)
    if module.has("norm_q"):
        q, k = rms_norm(q, module.tensor("norm_q"), eps), rms_norm(k, module.tensor("norm_k"), eps)
    return module.linear(attention(rope.halves(q), rope.halves(k), v), "proj")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    eps, adjustments = params.setting("rms_norm_eps", "norm_eps"), params.get("rope_adjustments")
    model.expect(rms_norm_eps=eps)
    x = model.note("embedding", model.lookup(batch["input_ids"], "transformer.wte"))
    head_size = params.setting("head_dim", "head_size") or x.shape[-1] // params.setting(
        "num_attention_heads", "n_head"
    )
    scaling = banded(*(adjustments[key] for key in BANDS)) if adjustments else None
    rope = rope_for(params, batch["position_ids"], head_size, params.get("rope_base", 1e4), scaling)
    for layer in model.layers("transformer.h"):
        normed = rms_norm(x, layer.tensor("norm_1"), eps)
        x = x + layer.note("attention", self_attention(layer.at("attn"), normed, rope, head_size, params))
        normed = rms_norm(x, layer.tensor("norm_2"), eps)
        hidden = swiglu(layer.linear(normed, "mlp.fc_1"), layer.linear(normed, "mlp.fc_2"))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.proj"))
    return model.linear(rms_norm(x, model.tensor("transformer.ln_f"), eps), "lm_head")


SWITCHED_OFF = """
    parallel_residual bias lm_head_bias shared_attention_norm post_attention_norm post_mlp_norm scale_embeddings
    attention_scores_scalar sliding_window_size attention_logit_softcapping final_logit_softcapping rope_interleave
    rope_local_base_freq latent_attention n_expert
"""
LITGPT = Dialect(
    "litgpt",
    Rule("transformer.wte", to.EMBEDDING),
    Rule(LAYER + "norm_1", to.INPUT_NORM),
    Rule(LAYER + "attn.attn", (to.Q, to.K, to.V), layout=Fused(to.qkv, groups=to.kv_heads)),
    Rule(LAYER + "attn.qkv", (to.Q, to.K, to.V), layout=Fused(to.qkv)),
    Rule(LAYER + "attn.norm_{part}", to.LAYER + "self_attn.{part}_norm"),
    Rule(LAYER + "attn.proj", to.OUT),
    Rule(LAYER + "norm_2", to.MLP_NORM),
    Rule(LAYER + "mlp.fc_1", to.GATE),
    Rule(LAYER + "mlp.fc_2", to.UP),
    Rule(LAYER + "mlp.proj", to.DOWN),
    Rule("transformer.ln_f", to.NORM),
    Rule("lm_head", to.HEAD),
    about="Llama, Qwen2 and Qwen3 from LitGPT",
    recognises=lambda facts: facts.has(LAYER + "norm_1") and facts.has("transformer.wte"),
    known_by=[SettingsFile("LitGPT", "lit_model.pth", "model_config.yaml")],
    leaves_behind={"lit_model.pth.lora": "the adapter, which LitGPT has merged into lit_model.pth"},
    architecture=Derived(architecture),
    reference=forward,
    config={
        "vocab_size": Rows("transformer.wte"),
        "hidden_size": Read("n_embd"),
        "intermediate_size": Read(),
        "num_hidden_layers": Read("n_layer"),
        "num_attention_heads": Read("n_head"),
        "num_key_value_heads": Read("n_query_groups", absent=to.heads),
        "head_dim": Read("head_size", absent=to.EVEN_HEADS),
        "hidden_act": "silu",
        "rms_norm_eps": Read("norm_eps"),
        "rope_theta": Read("rope_base", 1e4, float),
        "rope_scaling": Read("rope_adjustments", None, rope_scaling),
        "max_position_embeddings": Read("block_size"),
        "tie_word_embeddings": Derived(True, "unless the head differs from the embedding"),
    },
    supported={
        **dict.fromkeys(SWITCHED_OFF.split(), ()),
        "norm_class_name": ("RMSNorm",),
        "mlp_class_name": ("LLaMAMLP",),
        "rotary_percentage": (1,),
        "rope_condense_ratio": (1,),
        "norm_qk_type": ("default",),
    },
    known="attn_bias norm_qk norm_1 norm_2 gelu_approximate sliding_window_layer_placing sliding_window_indices",
)
