"""CodeGeeX2 and 4, and other models in ChatGLM's layout, as transformers' own GLM."""

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import Assumed, Choice, Derived, Dialect, Drop, Facts, Fused, Only, Read, Rule, Tokens

LAYER = "transformer.encoder.layers.{n}."
GLM_4_VOCABULARY = 151552


def ratio(facts: Facts) -> float:
    return facts.settings.get("rope_ratio") or 1


def known_meaning(facts: Facts) -> str | Assumed | None:
    if ratio(facts) == 1 or "rope_theta" in facts.given:
        return "base"
    if "rope_scaling" in facts.given:
        return "positions"
    if facts["vocab_size"] == GLM_4_VOCABULARY:
        return Assumed("base", "the vocabulary has GLM-4's size")
    return None


def multi_query(facts: Facts) -> bool:
    return bool(facts.settings.get("multi_query_attention"))


def has_roles(facts: Facts) -> bool | Assumed:
    """ChatGLM2 and 3 have the same config, and only 3's tokenizer has the roles, in its code."""
    if code := facts.text("tokenization_chatglm.py"):
        return "<|observation|>" in code
    said = f"{facts.text('tokenizer_config.json')} {facts.settings.get('_name_or_path')}".lower()
    if "chatglm3" in said or "<|assistant|>" in said:
        return True
    if "chatglm2" in said or "codegeex2" in said or "interleaved_qkv" in facts.settings:
        return False
    return Assumed(True, "ChatGLM3 cannot chat without its role tokens, and they do ChatGLM2 no harm")


def tokens(facts: Facts) -> Tokens:
    """As added tokens, ChatGLM2's `sop` and `eop` would be cut out of words such as "people"."""
    appended: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    if facts["vocab_size"] != GLM_4_VOCABULARY:
        appended = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>")
        if facts["role_tokens"]:
            appended += ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
            stops = ("<|user|>", "<|observation|>")
    renamed = {"sop": "<sop>", "eop": "<eop>"}
    return Tokens(appended, renamed, prefix=("[gMASK]", "<sop>"), pad_with_unknown=True, stops=stops)


# The reference, after modeling_chatglm.py.


def self_attention(module: Weights, x: Tensor, positions: Tensor, params: Params) -> Tensor:
    heads = params.setting("num_attention_heads")
    fused = module.linear(x, "query_key_value")
    if params.get("multi_query_attention"):
        kv_heads = params.setting("num_key_value_heads", "multi_query_group_num")
        parts = split_fused(fused, (heads, kv_heads, kv_heads))
    else:
        parts = split_fused(fused, (1, 1, 1), groups=heads)
    head_size = parts[0].shape[-1] // heads
    q, k, v = (split_heads(part, head_size) for part in parts)
    stretch = params.get("rope_ratio") or 1
    if params.given.get("rope_ratio_scales") == "positions":
        rope = rope_for(params, positions, head_size // 2, 1e4, {"rope_type": "linear", "factor": stretch})
    else:
        rope = rope_for(params, positions, head_size // 2, 1e4 * stretch)
    return module.linear(attention(rope.pairs(q), rope.pairs(k), v), "dense")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    body = model.at("transformer")
    eps = params.setting("rms_norm_eps", "layernorm_epsilon", absent=1e-5)
    model.expect(rms_norm_eps=eps)
    x = model.note("embedding", body.lookup(batch["input_ids"], "embedding.word_embeddings"))
    for layer in body.layers("encoder.layers"):
        normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
        x = x + layer.note(
            "attention", self_attention(layer.at("self_attention"), normed, batch["position_ids"], params)
        )
        normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
        hidden = swiglu(*layer.linear(normed, "mlp.dense_h_to_4h").chunk(2, -1))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.dense_4h_to_h"))
    return body.linear(rms_norm(x, body.tensor("encoder.final_layernorm"), eps), "output_layer")


CHATGLM = Dialect(
    "chatglm",
    Rule("transformer.embedding.word_embeddings", to.EMBEDDING),
    Rule(LAYER + "input_layernorm", to.INPUT_NORM),
    Rule(LAYER + "self_attention.query_key_value", (to.Q, to.K, to.V), layout=Only(multi_query, Fused(to.qkv), Fused(to.qkv, groups=to.heads))),
    Rule(LAYER + "self_attention.dense", to.OUT),
    Rule(LAYER + "post_attention_layernorm", to.MLP_NORM),
    Rule(LAYER + "mlp.dense_h_to_4h", to.LAYER + "mlp.gate_up_proj"),
    Rule(LAYER + "mlp.dense_4h_to_h", to.DOWN),
    Rule("transformer.encoder.final_layernorm", to.NORM),
    Rule("transformer.output_layer", to.HEAD),
    Drop("transformer.rotary_pos_emb.inv_freq", "computed from the config", buffer=True),
    about="CodeGeeX2, CodeGeeX4 and other models in ChatGLM's layout",
    architecture="GlmForCausalLM",
    own_config=lambda config: "padded_vocab_size" in config,
    tokens=tokens,
    reference=forward,
    facts={
        "rope_ratio_scales": Choice(["positions", "base"], "ChatGLM2 and later releases read rope_ratio differently", known_meaning),
        "role_tokens": Derived(has_roles, "the tokenizer's code or name"),
    },
    config={
        "vocab_size": Read("padded_vocab_size"),
        "hidden_size": Read(),
        "intermediate_size": Read("ffn_hidden_size"),
        "num_hidden_layers": Read("num_layers"),
        "num_attention_heads": Read(),
        "num_key_value_heads": Derived(lambda f: f.settings["multi_query_group_num"] if multi_query(f) else to.heads(f), "multi_query_group_num"),
        "head_dim": Read("kv_channels"),
        "hidden_act": "silu",
        "attention_bias": Read("add_qkv_bias", False),
        "rms_norm_eps": Read("layernorm_epsilon", 1e-5),
        "rope_theta": Derived(lambda f: 1e4 * (ratio(f) if f["rope_ratio_scales"] == "base" else 1), "rope_ratio"),
        "rope_scaling": Derived(lambda f: to.linear_scaling(ratio(f) if f["rope_ratio_scales"] == "positions" else 1), "rope_ratio"),
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": Read("seq_length"),
        "tie_word_embeddings": False,
        "eos_token_id": Read(absent=None),
        "pad_token_id": Read(absent=None),
    },
    supported={
        **dict.fromkeys(("add_bias_linear", "apply_residual_connection_post_layernorm", "pre_seq_len", "quantization_bit"), ()),
        "rmsnorm": (True,),
        "post_layer_norm": (True,),
    },
    known="""
        multi_query_attention multi_query_group_num rope_ratio
        apply_query_key_layer_scaling original_rope interleaved_qkv rotary_percent tie_word_embeddings
    """,
)  # fmt: skip
