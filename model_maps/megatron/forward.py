"""The reference of every model in Megatron's layout, after Megatron-Core's GPTModel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from model_maps.positions import Scaling, banded, rope_for, window_for
from porting.reference import (
    Batch, Params, Rope, Weights, attention, rms_norm, split_fused, split_heads, swiglu, yarn_gain,
)  # fmt: skip

EMBEDDING = ("embedding.word_embeddings", "language_model.embedding.word_embeddings")
HEAD = ("output_layer", "language_model.output_layer", *EMBEDDING)
STACK = ("decoder", "language_model.encoder")
ATTENTION_NORM = ("input_layernorm", "self_attention.linear_qkv.layer_norm_weight", "input_norm")
MLP_NORM = ("pre_mlp_layernorm", "mlp.linear_fc1.layer_norm_weight", "post_attention_norm", "post_attention_layernorm")
FC1, FC2 = ("linear_fc1", "dense_h_to_4h"), ("linear_fc2", "dense_4h_to_h")


@dataclass
class Gpt:
    """A variant overrides the methods in which its modules differ."""

    args: Params
    positions: Tensor

    @property
    def heads(self) -> int:
        return self.args.setting("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        grouped = self.args.get("group_query_attention") and self.args["num_query_groups"]
        return self.args.given.get("num_key_value_heads") or grouped or self.heads

    @property
    def eps(self) -> float:
        return self.args.setting("rms_norm_eps", "norm_epsilon", "layernorm_epsilon")

    def norm(self, module: Weights, x: Tensor, *names: str) -> Tensor:
        gain = module.tensor(*names)
        if self.args.get("apply_layernorm_1p") or self.args.get("layernorm_zero_centered_gamma"):
            gain = gain + 1
        return rms_norm(x, gain, self.eps)

    def mindspeed_scaling(self) -> Scaling:
        args = self.args
        factor = args["rope_scaling_factor"]
        if args["rope_scaling_type"] == "llama3":
            return banded(
                factor, args["low_freq_factor"], args["high_freq_factor"], args["original_max_position_embeddings"]
            )
        gain = yarn_gain(factor, args.get("rope_scaling_mscale", 1)) / yarn_gain(
            factor, args.get("rope_scaling_mscale_all_dim", 0)
        )
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": args["rope_scaling_original_max_position_embeddings"],
            "beta_fast": args.get("beta_fast") or args.get("rope_scaling_beta_fast"),
            "beta_slow": args.get("beta_slow") or args.get("rope_scaling_beta_slow"),
            "attention_factor": gain,
        }

    def rope(self, size: int) -> Rope:
        args = self.args
        theta = args.given.get("original_rope_theta") or args.get("rotary_base") or args.get("rope_theta", 1e4)
        factor = args.given.get("rope_factor")
        scaling: Scaling = None
        if swift := args.get("rope_scaling"):
            theta *= (swift.get("alpha") or 1) ** (size / (size - 2))
            length = args.get("original_max_position_embeddings") or args["max_position_embeddings"]
            scaling = {"original_max_position_embeddings": length, **swift}
        elif args.get("rope_bands"):
            scaling = banded(*args["rope_bands"])
        elif args.get("rope_scaling_type"):
            scaling = self.mindspeed_scaling()
        elif factor and args.get("rotary_seq_len_interpolation_factor", 1) != 1:
            scaling = {"rope_type": "linear", "factor": factor}
        elif factor:
            scaling = banded(factor)
        return rope_for(args, self.positions, size, theta, scaling)

    def split_qkv(self, fused: Tensor) -> list[Tensor]:
        return split_fused(fused, (self.heads, self.kv_heads, self.kv_heads), groups=self.kv_heads)

    def self_attention(self, module: Weights, x: Tensor, window: int | None) -> Tensor:
        parts = self.split_qkv(module.column_parallel(x, "linear_qkv", "query_key_value"))
        head_size = parts[0].shape[-1] // self.heads
        q, k, v = (split_heads(part, head_size) for part in parts)
        if module.has("q_layernorm"):
            q, k = self.norm(module, q, "q_layernorm"), self.norm(module, k, "k_layernorm")
        rope = self.rope(int(head_size * self.args.setting("partial_rotary_factor", "rotary_percent", absent=1)))
        rotate = rope.pairs if self.args.get("rotary_interleaved") else rope.halves
        return module.row_parallel(attention(rotate(q), rotate(k), v, window=window), "linear_proj", "dense")

    def activate(self, fused: Tensor) -> Tensor:
        """One rank's output of the first matrix."""
        return swiglu(*fused.chunk(2, -1))

    def activate_expert(self, fused: Tensor) -> Tensor:
        args = self.args
        if args.given.get("glu_rows") != "interleaved":
            return self.activate(fused)
        if args["ckpt_format"] == "torch_dist":  # it stores all ranks' first halves, then their second halves
            ranks = args.get("expert_tensor_parallel_size") or args.get("tensor_model_parallel_size", 1)
            fused = fused.unflatten(-1, (2, ranks, -1)).transpose(-3, -2).flatten(1)
        blocks = fused.shape[-1] // (2 * args["moe_mlp_glu_interleave_size"])
        return swiglu(*split_fused(fused, (1, 1), blocks))

    def mlp(self, module: Weights, x: Tensor, is_expert: bool = False) -> Tensor:
        activate = self.activate_expert if is_expert else self.activate
        hidden = [activate(rank.linear(x, *FC1)) for rank in module.ranks if rank.has(*FC1)]
        return module.row_parallel(torch.cat(hidden, -1), *FC2)

    def route(self, router: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares."""
        args = self.args
        shares, chosen = torch.topk(
            router.linear(x, "router").softmax(-1), args.setting("num_experts_per_tok", "moe_router_topk")
        )
        sum_to_one = not args.get("moe_router_pre_softmax") or args.get("norm_topk_prob")
        if args.given.get("norm_topk_prob", sum_to_one):
            shares = shares / shares.sum(-1, keepdim=True)
        return chosen, shares

    def mixture(self, module: Weights, x: Tensor) -> Tensor:
        experts = module.layers("experts.local_experts")
        chosen, shares = self.route(module, x)
        return module.mix_experts(x, chosen, shares, len(experts), lambda n, y: self.mlp(experts[n], y, is_expert=True))

    def embedded(self, model: Weights, ids: Tensor) -> Tensor:
        return model.lookup_in_rows(ids, *EMBEDDING)

    def expect_config(self, model: Weights) -> int | None:
        """Gives the attention's window."""
        model.expect(rms_norm_eps=self.eps)
        return window_for(model, self.args)

    def logits(self, model: Weights, ids: Tensor) -> Tensor:
        window = self.expect_config(model)
        x = model.note("embedding", self.embedded(model, ids))
        stack = model.at(*STACK)
        for layer in stack.layers("layers"):
            normed = self.norm(layer, x, *ATTENTION_NORM)
            x = x + layer.note("attention", self.self_attention(layer.at("self_attention"), normed, window))
            normed = self.norm(layer, x, *MLP_NORM)
            mlp = layer.at("mlp")
            x = x + layer.note("mlp", self.mixture(mlp, normed) if mlp.has("router") else self.mlp(mlp, normed))
        logits = model.column_parallel(self.norm(stack, x, "final_layernorm", "final_norm"), *HEAD)
        recorded = 0 if self.args.get("tokenizer_type") == "NullTokenizer" else self.args.get("vocab_size", 0)
        known_tokens = max(recorded, max(self.args.vocabulary.values(), default=-1) + 1)
        model.expect_vocabulary(self.args.given.get("vocab_size") or known_tokens or logits.shape[-1])
        return logits


class SigmoidGpt(Gpt):
    """With a sigmoid router, whose bias steers the choice and not the shares, and a shared expert."""

    def in_best_groups(self, preferences: Tensor, per_token: int) -> Tensor:
        kept = self.args.setting("topk_group", "moe_router_group_topk")
        if not kept:
            return preferences
        grouped = preferences.unflatten(-1, (self.args.setting("n_group", "moe_router_num_groups"), -1))
        scored = per_token // kept if self.args.recorded else 2  # without settings, as transformers' config means it
        group_scores = grouped.topk(min(scored, grouped.shape[-1])).values.sum(-1)
        is_kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, group_scores.topk(kept).indices, True)
        return grouped.masked_fill(~is_kept[..., None], -math.inf).flatten(1)

    def route(self, router: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
        per_token = self.args.setting("num_experts_per_tok", "moe_router_topk")
        scores = router.linear(x, "router").sigmoid()
        bias = router.tensor("router.expert_bias") if router.has("router.expert_bias") else 0
        chosen = torch.topk(self.in_best_groups(scores + bias, per_token), per_token).indices
        shares = scores.gather(1, chosen)
        if per_token > 1:
            shares = shares / shares.sum(-1, keepdim=True)
        return chosen, shares * self.args.setting("routed_scaling_factor", "moe_router_topk_scaling_factor", absent=1)

    def mixture(self, module: Weights, x: Tensor) -> Tensor:
        return super().mixture(module, x) + self.mlp(module.at("shared_experts"), x)


def forward(model: Weights, batch: Batch, args: Params) -> Tensor:
    return Gpt(args, batch["position_ids"]).logits(model, batch["input_ids"])
