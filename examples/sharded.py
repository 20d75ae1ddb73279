import torch

from porting.reference import Rope, attention, plain_frequencies, rms_norm, split_fused, split_heads, swiglu
from porting.rules import COLUMNS, ROWS, Cut, Dialect, Fused, RankFiles, Read, Rows, Rule

LAYER, TO = "layers.{n}.", "model.layers.{n}."
Q_K_V = tuple(f"{TO}self_attn.{part}_proj" for part in "qkv")
GATE_UP = (TO + "mlp.gate_proj", TO + "mlp.up_proj")
BY_GROUP = Fused(
    parts=lambda facts: (facts["num_attention_heads"], facts["num_key_value_heads"], facts["num_key_value_heads"]),
    groups=lambda facts: facts["num_key_value_heads"],
)


def forward(model, batch, args):
    heads, groups, eps = args["num_attention_heads"], args["num_query_groups"], args["norm_epsilon"]
    head_size = args["hidden_size"] // heads
    rope = Rope.at(batch["position_ids"], plain_frequencies(head_size, args["rotary_base"]))
    x = model.lookup_in_rows(batch["input_ids"], "embedding.word_embeddings")
    for layer in model.layers("layers"):
        normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
        fused = layer.column_parallel(normed, "self_attention.linear_qkv")
        q, k, v = (split_heads(part, head_size) for part in split_fused(fused, (heads, groups, groups), groups))
        mixed = attention(rope.halves(q), rope.halves(k), v)
        x = x + layer.note("attention", layer.row_parallel(mixed, "self_attention.linear_proj"))
        normed = rms_norm(x, layer.tensor("pre_mlp_layernorm"), eps)
        hidden = [swiglu(*rank.linear(normed, "mlp.linear_fc1").chunk(2, -1)) for rank in layer.ranks]
        x = x + layer.note("mlp", layer.row_parallel(torch.cat(hidden, -1), "mlp.linear_fc2"))
    return model.column_parallel(rms_norm(x, model.tensor("final_layernorm"), eps), "output_layer")


SHARDED = Dialect(
    "sharded",
    Rule("embedding.word_embeddings", "model.embed_tokens", ranks=ROWS),
    Rule(LAYER + "input_layernorm", TO + "input_layernorm"),
    Rule(LAYER + "self_attention.linear_qkv", Q_K_V, ranks=ROWS, layout=BY_GROUP),
    Rule(LAYER + "self_attention.linear_proj", TO + "self_attn.o_proj", ranks=COLUMNS),
    Rule(LAYER + "pre_mlp_layernorm", TO + "post_attention_layernorm"),
    Rule(LAYER + "mlp.linear_fc1", GATE_UP, ranks=Cut(0, parts=(1, 1)), layout=Fused((1, 1))),
    Rule(LAYER + "mlp.linear_fc2", TO + "mlp.down_proj", ranks=COLUMNS),
    Rule("final_layernorm", "model.norm"),
    Rule("output_layer", "lm_head", ranks=ROWS),
    known_by=[RankFiles("my trainer", "rank_{}.pt", holds="embedding.word_embeddings")],
    architecture="LlamaForCausalLM",
    reference=forward,
    config={
        "vocab_size": Rows("output_layer"),
        "hidden_size": Read(),
        "intermediate_size": Read("ffn_hidden_size"),
        "num_hidden_layers": Read("num_layers"),
        "num_attention_heads": Read(),
        "num_key_value_heads": Read("num_query_groups"),
        "rms_norm_eps": Read("norm_epsilon"),
        "rope_theta": Read("rotary_base", convert=float),
        "tie_word_embeddings": False,
    },
)
