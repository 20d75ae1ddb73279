"""MiniCPM 1, 2 and 4, as Granite, which has the same three scales. No weight changes."""

import math
from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Rope, Weights, attention, plain_frequencies, rms_norm, split_heads, swiglu
from porting.rules import Derived, Dialect, Drop, Facts, Read, Unsupported

IS_MINICPM = to.is_class("MiniCPMForCausalLM")


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    scaling = facts.settings.get("rope_scaling")
    if not scaling or "long_factor" not in scaling:
        return scaling and to.stretched_rope(scaling)
    length = scaling["original_max_position_embeddings"]
    factor = max(1.0, facts["max_position_embeddings"] / length)
    if factor > 1 and scaling["long_factor"] != scaling["short_factor"]:
        raise Unsupported(
            "rope_scaling", "two lists of factors", "its code and transformers choose between differently"
        )
    lists = dict.fromkeys(("short_factor", "long_factor"), scaling["short_factor"])
    return {"rope_type": "longrope", "factor": factor, "original_max_position_embeddings": length, **lists}


# The reference, after modeling_minicpm.py.


def rope_of(params: Params, positions: Tensor, size: int) -> Rope:
    theta, scaling = params.setting("rope_theta", absent=1e4), params.get("rope_scaling", {})
    if "long_factor" not in scaling:
        return rope_for(params, positions, size, theta, scaling)
    length = scaling["original_max_position_embeddings"]
    growth = max(1, params["max_position_embeddings"] / length)
    factors = torch.tensor(scaling["long_factor" if growth > 1 else "short_factor"])
    return Rope.at(positions, plain_frequencies(size, theta) / factors, math.sqrt(1 + math.log(growth, length)))


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    eps, layers = params.setting("rms_norm_eps"), model.layers("model.layers")
    x = model.lookup(batch["input_ids"], "model.embed_tokens") * params.get("scale_emb", 1)
    head_size = x.shape[-1] // params.setting("num_attention_heads")
    rope = rope_of(params, batch["position_ids"], head_size)
    share = params.get("scale_depth", 1) / math.sqrt(len(layers))
    model.expect(rms_norm_eps=eps)
    model.note("embedding", x)
    for layer in layers:
        normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
        q, k, v = (split_heads(layer.linear(normed, f"self_attn.{part}_proj"), head_size) for part in "qkv")
        mixed = attention(rope.halves(q), rope.halves(k), v)
        x = x + share * layer.note("attention", layer.linear(mixed, "self_attn.o_proj"))
        normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
        hidden = swiglu(layer.linear(normed, "mlp.gate_proj"), layer.linear(normed, "mlp.up_proj"))
        x = x + share * layer.note("mlp", layer.linear(hidden, "mlp.down_proj"))
    normed = rms_norm(x, model.tensor("model.norm"), eps)
    return model.linear(normed / (x.shape[-1] / params.get("dim_model_base", 1)), "lm_head", "model.embed_tokens")


MINICPM = Dialect(
    "minicpm",
    to.same_names(to.EMBEDDING, to.INPUT_NORM, to.Q, to.K, to.V, to.OUT, to.MLP_NORM, to.GATE, to.UP, to.DOWN, to.NORM, to.HEAD),
    Drop("{rest}.rotary_emb.inv_freq", "computed from the config", buffer=True),
    about="MiniCPM 1, 2 and 4, as Granite",
    own_config=IS_MINICPM,
    recognises=lambda facts: IS_MINICPM(facts.settings),
    architecture="GraniteForCausalLM",
    reference=forward,
    config={
        **to.SAME_KEYS,
        "num_key_value_heads": Read(absent=to.heads),
        "attention_bias": Read(absent=False),
        "rope_theta": Read(absent=1e4, convert=float),
        "rope_scaling": Derived(rope_scaling, "rope_scaling"),
        "embedding_multiplier": Read("scale_emb", 1.0, float),
        "residual_multiplier": Derived(lambda f: f.settings.get("scale_depth", 1) / math.sqrt(f["num_hidden_layers"]), "scale_depth"),
        "logits_scaling": Derived(lambda f: f["hidden_size"] / f.settings.get("dim_model_base", 1), "dim_model_base"),
        "attention_multiplier": Derived(lambda f: (f["hidden_size"] // to.heads(f)) ** -0.5, "the size of a head"),
        "tie_word_embeddings": Read(absent=True),
    },
    supported={"hidden_act": ("silu",), "num_experts": (), "sparse_config": ()},
    known="rope_scaling scale_depth",
)  # fmt: skip
