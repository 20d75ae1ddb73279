"""GPT-NeoX and Pythia, from the GPT-NeoX trainer."""

from typing import Any

import torch
from torch import Tensor

from model_maps.positions import rope_for
from porting.reference import Batch, Params, Rope, Weights, activation, attention, layer_norm, split_fused, split_heads
from porting.rules import COLUMNS, ROWS, SUMMED, Derived, Dialect, Drop, Facts, Read, Rows, Rule, Unsupported

LAYER, TO = "sequential.{n}.", "gpt_neox.layers.{n-2}."
UP, DOWN = ((LAYER + "mlp.dense_h_to_4h", LAYER + "mlp.linear1"), (LAYER + "mlp.dense_4h_to_h", LAYER + "mlp.linear2"))


def is_parallel(facts: Facts) -> bool:
    """Each rank then adds its own bias before the ranks' outputs are summed."""
    return facts["use_parallel_residual"]


def rotary_share(facts: Facts) -> Any:
    if "partial_rotary_factor" in facts.given:  # in a config from transformers 5
        return facts["partial_rotary_factor"]
    if facts.recorded and facts.settings.get("pos_emb") != "rotary":
        raise Unsupported("pos_emb", facts.settings.get("pos_emb", "learned"), "is not RoPE")
    return Read("rotary_pct", 1.0)


def rotary_base(facts: Facts) -> Any:
    return facts["rope_theta"] if "rope_theta" in facts.given else Read("rotary_emb_base", 1e4, float)


def rope_parameters(facts: Facts) -> dict[str, Any]:
    return {
        "rope_type": "default",
        "rope_theta": facts["rotary_emb_base"],
        "partial_rotary_factor": facts["rotary_pct"],
    }


def has_plain_attention(facts: Facts) -> bool:
    return all(kind in ("global", "flash") for kinds, _ in facts.settings["attention_config"] for kind in kinds)


# The reference, after GPT-NeoX's ParallelTransformerLayer.


def projected(module: Weights, by_rank: list[Tensor], names: tuple[str, ...], each_adds_its_bias: bool) -> Tensor:
    if each_adds_its_bias:
        return torch.stack([rank.linear(x, *names) for rank, x in zip(module.ranks, by_rank)]).sum(0)
    return module.row_parallel(torch.cat(by_rank, -1), *names)


