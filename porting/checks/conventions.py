"""How each source framework runs its own checkpoint. This says again, on purpose, what the maps say."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, silu

from porting.checks.arithmetic import Trace
from porting.checks.decoder import Decoder


def _llama3(factor: float, high: float = 4) -> dict[str, Any]:
    shape = {"low_freq_factor": 1, "high_freq_factor": high, "original_max_position_embeddings": 8192}
    return {"rope_type": "llama3", "factor": factor, **shape}


class Meta(Decoder):
    embedding, final_norm, head, layer = ("tok_embeddings",), ("norm",), ("output",), r"layers\.(\d+)\."
    attention_norm, attention_output, mlp_norm = ("attention_norm",), ("attention.wo",), ("ffn_norm",)
    rotates_pairs = True

    def configure(self) -> None:
        params = self.settings
        self.heads, self.eps = self.setting("num_attention_heads", "n_heads"), self.setting("rms_norm_eps", "norm_eps")
        window = params.get("sliding_window") or params.get("_sliding_window")
        self.window = window[0] if isinstance(window, list) else window
        self.theta = self.setting("rope_theta", absent=1e6 if "hidden_dim" in params and window != 4096 else 1e4)
        if params.get("use_scaled_rope"):
            small = (params["dim"], params["n_layers"]) in ((2048, 16), (3072, 28))
            self.scaling = _llama3(
                params.get("rope_scaling_factor", 32 if small else 8), params.get("rope_high_freq_factor", 4)
            )

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.linear(x, name, at=layer + "attention.") for name in ("wq", "wk", "wv"))

    def swiglu(self, at: str, x: Tensor) -> Tensor:
        return self.linear(silu(self.linear(x, "w1", at=at)) * self.linear(x, "w3", at=at), "w2", at=at)

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        at = layer + "feed_forward."
        if not self.find("gate", at=at):
            return self.swiglu(at, x)
        count = self.given.get("num_experts_per_tok") or self.settings["moe"]["num_experts_per_tok"]
        scores, chosen = torch.topk(self.linear(x, "gate", at=at).softmax(-1), count)
        return self.routed(x, chosen, scores / scores.sum(-1, True), lambda n, y: self.swiglu(f"{at}experts.{n}.", y))


class Mindformers(Meta):
    embedding, final_norm, head = ("model.tok_embeddings.embedding_weight",), ("model.norm_out",), ("lm_head",)
    layer = r"model\.layers\.(\d+)\."

    def configure(self) -> None:
        self.heads = self.setting("num_attention_heads", "num_heads", absent=32)
        self.kv_heads = self.setting("num_key_value_heads", "n_kv_heads", absent=self.heads)
        self.eps, self.rotates_pairs = (
            self.setting("rms_norm_eps", absent=1e-5),
            self.given.get("rope_order") == "pairs",
        )
        method, factor = str(self.settings.get("extend_method")).lower(), self.settings.get("scaling_factor", 1)
        self.theta = self.given.get("rope_theta") or self.settings.get("theta", 1e4) * (
            factor if method == "ntk" else 1
        )
        if method in ("pi", "linear", "llama3", "yarn"):
            self.scaling = (
                {"rope_type": "linear", "factor": factor} if method == "pi" else {"rope_type": method, **factor}
            )
        if method == "yarn" and self.scaling:
            ours, whole = (0.1 * factor[key] * math.log(factor["factor"]) + 1 for key in ("mscale", "mscale_all_dim"))
            self.scaling["attention_factor"] = ours / whole
        self.interleaved = [int(n) for n in re.findall(r"\d+", str(self.given.get("mindformers_version")))] >= [1, 6]
        self.stacks = self.given.get("fused_stacks", 1)

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        if self.find("attention.w_qkv", at=layer):
            return self.split_qkv(
                self.linear(x, "attention.w_qkv", at=layer), self.kv_heads if self.interleaved else self.stacks
            )
        if self.find("attention.w", at=layer):
            return self.split_qkv(self.linear(x, "attention.w", at=layer), 1)
        return super().qkv(layer, x)

    def swiglu(self, at: str, x: Tensor) -> Tensor:
        if not self.find("w_gate_hidden", at=at):
            return super().swiglu(at, x)
        fused = self.linear(x, "w_gate_hidden", at=at)
        return self.linear(self.gated(fused, fused.shape[-1] // 2 if self.interleaved else self.stacks), "w2", at=at)


class Megatron(Decoder):
    embedding = ("embedding.word_embeddings", "language_model.embedding.word_embeddings")
    final_norm = (
        "decoder.final_layernorm",
        "language_model.encoder.final_norm",
        "language_model.encoder.final_layernorm",
    )
    head, layer = (
        ("output_layer", "language_model.output_layer"),
        r"(?:decoder|language_model\.encoder)\.layers\.(\d+)\.",
    )
    attention_norm = ("input_layernorm", "self_attention.linear_qkv.layer_norm_weight", "input_norm")
    attention_output = ("self_attention.linear_proj", "self_attention.dense")
    mlp_norm = (
        "pre_mlp_layernorm",
        "mlp.linear_fc1.layer_norm_weight",
        "post_attention_norm",
        "post_attention_layernorm",
    )
    groups_qkv, alternates = True, False

    def configure(self) -> None:
        args = self.settings
        self.heads = self.setting("num_attention_heads")
        self.kv_heads = (
            self.given.get("num_key_value_heads")
            or (args.get("group_query_attention") and args["num_query_groups"])
            or self.heads
        )
        self.eps = self.setting("rms_norm_eps", "norm_epsilon", "layernorm_epsilon")
        self.theta = self.setting("rope_theta", "rotary_base", "rope_theta", absent=1e4)
        self.rotates_pairs = bool(args.get("rotary_interleaved"))
        self.theta = self.given.get("original_rope_theta", self.theta)
        factor = self.given.get("rope_factor")
        if scaling := args.get("rope_scaling"):
            if alpha := scaling.get("alpha"):
                size = args.get("kv_channels") or args["hidden_size"] // self.heads
                self.theta = args["rotary_base"] * alpha ** (size / (size - 2))
            length = args.get("original_max_position_embeddings") or args["max_position_embeddings"]
            self.scaling = {"original_max_position_embeddings": length, **scaling}
        elif args.get("rope_scaling_type") == "llama3":
            shape = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
            self.scaling = {"rope_type": "llama3", "factor": args["rope_scaling_factor"]} | {k: args[k] for k in shape}
        elif args.get("rope_scaling_type") == "yarn":
            prefixed = {k.removeprefix("rope_scaling_"): v for k, v in args.items() if k.startswith("rope_scaling_")}
            self.scaling = prefixed | {key: args[key] for key in ("beta_fast", "beta_slow") if args.get(key)}
            ours, whole = (
                0.1 * prefixed.get(key, usual) * math.log(prefixed["factor"]) + 1
                for key, usual in (("mscale", 1), ("mscale_all_dim", 0))
            )
            self.scaling["attention_factor"] = ours / whole
        elif factor and (args.get("rotary_seq_len_interpolation_factor") or 1) != 1:
            self.scaling = {"rope_type": "linear", "factor": factor}
        elif factor:
            self.scaling = _llama3(factor)

    def gain(self, stored: Tensor) -> Tensor:
        return stored + any(self.settings.get(key) for key in ("apply_layernorm_1p", "layernorm_zero_centered_gamma"))

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        at = layer + "self_attention."
        q, k, v = self.split_qkv(
            self.linear(x, "linear_qkv", "query_key_value", at=at), self.kv_heads if self.groups_qkv else 1
        )
        if self.find("q_layernorm", at=at):
            q = self.norm(q.unflatten(-1, (self.heads, -1)), "q_layernorm", at=at).flatten(1)
            k = self.norm(k.unflatten(-1, (self.kv_heads, -1)), "k_layernorm", at=at).flatten(1)
        return q, k, v

    def swiglu(self, at: str, x: Tensor) -> Tensor:
        fused = self.linear(x, "linear_fc1", "dense_h_to_4h", at=at)
        blocks = fused.shape[-1] // 2 if self.alternates else 1
        if "experts" in at and self.given.get("glu_rows") == "interleaved":
            args = self.settings
            if args["ckpt_format"] == "torch_dist":
                ranks = args.get("expert_tensor_parallel_size") or args.get("tensor_model_parallel_size") or 1
                fused = fused.unflatten(-1, (2, ranks, -1)).transpose(-3, -2).flatten(1)
            blocks = fused.shape[-1] // (2 * args["moe_mlp_glu_interleave_size"])
        return self.linear(self.gated(fused, blocks), "linear_fc2", "dense_4h_to_h", at=at)

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        at = layer + "mlp."
        if not self.find("router", at=at):
            return self.swiglu(at, x)
        scores, chosen = torch.topk(
            self.linear(x, "router", at=at).softmax(-1), self.setting("num_experts_per_tok", "moe_router_topk")
        )
        normalises = not self.settings.get("moe_router_pre_softmax") or self.settings.get("norm_topk_prob")
        if self.given.get("norm_topk_prob", normalises):
            scores = scores / scores.sum(-1, True)
        return self.routed(x, chosen, scores, lambda n, y: self.swiglu(f"{at}experts.local_experts.{n}.", y))


class MindformersCore(Megatron):
    def configure(self) -> None:
        config = self.settings
        self.heads = self.setting("num_attention_heads", "num_attention_heads", "num_heads", "n_head")
        self.kv_heads = self.setting(
            "num_key_value_heads", "num_key_value_heads", "num_query_groups", "n_kv_heads", absent=self.heads
        )
        self.eps = self.setting("rms_norm_eps", "rms_norm_eps", "layernorm_epsilon", "layer_norm_epsilon")
        self.theta = self.setting("rope_theta", "rope_theta", "rotary_base", "theta")
        if "fused_order" in self.given:
            self.groups_qkv = self.alternates = self.given["fused_order"] == "interleaved"
        elif config.get("use_contiguous_weight_layout") is not None:
            self.groups_qkv, self.alternates = not config["use_contiguous_weight_layout"], False
        else:
            self.groups_qkv = not config.get("use_contiguous_weight_layout_attention")
            self.alternates = config.get("use_interleaved_weight_layout_mlp", True)


class PaddleNLP(Decoder):
    head, layer = ("lm_head",), r"\w+\.layers\.(\d+)\."
    attention_norm, attention_output, mlp_norm = (
        ("input_layernorm",),
        ("self_attn.o_proj",),
        ("post_attention_layernorm",),
    )

    def configure(self) -> None:
        config, self.model = self.settings, self.layers()[0].split(".")[0]
        self.embedding, self.final_norm = (f"{self.model}.embed_tokens",), (f"{self.model}.norm",)
        self.heads, self.eps = self.setting("num_attention_heads"), self.setting("rms_norm_eps", absent=1e-6)
        self.kv_heads, self.theta = (
            self.setting("num_key_value_heads", absent=self.heads),
            self.setting("rope_theta", absent=1e4),
        )
        self.theta = self.given.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", self.theta)
        kind, factor = config.get("rope_scaling_type"), config.get("rope_scaling_factor")
        if config.get("model_type", self.model) != "llama":
            return
        if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
            self.scaling = config["rope_scaling"]
        elif kind == "linear":
            self.scaling = {"rope_type": "linear", "factor": factor}
        elif kind == "ntk" and "rope_theta" not in self.given:
            size = config["hidden_size"] // self.heads
            self.theta *= config["rope_scaling_factor"] ** (size / (size - 2))

    def stored_in_out(self, name: str) -> bool:
        tied = (self.settings or self.given).get("tie_word_embeddings")
        return "embed_tokens" not in name and not (name == "lm_head.weight" and tied)

    def qkv_groups(self) -> int:
        return self.kv_heads

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        at = layer + "self_attn."
        if self.find("qkv_proj", at=at):
            return self.split_qkv(self.linear(x, "qkv_proj", at=at), self.qkv_groups())
        return tuple(self.linear(x, name, at=at) for name in ("q_proj", "k_proj", "v_proj"))

    def swiglu(self, at: str, x: Tensor) -> Tensor:
        if self.find("gate_proj", at=at):
            return self.linear(
                silu(self.linear(x, "gate_proj", at=at)) * self.linear(x, "up_proj", at=at), "down_proj", at=at
            )
        return self.linear(self.gated(self.linear(x, "gate_up_fused_proj", "up_gate_proj", at=at)), "down_proj", at=at)

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        return self.swiglu(layer + "mlp.", x)


class Ernie(PaddleNLP):
    rotates_pairs = True

    def qkv_groups(self) -> int:
        return 1 if self.model == "ernie" and self.kv_heads < self.heads else self.kv_heads

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        at = layer + "mlp."
        if not self.find("gate", at=at):
            return self.swiglu(at, x)
        scores, bias = (
            self.linear(x, "gate", at=at).softmax(-1),
            self.find("moe_statics.e_score_correction_bias", at=at),
        )
        chosen = torch.topk(
            scores + (self.vector(bias) if bias else 0), self.setting("moe_k", "moe_k", "moe_topk", absent=2)
        )[1]
        weights = scores.gather(1, chosen)
        y = self.routed(x, chosen, weights / weights.sum(-1, True), lambda n, z: self.swiglu(f"{at}experts.{n}.", z))
        return y + self.swiglu(at + "shared_experts.", x) if self.find("shared_experts.down_proj", at=at) else y


class ChatGLM(Decoder):
    embedding, final_norm = ("transformer.embedding.word_embeddings",), ("transformer.encoder.final_layernorm",)
    head, layer = ("transformer.output_layer",), r"transformer\.encoder\.layers\.(\d+)\."
    attention_norm, attention_output, mlp_norm = (
        ("input_layernorm",),
        ("self_attention.dense",),
        ("post_attention_layernorm",),
    )
    rotates_pairs, rotated_share = True, 0.5

    def configure(self) -> None:
        self.heads, self.eps = (
            self.setting("num_attention_heads"),
            self.setting("rms_norm_eps", "layernorm_epsilon", absent=1e-5),
        )
        self.shares_kv = self.settings.get("multi_query_attention")
        self.kv_heads = self.setting("num_key_value_heads", "multi_query_group_num") if self.shares_kv else self.heads
        ratio, slows_positions = (
            self.settings.get("rope_ratio") or 1,
            self.given.get("rope_ratio_scales") == "positions",
        )
        self.theta = self.given.get("rope_theta") or (1e4 if slows_positions else 1e4 * ratio)
        self.scaling = {"rope_type": "linear", "factor": ratio} if slows_positions else None

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        return self.split_qkv(
            self.linear(x, "self_attention.query_key_value", at=layer), 1 if self.shares_kv else self.heads
        )

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        return self.linear(self.gated(self.linear(x, "mlp.dense_h_to_4h", at=layer)), "mlp.dense_4h_to_h", at=layer)


class CodeGeeX(Decoder):
    """Each tuple has the torch name, then the MindSpore name."""

    embedding = ("embedding.word_embeddings", "backbone.embedding.word_embedding.embedding_table")
    positions = ("embedding.position_embeddings", "backbone.embedding.position_embedding.embedding_table")
    top_queries = ("topQueryEmbedding.top_query_embeddings", "backbone.top_query_embedding.embedding_table")
    final_norm, layer = (
        ("transformer.final_layernorm", "backbone.layernorm"),
        r"(?:transformer\.layers|backbone\.blocks)\.(\d+)\.",
    )

    def configure(self) -> None:
        self.heads, self.eps = (
            self.given["num_attention_heads"],
            self.setting("layer_norm_eps", "layernorm_epsilon", absent=1e-5),
        )
        self.top = "transformer.topQueryLayer." if self.find(self.embedding[0]) else "backbone.top_query_layer."

    def stored_in_out(self, name: str) -> bool:
        return name.endswith((".projection.weight", ".mapping.weight"))

    def norm(self, x: Tensor, *names: str, at: str = "") -> Tensor:
        gain, bias = (
            self.vector(names[0], names[1] + ".gamma", at=at),
            self.vector(names[0] + ".bias", names[1] + ".beta", at=at),
        )
        return layer_norm(x, gain.shape, gain, bias, self.eps)

    def block(self, number: int, layer: str, x: Tensor, trace: Trace, queries: Tensor | None = None) -> Tensor:
        at, normed = layer + "attention.", self.norm(x, "input_layernorm", "layernorm1", at=layer)
        if self.find("query_key_value", at=at):
            q, k, v = self.linear(normed, "query_key_value", at=at).chunk(3, -1)
        else:
            q = self.linear(normed if queries is None else queries, "query", "dense1", at=at)
            if self.find("key_value", at=at):
                k, v = self.linear(normed, "key_value", at=at).chunk(2, -1)
            else:
                k, v = self.linear(normed, "key", "dense2", at=at), self.linear(normed, "value", "dense3", at=at)
        mixed = self.attend(*(part.unflatten(-1, (self.heads, -1)) for part in (q, k, v)))
        x = x + trace.note(f"layer {number}, attention", self.linear(mixed, "dense", "projection", at=at))
        wide = self.linear(
            self.norm(x, "post_attention_layernorm", "layernorm2", at=layer),
            "mlp.dense_h_to_4h",
            "output.mapping",
            at=layer,
        )
        narrow = self.linear(wide * torch.sigmoid(1.702 * wide), "mlp.dense_4h_to_h", "output.projection", at=layer)
        return x + trace.note(f"layer {number}, mlp", narrow)

    def forward(self, ids: Tensor, positions: Tensor, trace: Trace) -> Tensor:
        rows, layers, norm_last = self.arithmetic.rows, self.layers(), self.given.get("norm_after_top_layer")
        x = trace.note(
            "embedding", rows(self.weight(*self.embedding), ids) + rows(self.weight(*self.positions), positions)
        )
        for number, layer in enumerate(layers):
            x = self.block(number, layer, x, trace)
        x = x if norm_last else self.norm(x, *self.final_norm)
        x = self.block(len(layers), self.top, x, trace, rows(self.weight(*self.top_queries), positions))
        return self.linear(self.norm(x, *self.final_norm) if norm_last else x, *self.embedding)


BY_DIALECT: dict[str, type[Decoder]] = {
    "meta": Meta,
    "mindformers": Mindformers,
    "mindformers-mcore": MindformersCore,
    "megatron": Megatron,
    "paddlenlp": PaddleNLP,
    "ernie": Ernie,
    "chatglm": ChatGLM,
    "codegeex": CodeGeeX,
    "codegeex-mindspore": CodeGeeX,
}
