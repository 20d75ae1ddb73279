"""The reference, after llama.cpp's graphs for these architectures."""

import torch
from torch import Tensor

from model_maps.positions import Scaling, rope_for
from porting.reference import Batch, Params, Rope, Weights, attention, plain_frequencies, rms_norm, split_heads, swiglu


def recorded_scaling(params: Params) -> Scaling:
    kind = params.get("rope.scaling.type", "linear")
    factor = params.get("rope.scaling.factor", params.get("rope.scale_linear"))
    if kind == "none" or not factor:
        return None
    return {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": params.get(
            "rope.scaling.original_context_length", params["context_length"]
        ),
        "attention_factor": params.get("rope.scaling.yarn_attn_factor"),
        "beta_fast": params.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": params.get("rope.scaling.yarn_beta_slow"),
    }


def rope_of(model: Weights, params: Params, positions: Tensor, head_size: int) -> Rope:
    theta = params.setting("rope_theta", "rope.freq_base", absent=1e4)
    if model.has("rope_freqs") and "rope_scaling" not in params.given:
        return Rope.at(positions, plain_frequencies(head_size, theta) / model.tensor("rope_freqs").cpu())
    return rope_for(params, positions, head_size, theta, recorded_scaling(params))


def self_attention(layer: Weights, x: Tensor, rope: Rope, head_size: int, eps: float, params: Params) -> Tensor:
    q, k, v = (split_heads(layer.linear(x, f"attn_{part}"), head_size) for part in "qkv")
    if layer.has("attn_q_norm"):
        q, k = rms_norm(q, layer.tensor("attn_q_norm"), eps), rms_norm(k, layer.tensor("attn_k_norm"), eps)
    rotated = rope.pairs if params["general.architecture"] == "llama" else rope.halves
    return layer.linear(attention(rotated(q), rotated(k), v), "attn_output")


def feed_forward(layer: Weights, x: Tensor, ending: str = "") -> Tensor:
    hidden = swiglu(layer.linear(x, "ffn_gate" + ending), layer.linear(x, "ffn_up" + ending))
    return layer.linear(hidden, "ffn_down" + ending)


def mixture(layer: Weights, x: Tensor, params: Params) -> Tensor:
    def expert(number: int, y: Tensor) -> Tensor:
        if not layer.has("ffn_up_exps"):
            return feed_forward(layer, y, f".{number}")
        gate, up, down = (layer.lazy(f"ffn_{part}_exps").select(number) for part in ("gate", "up", "down"))
        return layer.times(swiglu(layer.times(y, gate), layer.times(y, up)), down)

    scores = layer.linear(x, "ffn_gate_inp").softmax(-1)
    shares, chosen = torch.topk(scores, params.setting("num_experts_per_tok", "expert_used_count"))
    if params.given.get("norm_topk_prob", params["general.architecture"] != "qwen2moe"):
        shares = shares / shares.sum(-1, keepdim=True)
    mixed = layer.mix_experts(x, chosen, shares, scores.shape[-1], expert)
    if not layer.has("ffn_gate_inp_shexp"):
        return mixed
    gate = x @ layer.tensor("ffn_gate_inp_shexp").reshape(-1, 1)
    return mixed + gate.sigmoid() * feed_forward(layer, x, "_shexp")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    eps = params.setting("rms_norm_eps", "attention.layer_norm_rms_epsilon")
    model.expect(rms_norm_eps=eps)
    x = model.note("embedding", model.lookup(batch["input_ids"], "token_embd"))
    heads = params.setting("num_attention_heads", "attention.head_count")
    head_size = params.setting("head_dim", "attention.key_length", absent=x.shape[-1] // heads)
    rope = rope_of(model, params, batch["position_ids"], head_size)
    for layer in model.layers("blk"):
        normed = rms_norm(x, layer.tensor("attn_norm"), eps)
        x = x + layer.note("attention", self_attention(layer, normed, rope, head_size, eps, params))
        normed = rms_norm(x, layer.tensor("ffn_norm"), eps)
        mlp = mixture(layer, normed, params) if layer.has("ffn_gate_inp") else feed_forward(layer, normed)
        x = x + layer.note("mlp", mlp)
    return model.linear(rms_norm(x, model.tensor("output_norm"), eps), "output", "token_embd")
