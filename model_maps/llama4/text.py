"""Llama 4's text model."""

from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import banded, rope_for
from porting.reference import Batch, Params, Rope, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import (
    COLUMNS, ROWS, Assumed, Beside, Cut, Derived, Dialect, Drop, Facts, Fused, Read, Rows, Rule, Transposed, Unflattened,
)  # fmt: skip

LAYER = "layers.{n}."
MLP, TO = LAYER + "feed_forward.", to.LAYER + "feed_forward."
MOE_KEYS = {"num_experts", "top_k", "interleave_moe_layer_step", "capacity_factor", "auto_scale_F"}
"""The last two only choose a width, which the tensors show."""


def is_llama_4(facts: Facts) -> bool:
    return facts.has(MLP + "router_DE")


def experts(facts: Facts) -> int:
    return facts["num_local_experts"]


def of_moe(key: str) -> Read:
    return Read("moe_args", convert=lambda moe: moe.get(key, 1))


def dense_width(facts: Facts) -> int:
    return facts.shape(MLP + "mlp.fc2_weight", MLP + "w_out_shared_DF")[1]


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    params = facts.settings
    if not params.get("use_scaled_rope"):
        return None
    return to.llama3_scaling(params.get("rope_scaling_factor") or 16, 1, params.get("rope_high_freq_factor") or 1)


def layers_between_nope(facts: Facts) -> int:
    return facts.settings.get("nope_layer_interval") or facts["num_hidden_layers"] + 1


def rank_count(facts: Facts) -> int:
    return to.heads(facts) * facts["head_dim"] // facts.shape(LAYER + "attention.wo")[1]


# The reference, after model.py and moe.py of llama-models.


