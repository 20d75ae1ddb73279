"""DeepSeek-V3 and Moonlight under Megatron's names: latent attention, a sigmoid router and a shared expert."""

from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.megatron import args as args_of
from model_maps.megatron import layers
from model_maps.megatron.forward import SigmoidGpt
from model_maps.megatron.layers import LAYER, ZERO_CENTRED
from model_maps.positions import Scaling, rope_for
from porting.reference import Batch, Params, Weights, attention, rms_norm, split_heads, yarn_gain
from porting.rules import ROWS, Cut, Derived, Dialect, Facts, Read, Rule, Unsupported

OWN, TO = LAYER + "self_attention.", to.LAYER + "self_attn."
LATENT_EPSILON = 1e-6
"""transformers' latent norms have this, whatever the config says."""
LARGEST_EPSILON = 1e-5


def softmax_mscale(facts: Facts) -> float:
    """Megatron changed the key in 0.14, which also brought `cache_mla_latents`."""
    return facts.settings.get("mscale_all_dim" if "cache_mla_latents" in facts.settings else "mscale") or 0


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    args = facts.settings
    factor = args.get("rotary_scaling_factor") or 1
    if (args.get("rope_type") or "yarn") != "yarn":
        if factor > 1 and softmax_mscale(facts):
            raise Unsupported("rotary_scaling_factor", factor, "scales the softmax although rope_type is not yarn")
        return None
    if factor == 1:
        return None
    is_early = "cache_mla_latents" not in args and "original_max_position_embeddings" not in args
    length = args["max_position_embeddings"] if is_early else args.get("original_max_position_embeddings") or 4096
    fast, slow = args.get("beta_fast") or 32, args.get("beta_slow") or 1
    scaling = to.yarn_scaling(factor, length, fast, slow, args["mscale"], args["mscale_all_dim"])
    return scaling | {"mscale": float(args["mscale"]), "mscale_all_dim": float(softmax_mscale(facts))}


def epsilon_differs(facts: Facts) -> str | None:
    trained = facts["rms_norm_eps"]
    if trained == LATENT_EPSILON:
        return None
    return f"transformers' latent norms have the epsilon {LATENT_EPSILON}, and the source's have {trained}"


def epsilon(facts: Facts) -> Any:
    recorded = args_of.norm_epsilon(facts)
    if (value := recorded.resolve("rms_norm_eps", facts).value) > LARGEST_EPSILON:
        raise Unsupported("layernorm_epsilon", value, f"transformers' latent norms replace by {LATENT_EPSILON}")
    return recorded


class LatentGpt(SigmoidGpt):
    """The reference, after Megatron-Core's MLASelfAttention."""

    def yarn(self) -> tuple[Scaling, float]:
        """And what the softmax is scaled by."""
        args = self.args
        if "rope_scaling" in args.given:
            given = args.given["rope_scaling"] or {}
            return given, yarn_gain(given.get("factor", 1), given.get("mscale_all_dim", 0)) ** 2
        factor, is_late = args.get("rotary_scaling_factor", 1), "cache_mla_latents" in args.recorded
        sharpening = yarn_gain(factor, args.get("mscale_all_dim" if is_late else "mscale", 0)) ** 2
        if args.get("rope_type", "yarn") != "yarn" or factor == 1:
            return None, sharpening
        length = args.get("original_max_position_embeddings", 4096 if is_late else args["max_position_embeddings"])
        scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": length}
        scaling |= {"beta_fast": args.get("beta_fast"), "beta_slow": args.get("beta_slow")}
        gain = yarn_gain(factor, args["mscale"]) / yarn_gain(factor, args["mscale_all_dim"])
        return scaling | {"attention_factor": gain}, sharpening

    def narrowed(self, module: Weights, x: Tensor, name: str, width: int) -> Tensor:
        """Each rank holds the whole matrix or a part of it, by the release and the layers."""
        return module.linear(x, name) if module.lazy(name).shape[0] == width else module.column_parallel(x, name)

    def widened(self, module: Weights, latent: Tensor, part: str) -> Tensor:
        gain = module.tensor(f"{part}_layernorm", f"linear_{part}_up_proj.layer_norm_weight")
        if self.args.get("apply_layernorm_1p") or self.args.get("layernorm_zero_centered_gamma"):
            gain = gain + 1
        normed = rms_norm(latent, gain, self.eps if self.args.as_trained else LATENT_EPSILON)
        return module.column_parallel(normed, f"linear_{part}_up_proj")

    def self_attention(self, module: Weights, x: Tensor, window: int | None) -> Tensor:
        args = self.args
        plain, rotary = (
            args.setting("qk_nope_head_dim", "qk_head_dim"),
            args.setting("qk_rope_head_dim", "qk_pos_emb_head_dim"),
        )
        if module.has("linear_q_proj"):
            queries = module.column_parallel(x, "linear_q_proj")
        else:
            queries = self.widened(
                module, self.narrowed(module, x, "linear_q_down_proj", args.setting("q_lora_rank")), "q"
            )
        rank = args.setting("kv_lora_rank")
        latent, shared_key = self.narrowed(module, x, "linear_kv_down_proj", rank + rotary).split([rank, rotary], -1)
        keys_and_values = self.widened(module, latent, "kv").unflatten(-1, (self.heads, -1))
        scaling, sharpening = self.yarn()
        rope = rope_for(args, self.positions, rotary, args.get("rotary_base", 1e4), scaling)
        q = split_heads(queries, plain + rotary)
        q = torch.cat([q[..., :plain], rope.pairs(q[..., plain:])], -1)
        k = torch.cat([keys_and_values[..., :plain], rope.pairs(shared_key[:, None]).expand(-1, self.heads, -1)], -1)
        mixed = attention(q, k, keys_and_values[..., plain:], scale=sharpening * (plain + rotary) ** -0.5)
        return module.row_parallel(mixed, "linear_proj")


