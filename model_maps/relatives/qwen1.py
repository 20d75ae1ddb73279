"""The first Qwen, as Qwen2."""

from typing import Any

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_heads, swiglu
from porting.rules import Assumed, Derived, Dialect, Drop, Facts, Fused, Read, Rule

LAYER = "transformer.h.{n}."
IS_QWEN = to.is_class("QWenLMHeadModel")


def context_length(facts: Facts) -> Any:
    if not (facts.settings.get("use_dynamic_ntk", True) or facts.settings.get("use_logn_attn", True)):
        return Read()
    why = "seq_length; past it the source's use_dynamic_ntk and use_logn_attn act, which Qwen2 does not have"
    return Assumed(facts.settings["seq_length"], why)


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    """The reference, after modeling_qwen.py."""
    eps, head_size = params.setting("rms_norm_eps", "layer_norm_epsilon"), params.setting("head_dim", "kv_channels")
    rope = rope_for(params, batch["position_ids"], head_size, params.get("rotary_emb_base", 1e4))
    model.expect(rms_norm_eps=eps)
    x = model.note("embedding", model.lookup(batch["input_ids"], "transformer.wte"))
    for layer in model.layers("transformer.h"):
        fused = layer.linear(rms_norm(x, layer.tensor("ln_1"), eps), "attn.c_attn")
        q, k, v = (split_heads(part, head_size) for part in fused.chunk(3, -1))
        x = x + layer.note("attention", layer.linear(attention(rope.halves(q), rope.halves(k), v), "attn.c_proj"))
        normed = rms_norm(x, layer.tensor("ln_2"), eps)
        hidden = swiglu(gate=layer.linear(normed, "mlp.w2"), up=layer.linear(normed, "mlp.w1"))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.c_proj"))
    return model.linear(rms_norm(x, model.tensor("transformer.ln_f"), eps), "lm_head", "transformer.wte")


QWEN_1 = Dialect(
    "qwen1",
    Rule("transformer.wte", to.EMBEDDING),
    Rule(LAYER + "ln_1", to.INPUT_NORM),
    Rule(LAYER + "attn.c_attn", (to.Q, to.K, to.V), layout=Fused((1, 1, 1))),
    Rule(LAYER + "attn.c_proj", to.OUT),
    Rule(LAYER + "ln_2", to.MLP_NORM),
    Rule(LAYER + "mlp.w2", to.GATE),
    Rule(LAYER + "mlp.w1", to.UP),
    Rule(LAYER + "mlp.c_proj", to.DOWN),
    Rule("transformer.ln_f", to.NORM),
    Rule("lm_head", to.HEAD),
    Drop("{rest}.rotary_emb.inv_freq", "computed from the config", buffer=True),
    about="the first Qwen, as Qwen2",
    own_config=IS_QWEN,
    recognises=lambda facts: IS_QWEN(facts.settings),
    architecture="Qwen2ForCausalLM",
    reference=forward,
    config={
        "vocab_size": Read(),
        "hidden_size": Read(),
        "intermediate_size": Read(convert=lambda both: both // 2),
        "num_hidden_layers": Read(),
        "num_attention_heads": Read(),
        "num_key_value_heads": Derived(to.heads, "each head has its own keys"),
        "head_dim": Read("kv_channels"),
        "hidden_act": "silu",
        "rms_norm_eps": Read("layer_norm_epsilon"),
        "rope_theta": Read("rotary_emb_base", 1e4, float),
        "max_position_embeddings": Derived(context_length),
        "tie_word_embeddings": Read(absent=False),
    },
    supported={"visual": (), "audio": (), "no_bias": (True,), "rotary_pct": (1,), "scale_attn_weights": (True,)},
    known="use_dynamic_ntk use_logn_attn max_position_embeddings rope_theta",
)
