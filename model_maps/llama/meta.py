"""Llama, Mistral and Mixtral under Meta's names."""

from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import banded, rope_for, window_for
from porting.reference import Batch, Params, Rope, Weights, attention, rms_norm, split_heads, swiglu
from porting.rules import (
    COLUMNS, ROWS, Assumed, Cut, Derived, Dialect, Drop, Facts, Read, RopePairs, Rows, Rule, Unsupported,
)  # fmt: skip

LAYER = "layers.{n}."
KV_ROWS = Cut(0, whole=to.kv_rows)  # with more ranks than key/value heads, neighbours hold the same head
LAYER_FREQUENCIES = LAYER + "attention.inner_attention.rope.freqs"
LLAMA_3_2 = {(2048, 16), (3072, 28)}
LLAMA_1_ONLY = {(6656, 60), (8192, 80)}


def windows(facts: Facts) -> list[int | None]:
    """The layers take these in turn."""
    window = facts.settings.get("sliding_window") or facts.settings.get("_sliding_window")
    return window if isinstance(window, list) else [window]


def layer_types(facts: Facts) -> list[str]:
    in_turn = islice(cycle(windows(facts)), facts["num_hidden_layers"])
    return ["sliding_attention" if window else "full_attention" for window in in_turn]


def architecture(facts: Facts) -> str:
    if facts.has(LAYER + "feed_forward.gate"):
        return "MixtralForCausalLM"
    if len(set(windows(facts))) > 1:
        return "MinistralForCausalLM"
    return "MistralForCausalLM" if {"hidden_dim", "head_dim"} <= facts.settings.keys() else "LlamaForCausalLM"


def cut_by_width(facts: Facts) -> bool:
    """Llama 1 and 2 cut the embedding's columns, Llama 3 its rows."""
    return facts.shape("tok_embeddings")[1] < facts.shape("norm")[0]


def rope_scaling(facts: Facts) -> Any:
    """Llama 3.2 1B and 3B need the factor 32, and only their size tells them from the others."""
    params = facts.settings
    if not params.get("use_scaled_rope"):
        return None
    high_freq_factor = params.get("rope_high_freq_factor", 4)
    if factor := params.get("rope_scaling_factor"):
        return to.llama3_scaling(factor, 1, high_freq_factor)
    factor = 32 if size(facts) in LLAMA_3_2 else 8
    return Assumed(to.llama3_scaling(factor, 1, high_freq_factor), "the factor of the release that has this size")


def size(facts: Facts) -> tuple[int, int]:
    return facts["hidden_size"], facts["num_hidden_layers"]


def usual_theta(facts: Facts) -> Assumed:
    """The first Mistral 7B, known by its window, used 10000; Mistral's code now uses a million."""
    theta = 1e4 if to.is_a("Llama")(facts) or facts["sliding_window"] == 4096 else 1e6
    return Assumed(theta, "that of the releases which do not record it")


def is_llama_1(facts: Facts) -> bool:
    """Its epsilon misleads: 65B has Llama 2's, and the first Llama 2 chat has Llama 1's. Llama 2 came in bfloat16."""
    if facts.has(LAYER_FREQUENCIES) or (size(facts) in LLAMA_1_ONLY and to.kv_heads(facts) == to.heads(facts)):
        return True
    dtype = facts.dtypes.get("output.weight")
    if facts.has("rope.freqs") and dtype in ("float16", "bfloat16"):
        return dtype == "float16" and to.kv_heads(facts) == to.heads(facts)
    return facts["rms_norm_eps"] == 1e-6


def llama_length(facts: Facts) -> int:
    if facts["rope_scaling"]:
        return 131072
    if facts["rope_theta"] == 1e4:
        return 2048 if is_llama_1(facts) else 4096
    return 16384 if facts["rope_theta"] == 1e6 else 8192  # Code Llama, or Llama 3


def mistral_length(facts: Facts) -> int:
    width = facts["hidden_size"]
    if to.is_a("Mixtral")(facts):
        return 65536 if width == 6144 else 32768
    is_nemo = facts["rope_theta"] == 1e6 and (width == 5120 or facts.settings.get("vocab_size") == 131072)
    is_large = width == 12288
    return 131072 if is_nemo or is_large else 32768


