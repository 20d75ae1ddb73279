"""Llama and Qwen from torchtitan, which has Meta's names, may fuse them, and records no settings."""

from typing import Any

from torch import Tensor

from model_maps import decoder as to
from model_maps.positions import banded, rope_for, window_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_fused, split_heads, swiglu
from porting.rules import Choice, Derived, Dialect, Drop, Facts, Fused, Only, Read, RopePairs, Rows, Rule

LAYER = "layers.{n}."
OWN, WRAPPED = LAYER + "attention.", LAYER + "attention.qkv_linear."
PAIRS = Only(lambda facts: facts["rope_order"] == "pairs", RopePairs())


def gate_and_up(tensors: list[Any], facts: Facts) -> list[Any]:
    return [tensors[0].select(0), tensors[0].select(1)]


def known_scaling(facts: Facts) -> str | None:
    is_doubtful = to.is_a("Llama")(facts) and not facts["configured_rope_scaling"] and "rope_scaling" not in facts.given
    return None if is_doubtful else "as_configured"


def rope_scaling(facts: Facts) -> Any:
    return to.llama3_scaling(8) if facts["trained_rope"] == "llama3.1" else facts["configured_rope_scaling"]


# The reference, after torchtitan's model.py.


def self_attention(module: Weights, x: Tensor, positions: Tensor, params: Params, window: int | None) -> Tensor:
    heads, eps = params.setting("num_attention_heads"), params.setting("rms_norm_eps")
    kv_heads = params.setting("num_key_value_heads", absent=heads)
    if module.has("qkv_linear.wqkv"):
        parts = split_fused(module.linear(x, "qkv_linear.wqkv"), (heads, kv_heads, kv_heads), groups=kv_heads)
    else:
        parts = [module.linear(x, name, f"qkv_linear.{name}") for name in ("wq", "wk", "wv")]
    head_size = parts[0].shape[-1] // heads
    q, k, v = (split_heads(part, head_size) for part in parts)
    if module.has("q_norm"):
        q, k = rms_norm(q, module.tensor("q_norm"), eps), rms_norm(k, module.tensor("k_norm"), eps)
    is_scaled = params.given.get("trained_rope") == "llama3.1"
    scaling = banded(8) if is_scaled else params.given.get("configured_rope_scaling")
    rope = rope_for(params, positions, head_size, 1e4, scaling)
    rotate = rope.pairs if params.given["rope_order"] == "pairs" else rope.halves
    return module.linear(attention(rotate(q), rotate(k), v, window=window), "wo")


def feed_forward(module: Weights, x: Tensor) -> Tensor:
    if module.has("w13"):
        gate, up = (module.times(x, module.lazy("w13").select(half)) for half in (0, 1))
    else:
        gate, up = module.linear(x, "w1"), module.linear(x, "w3")
    return module.linear(swiglu(gate, up), "w2")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    eps, window = params.setting("rms_norm_eps"), window_for(model, params)
    x = model.note("embedding", model.lookup(batch["input_ids"], "tok_embeddings"))
    for layer in model.layers("layers"):
        normed = rms_norm(x, layer.tensor("attention_norm"), eps)
        x = x + layer.note(
            "attention", self_attention(layer.at("attention"), normed, batch["position_ids"], params, window)
        )
        x = x + layer.note("mlp", feed_forward(layer.at("feed_forward"), rms_norm(x, layer.tensor("ffn_norm"), eps)))
    return model.linear(rms_norm(x, model.tensor("norm"), eps), "output", "lm_head", "tok_embeddings")


TORCHTITAN = Dialect(
    "torchtitan",
    Rule("tok_embeddings", to.EMBEDDING),
    Rule(LAYER + "attention_norm", to.INPUT_NORM),
    Rule((OWN + "wq", WRAPPED + "wq"), to.Q, layout=PAIRS),
    Rule((OWN + "wk", WRAPPED + "wk"), to.K, layout=PAIRS),
    Rule((OWN + "wv", WRAPPED + "wv"), to.V),
    Rule(WRAPPED + "wqkv", (to.Q, to.K, to.V), layout=(Fused(to.qkv, groups=to.kv_heads), PAIRS)),
    Rule(OWN + "q_norm", to.LAYER + "self_attn.q_norm", layout=PAIRS),
    Rule(OWN + "k_norm", to.LAYER + "self_attn.k_norm", layout=PAIRS),
    Rule(OWN + "wo", to.OUT),
    Rule(LAYER + "ffn_norm", to.MLP_NORM),
    Rule(LAYER + "feed_forward.w1", to.GATE),
    Rule(LAYER + "feed_forward.w3", to.UP),
    Rule(LAYER + "feed_forward.w13", (to.GATE, to.UP), layout=gate_and_up),
    Rule(LAYER + "feed_forward.w2", to.DOWN),
    Rule("norm", to.NORM),
    Rule(("output", "lm_head"), to.HEAD),
    Drop(("train_state.{rest}", "lr_scheduler.{rest}", "dataloader.{rest}"), "training state"),
    Drop(("freqs_cis", "rope_cache"), "computed from the config", buffer=True),
    about="Llama, Qwen2 and Qwen3 from torchtitan, fused or not",
    recognises=lambda facts: facts.framework == "fsdp" and facts.has("tok_embeddings") and facts.has(LAYER + "ffn_norm"),
    architecture=Derived(lambda facts: "Qwen3ForCausalLM" if facts.has(OWN + "q_norm") else "LlamaForCausalLM"),
    reference=forward,
    doubts={"rope_scaling": "configured_rope_scaling"},
    facts={
        "configured_rope_scaling": Read(absent=None),
        "trained_rope": Choice(
            ["llama3.1", "as_configured"],
            "torchtitan's Llama scales RoPE as Llama 3.1 does unless told otherwise, and the config has no scaling",
            known_scaling,
        ),
        "rope_order": Choice(
            lambda facts: ["pairs", "halves"] if to.is_a("Llama", "Mistral")(facts) else ["halves", "pairs"],
            "torchtitan's Llama rotates neighbouring rows, and its Qwen rotates halves",
            first_is_default=True,
        ),
    },
    config={
        "vocab_size": Rows("tok_embeddings"),
        "hidden_size": Rows("norm"),
        "intermediate_size": Rows(LAYER + "feed_forward.w2", 1),
        "num_hidden_layers": Derived(lambda facts: facts.count(LAYER + "ffn_norm"), "the tensors"),
        "num_attention_heads": Read(),
        "num_key_value_heads": Read(absent=Derived(to.heads)),
        "head_dim": Derived(lambda facts: facts.shape(OWN + "wo.weight")[1] // to.heads(facts), "the shape of wo"),
        "rms_norm_eps": Read(),
        "rope_theta": Read(),
        "rope_scaling": Derived(rope_scaling, "the config, or torchtitan's default"),
        "max_position_embeddings": Read(),
    },
)  # fmt: skip
