"""What Paddle's Llama, Qwen2 and ERNIE share: transformers' names under another prefix, stored as [in, out]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import window_for
from porting.reference import Params, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import Cut, Derived, Facts, Fused, Read, Rule, TensorShapes, Transposed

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


def lies_turned(shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """torch stores the last matrix of an MLP as [hidden, inner]."""
    for name, shape in shapes.items():
        if name.endswith(".layers.0.mlp.down_proj.weight") and len(shape) == 2:
            hidden = shapes.get(name.replace("mlp.down_proj", "input_layernorm"))
            return shape[1:] == hidden != shape[:1]
    return False


TURNED = TensorShapes("paddle", lies_turned)


def family(facts: Facts) -> str:
    """`llama`, `qwen2`, `ernie4_5` and so on."""
    if facts.framework != "paddle":
        return ""
    return str(
        facts.settings.get("model_type")
        or next(iter(facts.names("{model}.embed_tokens", LAYER + "{rest}")), "").split(".")[0]
    )


def rank_count(facts: Facts) -> int | None:
    if "num_attention_heads" not in {*facts.settings, *facts.given}:
        return None
    return to.heads(facts) * facts["head_dim"] // facts.shape(LAYER + "self_attn.o_proj.weight")[0]


# What the references share, after PaddleNLP's modeling.py. Every matrix is stored as [in, out].


def theta_of(params: Params) -> float:
    return params.get("rope_parameters", {}).get("rope_theta") or params.get("rope_theta", 1e4)


def head_size_of(params: Params) -> int:
    return params.setting("head_dim") or params.setting("hidden_size") // params.setting("num_attention_heads")


def feed_forward(module: Weights, x: Tensor) -> Tensor:
    hidden = []
    for rank in module.ranks:
        if rank.has("gate_proj"):
            gate, up = rank.linear(x, "gate_proj", turned=True), rank.linear(x, "up_proj", turned=True)
        else:
            gate, up = rank.linear(x, "gate_up_fused_proj", "up_gate_proj", turned=True).chunk(2, -1)
        hidden.append(swiglu(gate, up))
    return module.row_parallel(torch.cat(hidden, -1), "down_proj", turned=True)


@dataclass(frozen=True)
class Decoder:
    params: Params
    rotate: Callable[[Tensor], Tensor]
    mlp: Callable[[Weights, Tensor], Tensor] = feed_forward
    stacks_qkv: bool = False
    """Each rank's fused matrix has all its queries first, and does not go key/value head by key/value head."""

    def projections(self, module: Weights, x: Tensor) -> list[Tensor]:
        heads = self.params.setting("num_attention_heads")
        kv_heads = self.params.setting("num_key_value_heads", absent=heads)
        if module.has("qkv_proj"):
            groups = 1 if self.stacks_qkv else kv_heads // len(module.ranks)
            fused = [rank.linear(x, "qkv_proj", turned=True) for rank in module.ranks]
            by_rank = [split_fused(outputs, (heads, kv_heads, kv_heads), groups) for outputs in fused]
            return [torch.cat(part, -1) for part in zip(*by_rank)]
        is_whole = module.lazy("k_proj").shape[1] == kv_heads * head_size_of(self.params)
        project = module.linear if is_whole else module.column_parallel  # heads that the ranks do not divide stay whole
        q = module.column_parallel(x, "q_proj", turned=True)
        return [q, project(x, "k_proj", turned=True), project(x, "v_proj", turned=True)]

    def self_attention(self, module: Weights, x: Tensor, window: int | None) -> Tensor:
        q, k, v = (split_heads(part, head_size_of(self.params)) for part in self.projections(module, x))
        return module.row_parallel(attention(self.rotate(q), self.rotate(k), v, window=window), "o_proj", turned=True)

    def head(self, model: Weights, body: Weights, x: Tensor) -> Tensor:
        """A tied head is stored as the embedding is."""
        is_tied = (self.params.recorded or self.params.given).get("tie_word_embeddings")
        module, name = (model, "lm_head") if model.has("lm_head") else (body, "embed_tokens")
        turned = name == "lm_head" and not is_tied
        is_whole = module.lazy(name).shape[1 if turned else 0] == self.params.setting("vocab_size")
        return module.linear(x, name, turned=turned) if is_whole else module.column_parallel(x, name, turned=turned)

    def logits(self, model: Weights, body: Weights, ids: Tensor) -> Tensor:
        eps = self.params.setting("rms_norm_eps", absent=1e-6)
        model.expect(rms_norm_eps=eps)
        window = window_for(model, self.params)
        is_whole = body.lazy("embed_tokens").shape[0] == self.params.setting("vocab_size")
        x = body.lookup(ids, "embed_tokens") if is_whole else body.lookup_in_rows(ids, "embed_tokens")
        model.note("embedding", x)
        for layer in body.layers("layers"):
            normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
            x = x + layer.note("attention", self.self_attention(layer.at("self_attn"), normed, window))
            normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
            x = x + layer.note("mlp", self.mlp(layer.at("mlp"), normed))
        return self.head(model, body, rms_norm(x, body.tensor("norm"), eps))
