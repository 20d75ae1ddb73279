"""Llama and Qwen2 as mindformers stores them: Meta's names, but transformers' RoPE order."""

import re
from typing import Any

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import Scaling, rope_for, window_for
from porting.reference import (
    Batch,
    Params,
    Rope,
    Weights,
    attention,
    rms_norm,
    split_fused,
    split_heads,
    swiglu,
    yarn_gain,
)
from porting.rules import (
    Alternating, Choice, Derived, Dialect, Drop, Facts, Fused, Only, Read, RopePairs, Rows, Rule, Unsupported,
)  # fmt: skip

LAYER = "model.layers.{n}."
CACHES = ("{rest}.key_past", "{rest}.value_past", "{rest}.key_cache", "{rest}.value_cache")
HARMLESS = "qkv_has_bias qkv_concat use_rope_slice use_*attn_mask_compression fine_grain_interleave"
NEVER_READ = "rotary_emb_base rotary_pct kv_channels max_position_embeddings"
"""Qwen's recipes have them, and the model does not look."""


def release(version: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(version))[:2]))


def recorded_version(facts: Facts) -> str | None:
    """Which layout 1.4 and 1.5 wrote is unknown, so their number settles nothing."""
    version = facts.settings.get("mindformers_version")
    return None if version is None or (1, 4) <= release(version) < (1, 6) else version


def interleaves(facts: Facts) -> bool:
    version = release(facts["mindformers_version"])
    if not version or (1, 4) <= version < (1, 6):
        raise Unsupported("mindformers_version", facts["mindformers_version"], "names no layout (use 1.3.2 or 1.6.0)")
    return version >= (1, 6)


def method(facts: Facts) -> str:
    return str(facts.settings.get("extend_method")).upper()


def rope_theta(facts: Facts) -> float:
    theta = Read("theta", 1e4).resolve("rope_theta", facts).value
    return float(theta * facts.settings["scaling_factor"] if method(facts) == "NTK" else theta)


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    factor = facts.settings.get("scaling_factor", 1)
    match method(facts):
        case "NONE" | "NTK":
            return None
        case "PI":
            return to.linear_scaling(factor)
        case "LINEAR":
            return to.linear_scaling(factor["factor"])
        case "LLAMA3":
            return to.llama3_scaling(**factor)
        case "YARN":
            return to.yarn_scaling(**factor)
    raise Unsupported("extend_method", method(facts))


def has_qkv_bias(facts: Facts) -> bool:
    return facts.has(*(f"{LAYER}attention.{name}.bias" for name in ("wq", "w_qkv", "w")))


def architecture(facts: Facts) -> str:
    if has_qkv_bias(facts) and not facts.has(LAYER + "attention.wo.bias"):
        return "Qwen2ForCausalLM"
    return "LlamaForCausalLM"


def stacks(facts: Facts) -> int:
    return facts["fused_stacks"]


# The reference, after mindformers' LlamaForCausalLM. The strategy files have joined its ranks.


def rope_of(params: Params, positions: Tensor, head_size: int) -> Rope:
    theta, factor = params.get("theta", 1e4), params.get("scaling_factor", 1)
    scaling: Scaling = None
    match kind := str(params.get("extend_method")).lower():
        case "ntk":
            theta *= factor
        case "pi":
            scaling = {"rope_type": "linear", "factor": factor}
        case "linear" | "llama3":
            scaling = {**factor, "rope_type": kind}
        case "yarn":
            gain = yarn_gain(factor["factor"], factor["mscale"]) / yarn_gain(factor["factor"], factor["mscale_all_dim"])
            scaling = {**factor, "rope_type": kind, "attention_factor": gain}
    return rope_for(params, positions, head_size, theta, scaling)


def fused_groups(params: Params, when_interleaved: int) -> int:
    major, minor = re.findall(r"\d+", str(params.given["mindformers_version"]))[:2]
    return when_interleaved if (int(major), int(minor)) >= (1, 6) else params.given["fused_stacks"]


def self_attention(module: Weights, x: Tensor, params: Params, positions: Tensor, window: int | None) -> Tensor:
    heads = params.setting("num_attention_heads", "num_heads", absent=32)
    kv_heads = params.setting("num_key_value_heads", "n_kv_heads", absent=heads)
    if module.has("w_qkv"):
        parts = split_fused(module.linear(x, "w_qkv"), (heads, kv_heads, kv_heads), fused_groups(params, kv_heads))
    elif module.has("w"):
        parts = split_fused(module.linear(x, "w"), (heads, kv_heads, kv_heads))
    else:
        parts = [module.linear(x, name) for name in ("wq", "wk", "wv")]
    head_size = parts[0].shape[-1] // heads
    q, k, v = (split_heads(part, head_size) for part in parts)
    rope = rope_of(params, positions, head_size)
    rotate = rope.pairs if params.given.get("rope_order") == "pairs" else rope.halves
    return module.linear(attention(rotate(q), rotate(k), v, window=window), "wo")