def context_length(facts: Facts) -> int:
    return llama_length(facts) if to.is_a("Llama")(facts) else mistral_length(facts)


def has_plain_experts(facts: Facts) -> bool:
    moe = facts.settings["moe"]
    return isinstance(moe, dict) and moe.keys() <= {"num_experts", "num_experts_per_tok"}


def one_window(window: Any) -> int | None:
    sizes = set(window if isinstance(window, list) else [window]) - {None}
    if len(sizes) > 1:
        raise Unsupported("sliding_window", window, "has several sizes, and transformers has one for all layers")
    return sizes.pop() if sizes else None


# The reference, after the model.py of llama-models and of mistral-inference.


def recorded_windows(params: Params) -> list[int | None]:
    window = params.get("sliding_window") or params.get("_sliding_window")
    return window if isinstance(window, list) else [window]


def layers_windows(model: Weights, params: Params, depth: int) -> list[int | None]:
    pattern = recorded_windows(params)
    window = window_for(model, params, max(filter(None, pattern), default=None))
    if len(set(pattern)) == 1:
        return [window] * depth
    kinds = ["sliding_attention" if pattern[n % len(pattern)] else "full_attention" for n in range(depth)]
    kinds = params.given.get("layer_types") or kinds
    model.expect(layer_types=kinds)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def rope_of(params: Params, positions: Tensor, head_size: int) -> Rope:
    is_later_mistral = params.get("hidden_dim") and recorded_windows(params) != [4096]
    theta = params.get("rope_theta", 1e6 if is_later_mistral else 1e4)
    scaling = None
    if params.get("use_scaled_rope"):
        is_small = (params["dim"], params["n_layers"]) in ((2048, 16), (3072, 28))
        factor = params.get("rope_scaling_factor", 32 if is_small else 8)
        scaling = banded(factor, high=params.get("rope_high_freq_factor", 4))
    return rope_for(params, positions, head_size, theta, scaling)


def self_attention(
    module: Weights, x: Tensor, rope: Rope, head_size: int, window: int | None, causal: bool = True
) -> Tensor:
    mixed = []
    for rank in module.ranks:
        q, k, v = (split_heads(rank.linear(x, name), head_size) for name in ("wq", "wk", "wv"))
        mixed.append(attention(rope.pairs(q), rope.pairs(k), v, window=window, causal=causal))
    return module.row_parallel(torch.cat(mixed, -1), "wo")


def feed_forward(module: Weights, x: Tensor) -> Tensor:
    return module.row_parallel(swiglu(module.column_parallel(x, "w1"), module.column_parallel(x, "w3")), "w2")


def mixture(module: Weights, x: Tensor, params: Params) -> Tensor:
    per_token = params.given.get("num_experts_per_tok") or params["moe"]["num_experts_per_tok"]
    experts = module.layers("experts")
    scores, chosen = torch.topk(module.linear(x, "gate"), per_token)
    return module.mix_experts(x, chosen, scores.softmax(-1), len(experts), lambda n, y: feed_forward(experts[n], y))


def embedded(model: Weights, ids: Tensor) -> Tensor:
    if model.lazy("tok_embeddings").shape[1] < model.lazy("norm").shape[0]:
        return model.lookup_in_columns(ids, "tok_embeddings")
    return model.lookup_in_rows(ids, "tok_embeddings")


def decoded(model: Weights, x: Tensor, positions: Tensor, params: Params) -> Tensor:
    eps = params.setting("rms_norm_eps", "norm_eps")
    head_size = params.setting("head_dim") or x.shape[-1] // params.setting("num_attention_heads", "n_heads")
    rope = rope_of(params, positions, head_size)
    layers = model.layers("layers")
    model.expect(rms_norm_eps=eps)
    model.note("embedding", x)
    for layer, window in zip(layers, layers_windows(model, params, len(layers))):
        normed = rms_norm(x, layer.tensor("attention_norm"), eps)
        x = x + layer.note("attention", self_attention(layer.at("attention"), normed, rope, head_size, window))
        normed = rms_norm(x, layer.tensor("ffn_norm"), eps)
        mlp = layer.at("feed_forward")
        x = x + layer.note("mlp", mixture(mlp, normed, params) if mlp.has("gate") else feed_forward(mlp, normed))
    return model.column_parallel(rms_norm(x, model.tensor("norm"), eps), "output", "tok_embeddings")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    return decoded(model, embedded(model, batch["input_ids"]), batch["position_ids"], params)


