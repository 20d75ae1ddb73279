"""InternLM2 and 2.5, as Llama."""

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import Dialect, Drop, Fused, Read, Rule, TokenizerClass

LAYER = "model.layers.{n}."
IS_INTERNLM = to.is_class("InternLM2ForCausalLM")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    """The reference, after modeling_internlm2.py."""
    eps, heads = params.setting("rms_norm_eps"), params.setting("num_attention_heads")
    kv_heads = params.setting("num_key_value_heads", absent=heads)
    x = model.note("embedding", model.lookup(batch["input_ids"], "model.tok_embeddings"))
    size, scaling = x.shape[-1] // heads, params.get("rope_scaling")
    rope = rope_for(params, batch["position_ids"], size, params.get("rope_theta", 1e4), scaling)
    model.expect(rms_norm_eps=eps)
    if scaling and "rope_scaling" not in params.given:  # dynamic scaling begins past the probe
        model.expect(**{"rope_parameters.factor": scaling["factor"]})
        model.expect(max_position_embeddings=params.setting("max_position_embeddings"))
    for layer in model.layers("model.layers"):
        fused = layer.linear(rms_norm(x, layer.tensor("attention_norm"), eps), "attention.wqkv")
        q, k, v = (split_heads(part, size) for part in split_fused(fused, (heads, kv_heads, kv_heads), kv_heads))
        x = x + layer.note("attention", layer.linear(attention(rope.halves(q), rope.halves(k), v), "attention.wo"))
        normed = rms_norm(x, layer.tensor("ffn_norm"), eps)
        hidden = swiglu(layer.linear(normed, "feed_forward.w1"), layer.linear(normed, "feed_forward.w3"))
        x = x + layer.note("mlp", layer.linear(hidden, "feed_forward.w2"))
    return model.linear(rms_norm(x, model.tensor("model.norm"), eps), "output", "model.tok_embeddings")


INTERNLM_2 = Dialect(
    "internlm2",
    Rule("model.tok_embeddings", to.EMBEDDING),
    Rule(LAYER + "attention_norm", to.INPUT_NORM),
    Rule(LAYER + "attention.wqkv", (to.Q, to.K, to.V), layout=Fused(to.qkv, groups=to.kv_heads)),
    Rule(LAYER + "attention.wo", to.OUT),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "feed_forward.w1", to.GATE),
    Rule(LAYER + "feed_forward.w3", to.UP),
    Rule(LAYER + "feed_forward.w2", to.DOWN),
    Rule("model.norm", to.NORM),
    Rule("output", to.HEAD),
    Drop("{rest}.rotary_emb.inv_freq", "computed from the config", buffer=True),
    about="InternLM2 and 2.5, as Llama",
    own_config=IS_INTERNLM,
    recognises=lambda facts: IS_INTERNLM(facts.settings),
    architecture="LlamaForCausalLM",
    reference=forward,
    config={
        **to.SAME_KEYS,
        "num_key_value_heads": Read(absent=to.heads),
        "attention_bias": Read("bias", True),
        "rope_theta": Read(absent=1e4, convert=float),
        "rope_scaling": Read(absent=None, convert=to.stretched_rope),
        "tie_word_embeddings": Read(absent=False),
    },
    supported={"hidden_act": ("silu",)},
)
TOKENIZER = TokenizerClass("InternLM2Tokenizer", r"InternLM2?Tokenizer(Fast)?", rebuilds=True)
