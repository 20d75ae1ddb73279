"""CodeGeeX-13B. transformers has no class for it, so `modeling_codegeex.py` goes into the output."""

from typing import Any

import torch
from torch import Tensor

from porting.reference import Batch, Params, Weights, activation, attention, layer_norm
from porting.rules import (
    COLUMNS, ROWS, ArrayFiles, Assumed, Choice, Cut, Derived, Dialect, Drop, Facts, Fused, RankFiles, Read, Rows, Rule,
    Tokens, Transposed,
)  # fmt: skip

LAYER, TOP = "model.layers.{n}.", "model.top_query_layer."
RELEASED_WIDTH, RELEASED_HEADS = 5120, 40
# The original code replaces runs of 2 to 10 spaces by these tokens before it encodes.
TOKENS = Tokens(
    appended=tuple(f"<|extratoken_{number}|>" for number in range(1, 144)),
    renamed={f"<|extratoken_{8 + spaces}|>": " " * spaces for spaces in range(2, 11)},
)


def projections_in(layer: str) -> tuple[str, ...]:
    return tuple(f"{layer}self_attn.{part}_proj" for part in "qkv")


def torch_block(source: str, to: str) -> list[Rule]:
    q, k, v = projections_in(to)
    return [
        Rule(source + "input_layernorm", to + "input_layernorm"),
        Rule(source + "attention.query", q, ROWS),
        Rule(source + "attention.key", k, ROWS),
        Rule(source + "attention.value", v, ROWS),
        Rule(source + "attention.dense", to + "self_attn.o_proj", COLUMNS),
        Rule(source + "post_attention_layernorm", to + "post_attention_layernorm"),
        Rule(source + "mlp.dense_h_to_4h", to + "mlp.up_proj", ROWS),
        Rule(source + "mlp.dense_4h_to_h", to + "mlp.down_proj", COLUMNS),
    ]


def mindspore_norm(source: str, to: str) -> list[Rule]:
    return [Rule(source + ".gamma", to + ".weight"), Rule(source + ".beta", to + ".bias")]


def mindspore_block(source: str, to: str) -> list[Rule]:
    return [
        *mindspore_norm(source + "layernorm1", to + "input_layernorm"),
        Rule(source + "attention.dense1", to + "self_attn.q_proj"),
        Rule(source + "attention.dense2", to + "self_attn.k_proj"),
        Rule(source + "attention.dense3", to + "self_attn.v_proj"),
        Rule(source + "attention.projection", to + "self_attn.o_proj", layout=Transposed()),
        *mindspore_norm(source + "layernorm2", to + "post_attention_layernorm"),
        Rule(source + "output.mapping", to + "mlp.up_proj", layout=Transposed()),
        Rule(source + "output.projection", to + "mlp.down_proj", layout=Transposed()),
    ]