def self_attention(module: Weights, x: Tensor, rope: Rope | None, params: Params) -> Tensor:
    """A layer without RoPE sees the whole text. The others see their own chunk of it."""
    heads = params.setting("num_attention_heads", "n_heads")
    kv_heads = params.setting("num_key_value_heads", "n_kv_heads", absent=heads)
    chunk = (rope and params.setting("attention_chunk_size")) or len(x)
    mixed = []
    for rank in module.ranks:
        parts = split_fused(rank.linear(x, "wqkv"), (heads, kv_heads, kv_heads))
        q, k, v = (split_heads(part, x.shape[-1] // heads) for part in parts)
        if rope:
            q, k = rope.pairs(q), rope.pairs(k)
        if rope and params.setting("use_qk_norm"):
            q, k = (rms_norm(part, 1, params.setting("rms_norm_eps", "norm_eps", absent=1e-5)) for part in (q, k))
        if not rope and params.setting("attn_temperature_tuning"):
            steps = torch.arange(1, len(x) + 1, device=x.device) // params.setting("floor_scale", absent=8192)
            q = q * (1 + params.setting("attn_scale", absent=0.1) * torch.log(steps + 1))[:, None, None]
        mixed.append(torch.cat([attention(*of_chunk) for of_chunk in zip(*(part.split(chunk) for part in (q, k, v)))]))
    return module.row_parallel(torch.cat(mixed, -1), "wo")


def dense(module: Weights, x: Tensor) -> Tensor:
    hidden = [swiglu(*rank.linear(x, "fc1_weight").chunk(2, -1)) for rank in module.ranks]
    return module.row_parallel(torch.cat(hidden, -1), "fc2_weight")


def expert(stack: Weights, number: int, count: int, x: Tensor) -> Tensor:
    def through(rank: Weights, name: str, inputs: Tensor) -> Tensor:
        all_experts = rank.lazy(name)
        rows = all_experts.shape[0] // count
        return rank.times(inputs, all_experts.narrow(0, number * rows, rows).transpose())

    outputs = []
    for rank in stack.ranks:
        hidden = swiglu(through(rank, "moe_w_in_eD_F", x), through(rank, "moe_w_swiglu_eD_F", x))
        outputs.append(through(rank, "moe_w_out_eF_D", hidden))
    return torch.stack(outputs).sum(0)


def mixture(module: Weights, x: Tensor, params: Params) -> Tensor:
    """The router's score scales an expert's input, and not its output."""
    scores = module.linear(x, "router_DE", turned=True)
    best, chosen = scores.topk(params.given.get("num_experts_per_tok") or params["moe_args"].get("top_k", 1))
    hidden = swiglu(module.column_parallel(x, "w_in_shared_FD"), module.column_parallel(x, "w_swiglu_FD"))
    mixed = module.row_parallel(hidden, "w_out_shared_DF")
    for number in chosen.unique().tolist():
        tokens, choices = torch.where(chosen == number)
        scaled = best[tokens, choices, None].sigmoid() * x[tokens]
        mixed[tokens] += expert(module.at("experts"), number, scores.shape[-1], scaled)
    return mixed


def decoded(model: Weights, x: Tensor, positions: Tensor, params: Params) -> Tensor:
    eps = params.setting("rms_norm_eps", "norm_eps", absent=1e-5)
    bands = banded(params.get("rope_scaling_factor", 16), high=params.get("rope_high_freq_factor", 1))
    head_size = x.shape[-1] // params.setting("num_attention_heads", "n_heads")
    scaling = bands if params.get("use_scaled_rope") else None
    rope = rope_for(params, positions, head_size, params.get("rope_theta", 5e5), scaling)
    interval = params.setting("no_rope_layer_interval", "nope_layer_interval")
    model.expect(
        rms_norm_eps=eps,
        attention_chunk_size=params.setting("attention_chunk_size"),
        attn_temperature_tuning=params.setting("attn_temperature_tuning", absent=False),
        floor_scale=params.setting("floor_scale", absent=8192),
        attn_scale=params.setting("attn_scale", absent=0.1),
    )
    model.note("embedding", x)
    for number, layer in enumerate(model.layers("layers"), 1):
        has_rope = not interval or number % interval
        normed = rms_norm(x, layer.tensor("attention.wqkv.layer_norm_weight"), eps)
        x = x + layer.note(
            "attention", self_attention(layer.at("attention"), normed, rope if has_rope else None, params)
        )
        mlp = layer.at("feed_forward")
        normed = rms_norm(x, mlp.tensor("norm", "mlp.layer_norm_weight"), eps)
        x = x + layer.note(
            "mlp", mixture(mlp, normed, params) if mlp.has("router_DE") else dense(mlp.at("mlp"), normed)
        )
    return model.column_parallel(rms_norm(x, model.tensor("norm"), eps), "output")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    return decoded(model, model.lookup_in_rows(batch["input_ids"], "tok_embeddings"), batch["position_ids"], params)


STACK = Unflattened(experts)
RULES = [
    Rule("tok_embeddings", to.EMBEDDING, ROWS),
    Rule(LAYER + "attention.wqkv.layer_norm_weight", to.INPUT_NORM + ".weight"),
    Rule(LAYER + "attention.wqkv", (to.Q, to.K, to.V), Cut(0, to.qkv), Fused(to.qkv)),
    Rule(LAYER + "attention.wo", to.OUT, COLUMNS),
    Rule((MLP + "norm.weight", MLP + "mlp.layer_norm_weight"), to.MLP_NORM + ".weight"),
    Rule(MLP + "mlp.fc1_weight", (TO + "gate_proj.weight", TO + "up_proj.weight"), Cut(0, (1, 1)), Fused((1, 1))),
    Rule(MLP + "mlp.fc2_weight", TO + "down_proj.weight", COLUMNS),
    Rule(MLP + "router_DE", TO + "router.weight", layout=Transposed()),
    Rule(MLP + "experts.moe_w_in_eD_F", TO + "experts.gate_up_proj", COLUMNS, STACK, beside=Beside(0, axis=2)),
    Rule(MLP + "experts.moe_w_swiglu_eD_F", TO + "experts.gate_up_proj", COLUMNS, STACK, beside=Beside(1, axis=2)),
    Rule(MLP + "experts.moe_w_out_eF_D", TO + "experts.down_proj", Cut(0, lambda facts: [1] * experts(facts)), STACK),
    Rule(MLP + "w_in_shared_FD", TO + "shared_expert.gate_proj", ROWS),
    Rule(MLP + "w_swiglu_FD", TO + "shared_expert.up_proj", ROWS),
    Rule(MLP + "w_out_shared_DF", TO + "shared_expert.down_proj", COLUMNS),
    Rule("norm", to.NORM),
    Rule("output", to.HEAD, ROWS),
    Drop("rope.freqs", "computed from the config", buffer=True),
    Drop(("{rest}.global_gate_stats_3E", "{rest}.expert_activation_DE"), "statistics of the router", ROWS, buffer=True),
]
CONFIG: dict[str, Any] = {
    "vocab_size": Rows("tok_embeddings"),
    "hidden_size": Read("dim"),
    "intermediate_size": Rows(MLP + "w_in_shared_FD"),
    "intermediate_size_mlp": Derived(dense_width, "the tensors"),
    "num_hidden_layers": Read("n_layers"),
    "num_attention_heads": Read("n_heads"),
    "num_key_value_heads": Read("n_kv_heads", absent=to.heads),
    "head_dim": to.EVEN_HEADS,
    "hidden_act": "silu",
    "rms_norm_eps": Read("norm_eps", 1e-5),
    "rope_theta": Read(absent=5e5, convert=float),
    "rope_scaling": Derived(rope_scaling, "use_scaled_rope"),
    "max_position_embeddings": Assumed(262144, "that of the pretrained releases"),
    "no_rope_layer_interval": Derived(layers_between_nope, "nope_layer_interval"),
    "use_qk_norm": Read(absent=False),
    "attention_chunk_size": Read(absent=None),
    "attn_temperature_tuning": Read(absent=False),
    "floor_scale": Read(absent=8192, convert=int),
    "attn_scale": Read(absent=0.1),
    "num_local_experts": of_moe("num_experts"),
    "num_experts_per_tok": of_moe("top_k"),
    "interleave_moe_layer_step": of_moe("interleave_moe_layer_step"),
    "tie_word_embeddings": False,
}
SUPPORTED: dict[str, Any] = {
    "quantization_args": (),
    "lora_args": (),
    "moe_args": lambda facts: facts.settings["moe_args"].keys() <= MOE_KEYS,
}
KNOWN = (
    "ffn_dim_multiplier ffn_exp head_dim use_scaled_rope rope_scaling_factor rope_high_freq_factor nope_layer_interval"
)

LLAMA_4_TEXT = Dialect(
    "llama4-text",
    RULES,
    about="Llama 4 without its vision half, under Meta's names",
    recognises=lambda facts: is_llama_4(facts) and not facts.has("vision_projection"),
    architecture="Llama4ForCausalLM",
    reference=forward,
    rank_count=rank_count,
    config=CONFIG,
    supported=SUPPORTED,
    known=KNOWN,
)