DENSE_RULES = [
    Rule("tok_embeddings", to.EMBEDDING, ROWS),
    Rule(LAYER + "attention_norm", to.INPUT_NORM),
    Rule(LAYER + "attention.wq", to.Q, ROWS, RopePairs()),
    Rule(LAYER + "attention.wk", to.K, KV_ROWS, RopePairs()),
    Rule(LAYER + "attention.wv", to.V, KV_ROWS),
    Rule(LAYER + "attention.wo", to.OUT, COLUMNS),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "feed_forward.w1", to.GATE, ROWS),
    Rule(LAYER + "feed_forward.w3", to.UP, ROWS),
    Rule(LAYER + "feed_forward.w2", to.DOWN, COLUMNS),
    Rule("norm", to.NORM),
    Rule("output", to.HEAD, ROWS),
    Drop(("rope.freqs", LAYER_FREQUENCIES), "computed from the config", buffer=True),
]
EXPERT_RULES = [
    Rule(LAYER + "feed_forward.gate", to.MIXTRAL_ROUTER),
    Rule(LAYER + "feed_forward.experts.{e}.{matrix}", to.MIXTRAL_EXPERT + "{matrix}"),
]
META = Dialect(
    "meta",
    Rule("tok_embeddings", to.EMBEDDING, COLUMNS, when=cut_by_width),
    DENSE_RULES,
    EXPERT_RULES,
    about="Llama 1 to 3.3, Mistral, Ministral and Mixtral under Meta's names",
    architecture=Derived(architecture),
    reference=forward,
    rank_count=lambda facts: to.heads(facts) * facts["head_dim"] // facts.shape(LAYER + "attention.wq")[0],
    config={
        "vocab_size": Rows("tok_embeddings"),
        "hidden_size": Read("dim", absent=Rows("norm")),
        "intermediate_size": Derived(
            lambda facts: facts.shape(LAYER + "feed_forward.w1", "{rest}.experts.0.w1")[0], "the shape of w1"
        ),
        "num_hidden_layers": Read("n_layers", absent=Derived(lambda facts: facts.count(LAYER + "ffn_norm"))),
        "num_attention_heads": Read("n_heads"),
        "num_key_value_heads": Read("n_kv_heads", absent=to.heads),
        "head_dim": Read(absent=to.EVEN_HEADS),
        "hidden_act": "silu",
        "rms_norm_eps": Read("norm_eps"),
        "rope_theta": Read(absent=usual_theta, convert=float),
        "rope_scaling": Derived(rope_scaling, "use_scaled_rope"),
        "max_position_embeddings": Read(
            ("max_position_embeddings", "max_seq_len"), Assumed(context_length, "the release that the settings suggest")
        ),
        "sliding_window": Read(
            ("sliding_window", "_sliding_window"), None, one_window, when=to.is_a("Mistral", "Mixtral", "Ministral")
        ),
        "layer_types": Derived(layer_types, "sliding_window", when=to.is_a("Ministral")),
        "num_local_experts": Read("moe", convert=lambda moe: moe["num_experts"], when=to.is_a("Mixtral")),
        "num_experts_per_tok": Read("moe", convert=lambda moe: moe["num_experts_per_tok"], when=to.is_a("Mixtral")),
        "tie_word_embeddings": Derived(
            lambda facts: facts.has("output") or bool(facts.settings.get("tied_embeddings"))
        ),
    },
    supported={
        **dict.fromkeys(("moe_args", "quantization_args", "quantization", "lora_args", "vision_encoder"), ()),
        **dict.fromkeys(("yarn", "llama_4_scaling", "use_qk_norm", "nope_layer_interval", "attention_chunk_size"), ()),
        "vision_chunk_size": (-1,),
        "vision_num_cross_attention_layers": (-1,),
        "moe": has_plain_experts,
    },
    known="ffn_dim_multiplier use_scaled_rope rope_scaling_factor rope_high_freq_factor tied_embeddings",
)