def head_counts(facts: Facts) -> list[int]:
    width = facts["hidden_size"]
    sizes = range(32, 257, 8) if width >= 256 else range(2, width + 1)
    return [width // size for size in sizes if width % size == 0]


def known_heads(facts: Facts) -> Read | Assumed | None:
    if facts.settings.get("num_attention_heads"):
        return Read()
    if facts["hidden_size"] == RELEASED_WIDTH:
        return Assumed(RELEASED_HEADS, "the released model has this width")
    return None


def config(words: str, positions: str, layer: str) -> dict[str, Any]:
    return {
        "vocab_size": Rows(words),
        "hidden_size": Rows(words, axis=1),
        "max_position_embeddings": Rows(positions),
        "num_hidden_layers": Derived(lambda facts: facts.count(layer + "{rest}") + 1, "the layers, with the top one"),
        "num_attention_heads": Choice(head_counts, "the files do not record the number of heads", known_heads),
        "layer_norm_eps": Read("layernorm_epsilon", Assumed(1e-5, "the released model's")),
        "tie_word_embeddings": True,
    }


# The reference, after codegeex_model.py and pangu_alpha.py. Each pair of names has the torch one first.


def norm(module: Weights, x: Tensor, name: str, mindspore_name: str, params: Params) -> Tensor:
    gain = module.tensor(name, f"{mindspore_name}.gamma")
    bias = module.tensor(f"{name}.bias", f"{mindspore_name}.beta")
    eps = params.setting("layer_norm_eps", "layernorm_epsilon", absent=1e-5)
    module.expect(layer_norm_eps=eps)
    return layer_norm(x, gain, bias, eps)


def projections(rank: Weights, x: Tensor, queries: Tensor) -> list[Tensor]:
    if rank.has("query_key_value"):
        return list(rank.linear(x, "query_key_value").chunk(3, -1))
    q = rank.linear(queries, "query", "dense1")
    if rank.has("key_value"):
        return [q, *rank.linear(x, "key_value").chunk(2, -1)]
    return [q, rank.linear(x, "key", "dense2"), rank.linear(x, "value", "dense3")]


def block(layer: Weights, x: Tensor, params: Params, top_queries: Tensor | None = None) -> Tensor:
    turned = layer.has("output.mapping")  # MindSpore's own layers store [in, out]
    module = layer.at("attention")
    normed = norm(layer, x, "input_layernorm", "layernorm1", params)
    own_heads = params.setting("num_attention_heads") // len(module.ranks)
    mixed = []
    for rank in module.ranks:
        parts = projections(rank, normed, normed if top_queries is None else top_queries)
        q, k, v = (part.unflatten(-1, (own_heads, -1)) for part in parts)
        mixed.append(attention(q, k, v))
    x = x + layer.note("attention", module.row_parallel(torch.cat(mixed, -1), "dense", "projection", turned=turned))
    normed = norm(layer, x, "post_attention_layernorm", "layernorm2", params)
    hidden = activation(
        "quick_gelu", layer.column_parallel(normed, "mlp.dense_h_to_4h", "output.mapping", turned=turned)
    )
    return x + layer.note("mlp", layer.row_parallel(hidden, "mlp.dense_4h_to_h", "output.projection", turned=turned))


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    words = ("embedding.word_embeddings", "backbone.embedding.word_embedding.embedding_table")
    places = ("embedding.position_embeddings", "backbone.embedding.position_embedding.embedding_table")
    queries = ("topQueryEmbedding.top_query_embeddings", "backbone.top_query_embedding.embedding_table")
    ids, positions = batch["input_ids"], batch["position_ids"]
    body = model.at("transformer", "backbone")
    x = model.note("embedding", model.lookup_in_rows(ids, *words) + model.lookup(positions, *places))
    layers = body.layers("layers", "blocks")
    for layer in layers:
        x = block(layer, x, params)
    top_layer = body.at("topQueryLayer", "top_query_layer", number=len(layers))
    top_queries = model.lookup_in_rows(positions, *queries)
    if params.given.get("norm_after_top_layer"):
        x = norm(body, block(top_layer, x, params, top_queries), "final_layernorm", "layernorm", params)
    else:
        x = block(top_layer, norm(body, x, "final_layernorm", "layernorm", params), params, top_queries)
    return model.column_parallel(x, *words)


SHARED: dict[str, Any] = {
    "architecture": "CodeGeeXForCausalLM",
    "code": "model_maps.codegeex.modeling_codegeex",
    "tokens": TOKENS,
    "reference": forward,
    "supported": {"apply_residual_connection_post_layernorm": (), "compress": ()},
    # The model's code reads none of the last three.
    "known": """
        num_attention_heads ffn_hidden_size kv_channels max_position_embeddings reset_position_ids reset_attention_mask
        scattered_embeddings biencoder_* retriever_* scale_embeddings openai_gelu apply_query_key_layer_scaling
    """,
}

CODEGEEX = Dialect(
    "codegeex",
    Rule("embedding.word_embeddings", "model.embed_tokens", ROWS),
    Rule("embedding.position_embeddings", "model.embed_positions"),
    Rule("topQueryEmbedding.top_query_embeddings", "model.embed_top_queries", ROWS),
    torch_block("transformer.layers.{n}.", LAYER),
    Rule(
        "transformer.layers.{n}.attention.query_key_value",
        projections_in(LAYER),
        Cut(0, parts=(1, 1, 1)),
        Fused((1, 1, 1)),
    ),
    Rule("transformer.final_layernorm", "model.norm"),
    torch_block("transformer.topQueryLayer.", TOP),
    Rule("transformer.topQueryLayer.attention.key_value", projections_in(TOP)[1:], Cut(0, parts=(1, 1)), Fused((1, 1))),
    about="CodeGeeX-13B in its torch layout, fused or not",
    known_by=[RankFiles("CodeGeeX", "mp_rank_{:02d}_model_states.pt", holds="topQueryEmbedding.{rest}")],
    rank_count=lambda facts: facts.shape("transformer.final_layernorm")[0] // facts.shape("{rest}.attention.query")[0],
    config=config("embedding.word_embeddings", "embedding.position_embeddings", "transformer.layers.{n}."),
    **SHARED,
)

CODEGEEX_MINDSPORE = Dialect(
    "codegeex-mindspore",
    Rule("backbone.embedding.word_embedding.embedding_table", "model.embed_tokens.weight"),
    Rule("backbone.embedding.position_embedding.embedding_table", "model.embed_positions.weight"),
    Rule("backbone.top_query_embedding.embedding_table", "model.embed_top_queries.weight"),
    mindspore_block("backbone.blocks.{n}.", LAYER),
    mindspore_norm("backbone.layernorm", "model.norm"),
    mindspore_block("backbone.top_query_layer.", TOP),
    Drop(("{rest}.key_past", "{rest}.value_past"), "a cache of inference", buffer=True),
    about="CodeGeeX-13B under its original MindSpore names",
    known_by=[ArrayFiles("CodeGeeX", "backbone.{rest}")],
    config={
        **config(
            "{rest}.word_embedding.embedding_table", "{rest}.position_embedding.embedding_table", "backbone.blocks.{n}."
        ),
        "norm_after_top_layer": Choice([False, True], "pipeline training moves the last norm", first_is_default=True),
    },
    **SHARED,
)