def feed_forward(module: Weights, x: Tensor, params: Params) -> Tensor:
    if module.has("w_gate_hidden"):
        fused = module.linear(x, "w_gate_hidden")
        gate, up = split_fused(fused, (1, 1), fused_groups(params, fused.shape[-1] // 2))
    else:
        gate, up = module.linear(x, "w1"), module.linear(x, "w3")
    return module.linear(swiglu(gate, up), "w2")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    table = "model.tok_embeddings.embedding_weight"
    eps = params.setting("rms_norm_eps", absent=1e-5)
    model.expect(rms_norm_eps=eps)
    window = window_for(model, params)
    x = model.note("embedding", model.lookup(batch["input_ids"], table))
    for layer in model.layers("model.layers"):
        normed = rms_norm(x, layer.tensor("attention_norm"), eps)
        mixed = self_attention(layer.at("attention"), normed, params, batch["position_ids"], window)
        x = x + layer.note("attention", mixed)
        normed = rms_norm(x, layer.tensor("ffn_norm"), eps)
        x = x + layer.note("mlp", feed_forward(layer.at("feed_forward"), normed, params))
    return model.linear(rms_norm(x, model.tensor("model.norm_out"), eps), "lm_head", table)


EARLY_ROPE = Only(lambda facts: facts["rope_order"] == "pairs", RopePairs())
QKV = Only(interleaves, Fused(to.qkv, groups=to.kv_heads), otherwise=Fused(to.qkv, groups=stacks))
GATE_UP = Only(interleaves, Alternating(), otherwise=Fused((1, 1), groups=stacks))

MINDFORMERS = Dialect(
    "mindformers",
    Rule("model.tok_embeddings.embedding_weight", to.EMBEDDING + ".weight"),
    Rule(LAYER + "attention_norm", to.INPUT_NORM),
    Rule(LAYER + "attention.wq", to.Q, layout=EARLY_ROPE),
    Rule(LAYER + "attention.wk", to.K, layout=EARLY_ROPE),
    Rule(LAYER + "attention.wv", to.V),
    Rule(LAYER + "attention.w_qkv", (to.Q, to.K, to.V), layout=(QKV, EARLY_ROPE)),
    Rule(LAYER + "attention.w", (to.Q, to.K, to.V), layout=(Fused(to.qkv), EARLY_ROPE)),
    Rule(LAYER + "attention.wo", to.OUT),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "feed_forward.w1", to.GATE),
    Rule(LAYER + "feed_forward.w3", to.UP),
    Rule(LAYER + "feed_forward.w_gate_hidden", (to.GATE, to.UP), layout=GATE_UP),
    Rule(LAYER + "feed_forward.w2", to.DOWN),
    Rule("model.norm_out", to.NORM),
    Rule("lm_head", to.HEAD),
    Drop(CACHES, "a cache of inference", buffer=True),
    about="Llama and Qwen2 from mindformers, fused or not",
    architecture=Derived(architecture),
    reference=forward,
    facts={
        "mindformers_version": Choice(["1.3.2", "1.6.0"], "the order of the fused rows", known=recorded_version),
        "fused_stacks": Choice(
            lambda facts: [facts.settings["ranks_cutting_qkv"], 1],
            "whether each rank stacked its own q, k and v",
            known=lambda facts: 1 if facts.settings.get("ranks_cutting_qkv", 1) == 1 else None,
        ),
        "rope_order": Choice(
            ["halves", "pairs"],
            "the earliest Llama checkpoints have Meta's RoPE order",
            known=lambda facts: "halves" if has_qkv_bias(facts) or facts.has("{rest}.w_qkv") else None,
            first_is_default=True,
        ),
    },
    config={
        "vocab_size": Read(absent=Rows("{rest}.embedding_weight")),
        "hidden_size": Read(absent=Rows("model.norm_out")),
        "intermediate_size": Rows(LAYER + "feed_forward.w2", axis=1),
        "num_hidden_layers": Read("num_layers", 32),
        "num_attention_heads": Read("num_heads", 32),
        "num_key_value_heads": Read("n_kv_heads", absent=to.heads),
        "head_dim": to.EVEN_HEADS,
        "hidden_act": "silu",
        "attention_bias": Derived(has_qkv_bias, "the tensors", when=to.is_a("Llama")),
        "rms_norm_eps": Read(absent=1e-5),
        "rope_theta": Derived(rope_theta, "theta and extend_method"),
        "rope_scaling": Derived(rope_scaling, "extend_method and scaling_factor"),
        "max_position_embeddings": Read(("max_position_embedding", "seq_length"), 2048),
        "tie_word_embeddings": Read(absent=False),
        "bos_token_id": Read(absent=None),
        "eos_token_id": Read(absent=None),
        "pad_token_id": Read(absent=None),
    },
    supported={"type": ("LlamaConfig", "Qwen2Config"), "quant_config": (), "quantization_config": (), "pet_config": ()},
    known=f"theta scaling_factor ffn_dim_multiplier attn_proj_has_bias ranks_cutting_qkv {HARMLESS} {NEVER_READ}",
)
