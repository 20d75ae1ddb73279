"""Baichuan 1 and 2 at 7B, as Llama."""

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_heads, swiglu
from porting.rules import Derived, Dialect, Drop, Facts, Fused, Only, Read, Rule, UnitRows, Unsupported

IS_SECOND = to.is_class("BaichuanForCausalLM")
IS_BAICHUAN = to.is_class("BaiChuanForCausalLM", "BaichuanForCausalLM")


def architecture(facts: Facts) -> str:
    """The 13B models have the same tensors. Only the lack of this key tells them."""
    if not facts.settings.get("max_position_embeddings"):
        raise Unsupported("its positions", "ALiBi", "the 13B models have and Llama does not")
    return "LlamaForCausalLM"


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    """The reference, after modeling_baichuan.py."""
    eps = params.setting("rms_norm_eps")
    x = model.note("embedding", model.lookup(batch["input_ids"], "model.embed_tokens"))
    head_size = x.shape[-1] // params.setting("num_attention_heads")
    rope = rope_for(params, batch["position_ids"], head_size, 1e4)
    model.expect(rms_norm_eps=eps)
    for layer in model.layers("model.layers"):
        fused = layer.linear(rms_norm(x, layer.tensor("input_layernorm"), eps), "self_attn.W_pack")
        q, k, v = (split_heads(part, head_size) for part in fused.chunk(3, -1))
        x = x + layer.note("attention", layer.linear(attention(rope.halves(q), rope.halves(k), v), "self_attn.o_proj"))
        normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
        hidden = swiglu(layer.linear(normed, "mlp.gate_proj"), layer.linear(normed, "mlp.up_proj"))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.down_proj"))
    logits = model.linear(rms_norm(x, model.tensor("model.norm"), eps), "lm_head")
    has_norm_head = params["architectures"] == ["BaichuanForCausalLM"]
    return logits / model.row_lengths("lm_head").clamp(min=1e-12) if has_norm_head else logits


BAICHUAN = Dialect(
    "baichuan",
    to.same_names(to.EMBEDDING, to.INPUT_NORM, to.OUT, to.MLP_NORM, to.GATE, to.UP, to.DOWN, to.NORM),
    Rule(to.LAYER + "self_attn.W_pack", (to.Q, to.K, to.V), layout=Fused((1, 1, 1))),
    Rule(to.HEAD, to.HEAD, layout=Only(lambda facts: IS_SECOND(facts.settings), UnitRows())),
    Drop("{rest}.rotary_emb.inv_freq", "computed from the config", buffer=True),
    about="Baichuan 1 and 2 at 7B, as Llama",
    own_config=IS_BAICHUAN,
    recognises=lambda facts: IS_BAICHUAN(facts.settings),
    architecture=Derived(architecture),
    reference=forward,
    config={**to.SAME_KEYS, "rope_theta": 1e4, "tie_word_embeddings": Read(absent=False)},
    supported={"hidden_act": ("silu",)},
)
