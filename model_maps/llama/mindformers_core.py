"""Dense Qwen2, Qwen3 and Llama under mindformers' Megatron-style names."""

from torch import Tensor

from model_maps import decoder as to
from model_maps.llama import mindformers
from model_maps.megatron import layers
from model_maps.megatron.args import SWITCHED_OFF
from model_maps.megatron.forward import Gpt
from model_maps.megatron.layers import EMBEDDING, LAYER, QKV
from model_maps.megatron.llama import BIASES, architecture
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Rope, Weights, split_fused, swiglu
from porting.rules import Alternating, Choice, Derived, Dialect, Facts, Fused, Only, Read, Rows

QKV_SWITCH, MLP_SWITCH = "use_contiguous_weight_layout_attention", "use_interleaved_weight_layout_mlp"
SWITCH_OF_1_6 = "use_contiguous_weight_layout"


def recorded_switches(facts: Facts) -> dict[str, bool]:
    """A release that records one of its switches has its own default for the other. 1.6 always stacks the MLP."""
    if "fused_order" in facts.given:
        return {}
    recorded = {key: facts.settings[key] for key in (QKV_SWITCH, MLP_SWITCH) if facts.settings.get(key) is not None}
    if recorded:
        return {QKV_SWITCH: False, MLP_SWITCH: True} | recorded
    if facts.settings.get(SWITCH_OF_1_6) is not None:
        return {QKV_SWITCH: facts.settings[SWITCH_OF_1_6], MLP_SWITCH: False}
    return {}


def stacks_qkv(facts: Facts) -> bool:
    switches = recorded_switches(facts)
    return switches[QKV_SWITCH] if switches else facts["fused_order"] == "stacked"


def alternates_mlp(facts: Facts) -> bool:
    switches = recorded_switches(facts)
    return switches[MLP_SWITCH] if switches else facts["fused_order"] == "interleaved"


class MindformersGpt(Gpt):
    """The reference. mindformers has other keys than Megatron, and switches for the order of fused rows."""

    @property
    def heads(self) -> int:
        return self.args.setting("num_attention_heads", "num_attention_heads", "num_heads", "n_head")

    @property
    def kv_heads(self) -> int:
        own_keys = ("num_key_value_heads", "num_query_groups", "n_kv_heads")
        return self.args.setting("num_key_value_heads", *own_keys, absent=self.heads)

    @property
    def eps(self) -> float:
        return self.args.setting("rms_norm_eps", "rms_norm_eps", "layernorm_epsilon", "layer_norm_epsilon")

    def rope(self, size: int) -> Rope:
        return rope_for(
            self.args, self.positions, size, self.args.setting("rope_theta", "rope_theta", "rotary_base", "theta")
        )

    def interleaving(self) -> tuple[bool, bool]:
        """Of the attention's fused rows, and of the MLP's."""
        args = self.args
        if order := args.given.get("fused_order"):
            return order == "interleaved", order == "interleaved"
        attention, mlp = (
            args.get("use_contiguous_weight_layout_attention"),
            args.get("use_interleaved_weight_layout_mlp"),
        )
        if attention is None and mlp is None:
            return not args["use_contiguous_weight_layout"], False
        return not attention, mlp is not False

    def split_qkv(self, fused: Tensor) -> list[Tensor]:
        is_interleaved, _ = self.interleaving()
        return split_fused(fused, (self.heads, self.kv_heads, self.kv_heads), self.kv_heads if is_interleaved else 1)

    def activate(self, fused: Tensor) -> Tensor:
        _, is_interleaved = self.interleaving()
        return swiglu(fused[..., 0::2], fused[..., 1::2]) if is_interleaved else super().activate(fused)


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    return MindformersGpt(params, batch["position_ids"]).logits(model, batch["input_ids"])


GATE_UP = Only(alternates_mlp, Alternating(), otherwise=Fused((1, 1)))

MINDFORMERS_CORE = Dialect(
    "mindformers-mcore",
    layers.ENDS,
    layers.NORMS,
    layers.attention(Only(stacks_qkv, Fused(to.qkv), otherwise=layers.BY_GROUP)),
    layers.HEAD_NORMS,
    layers.dense(GATE_UP),
    about="dense Qwen2, Qwen3 and Llama under mindformers' Megatron-style names",
    recognises=lambda facts: facts.framework == "mindspore" and facts.has(QKV[0]),
    architecture=Derived(architecture),
    reference=forward,
    facts={
        "fused_order": Choice(["interleaved", "stacked"], "training interleaves the fused rows", first_is_default=True)
    },
    config={
        "vocab_size": Read(absent=Rows(EMBEDDING[0])),
        "hidden_size": Read(),
        "intermediate_size": Read(("intermediate_size", "ffn_hidden_size")),
        "num_hidden_layers": Read(("num_hidden_layers", "num_layers", "n_layer")),
        "num_attention_heads": Read(("num_attention_heads", "num_heads", "n_head")),
        "num_key_value_heads": Read(("num_key_value_heads", "num_query_groups", "n_kv_heads"), absent=to.heads),
        "head_dim": Derived(
            lambda facts: facts.shape(LAYER + "self_attention.linear_proj")[1] // to.heads(facts),
            "the shape of linear_proj",
        ),
        "hidden_act": "silu",
        "rms_norm_eps": Read(("rms_norm_eps", "layernorm_epsilon", "layer_norm_epsilon")),
        "rope_theta": Read(("rope_theta", "rotary_base", "theta"), convert=float),
        "max_position_embeddings": Read(("max_position_embeddings", "seq_length")),
        "tie_word_embeddings": Read(
            absent=Read("untie_embeddings_and_output_weights", False, lambda untied: not untied)
        ),
        **BIASES,
    },
    supported={
        **dict.fromkeys([*SWITCHED_OFF, "rope_scaling", "use_sliding_window", "num_experts", "pet_config"], ()),
        "hidden_act": ("silu", "swiglu", "fusedswiglu"),
        "position_embedding_type": ("rope",),
        "extend_method": ("rope", "None"),
        "normalization": ("RMSNorm",),
        "rotary_cos_format": ("rotate_half",),
    },
    known=f"""
        {mindformers.HARMLESS} {QKV_SWITCH} {MLP_SWITCH} {SWITCH_OF_1_6}
        kv_channels attention_bias add_qkv_bias add_mlp_fc?_bias_linear qk_layernorm use_qk_norm gated_linear_unit
        untie_embeddings_and_output_weights sliding_window max_window_layers input_layout use_attention_mask
        apply_query_key_layer_scaling
    """,
)