def forward(model: Weights, batch: Batch, args: Params) -> Tensor:
    return LatentGpt(args, batch["position_ids"]).logits(model, batch["input_ids"])


LATENT_ATTENTION = [
    Rule(OWN + "linear_q_proj", TO + "q_proj", ROWS),
    Rule(OWN + "linear_q_down_proj", TO + "q_a_proj", Cut(0, whole=lambda facts: facts["q_lora_rank"])),
    Rule((OWN + "q_layernorm.weight", OWN + "linear_q_up_proj.layer_norm_weight"), TO + "q_a_layernorm.weight", layout=ZERO_CENTRED),
    Rule(OWN + "linear_q_up_proj", TO + "q_b_proj", ROWS),
    Rule(OWN + "linear_kv_down_proj", TO + "kv_a_proj_with_mqa", Cut(0, whole=lambda f: f["kv_lora_rank"] + f["qk_rope_head_dim"])),
    Rule((OWN + "kv_layernorm.weight", OWN + "linear_kv_up_proj.layer_norm_weight"), TO + "kv_a_layernorm.weight", layout=ZERO_CENTRED),
    Rule(OWN + "linear_kv_up_proj", TO + "kv_b_proj", ROWS),
    layers.OUTPUT,
]  # fmt: skip
DEEPSEEK = Dialect(
    "megatron-deepseek",
    layers.with_prediction_layers(
        layers.ENDS, layers.NORMS, LATENT_ATTENTION, layers.DENSE, layers.EXPERTS, [layers.ROUTER_BIAS],
        layers.shared_expert("mlp.shared_experts"),
    ),
    layers.NO_ROUTER_BIAS,
    about="DeepSeek-V3 and Moonlight from Megatron",
    recognises=lambda facts: layers.family(facts) == "latent attention",
    architecture="DeepseekV3ForCausalLM",
    reference=forward,
    trifle=epsilon_differs,
    facts=layers.FACTS,
    config={
        **layers.CONFIG,
        **layers.SIGMOID_CONFIG,
        "num_key_value_heads": Derived(to.heads, "each head has its own keys"),
        "rms_norm_eps": Derived(epsilon),
        "rope_scaling": Derived(rope_scaling, "rope_type and rotary_scaling_factor"),
        "rope_interleave": True,
        "q_lora_rank": Read(absent=None),
        "kv_lora_rank": Read(),
        "qk_nope_head_dim": Read("qk_head_dim"),
        "qk_rope_head_dim": Read("qk_pos_emb_head_dim"),
        "v_head_dim": Read(),
    },
    supported={
        **layers.SIGMOID_SUPPORTED,
        **dict.fromkeys(("rope_scaling", "rope_scaling_type", "rotary_interleaved"), ()),
        "multi_latent_attention": (True,),
        "qk_layernorm": (True,),
    },
    known=args_of.known,
    suspect=args_of.SUSPECT,
)  # fmt: skip