def self_attention(module: Weights, x: Tensor, rope: Rope, head_size: int, parallel: bool) -> Tensor:
    mixed = []
    for rank in module.ranks:
        fused = rank.linear(x, "query_key_value")
        parts = split_fused(fused, (1, 1, 1), groups=fused.shape[-1] // (3 * head_size))
        q, k, v = (split_heads(part, head_size) for part in parts)
        mixed.append(attention(rope.halves(q), rope.halves(k), v))
    return projected(module, mixed, ("dense",), parallel)


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    eps = params.setting("layer_norm_eps", "layernorm_epsilon", absent=1e-5)
    parallel = params.setting("use_parallel_residual", "gpt_j_residual", absent=False)
    gelu = params.given.get("hidden_act") or ("gelu_new" if params.get("bias_gelu_fusion") else "gelu")
    depth = params.setting("num_hidden_layers", "num_layers")
    model.expect(layer_norm_eps=eps)

    def normed(module: Weights, x: Tensor, name: str) -> Tensor:
        return layer_norm(x, module.tensor(name), module.bias(name), eps)

    x = model.note("embedding", model.lookup_in_rows(batch["input_ids"], "sequential.0.word_embeddings"))
    head_size = x.shape[-1] // params.setting("num_attention_heads")
    share = params.given.get("rotary_pct") or params.setting("partial_rotary_factor", "rotary_pct", absent=1)
    rope = rope_for(
        params, batch["position_ids"], int(head_size * share), params.setting("rotary_emb_base", absent=1e4)
    )
    for number in range(depth):
        layer = model.at(f"sequential.{number + 2}", number=number)
        attended = self_attention(layer.at("attention"), normed(layer, x, "input_layernorm"), rope, head_size, parallel)
        layer.note("attention", attended)
        inputs, mlp = normed(layer, x if parallel else x + attended, "post_attention_layernorm"), layer.at("mlp")
        hidden = [activation(gelu, rank.linear(inputs, "dense_h_to_4h", "linear1")) for rank in mlp.ranks]
        x = x + attended + layer.note("mlp", projected(mlp, hidden, ("dense_4h_to_h", "linear2"), parallel))
    x = normed(model.at(f"sequential.{depth + 3}"), x, "norm")
    return model.column_parallel(x, f"sequential.{depth + 4}.final_linear", "sequential.0.word_embeddings")


NEOX = Dialect(
    "neox",
    Rule("sequential.0.word_embeddings", "gpt_neox.embed_in", ROWS),
    Rule(LAYER + "input_layernorm", TO + "input_layernorm"),
    Rule(LAYER + "attention.query_key_value", TO + "attention.query_key_value", ROWS),
    Rule(LAYER + "attention.dense.bias", TO + "attention.dense.bias", SUMMED, when=is_parallel),
    Rule(LAYER + "attention.dense", TO + "attention.dense", COLUMNS),
    Rule(LAYER + "post_attention_layernorm", TO + "post_attention_layernorm"),
    Rule(UP, TO + "mlp.dense_h_to_4h", ROWS),
    Rule(tuple(name + ".bias" for name in DOWN), TO + "mlp.dense_4h_to_h.bias", SUMMED, when=is_parallel),
    Rule(DOWN, TO + "mlp.dense_4h_to_h", COLUMNS),
    Rule(LAYER + "norm", "gpt_neox.final_layer_norm"),
    Rule(LAYER + "final_linear", "embed_out", ROWS),
    Drop(LAYER + "attention.rotary_emb.inv_freq", "computed from the config", buffer=True),
    about="GPT-NeoX and Pythia from their own trainer",
    recognises=lambda facts: facts.framework == "neox",
    architecture="GPTNeoXForCausalLM",
    reference=forward,
    facts={"rotary_pct": Derived(rotary_share), "rotary_emb_base": Derived(rotary_base)},
    config={
        "vocab_size": Rows("sequential.0.word_embeddings"),
        "hidden_size": Read(),
        "intermediate_size": Derived(lambda facts: facts.shape(*(name + ".weight" for name in UP))[0], "the tensors"),
        "num_hidden_layers": Read("num_layers"),
        "num_attention_heads": Read(),
        "hidden_act": Read("bias_gelu_fusion", "gelu", lambda is_fused: "gelu_new" if is_fused else "gelu"),
        "layer_norm_eps": Read("layernorm_epsilon", 1e-5),
        "rope_parameters": Derived(rope_parameters, "rotary_pct and rotary_emb_base"),
        "max_position_embeddings": Read(),
        "use_parallel_residual": Read("gpt_j_residual", False),
        "attention_bias": Derived(lambda facts: facts.has(LAYER + "attention.dense.bias"), "the tensors"),
        "tie_word_embeddings": Read("no_weight_tying", True, lambda untied: not untied),
    },
    supported={
        **dict.fromkeys(("gpt_j_tied", "use_mup", "use_qk_layernorm", "sliding_window_width", "soft_prompt_tuning"), ()),
        "norm": ("layernorm",),
        "activation": ("gelu",),
        "num_kv_heads": lambda facts: facts.settings["num_kv_heads"] == facts["num_attention_heads"],
        "moe_num_experts": (1,),
        "attention_config": has_plain_attention,
    },
    known="pos_emb rotary_pct rotary_emb_base apply_query_key_layer_scaling use_bias_in_* rms_norm_epsilon min_scale",
)  # fmt: skip
