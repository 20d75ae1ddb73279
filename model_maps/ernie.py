"""ERNIE 4.5, dense and MoE, from Paddle."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps import paddle
from model_maps.paddle import GATE_UP_OUTPUTS, INPUTS, LAYER, OUTPUTS, T
from model_maps.positions import rope_for
from porting.reference import Batch, Params, Weights
from porting.rules import (
    COPIES,
    Cut,
    Derived,
    Dialect,
    Drop,
    Facts,
    Fill,
    Fused,
    Read,
    Rule,
    TensorNames,
    Unsupported,
    zeros,
)

MOE = to.is_a("Ernie4_5_Moe")
EXPERT, TO_EXPERT = LAYER + "mlp.experts.{e}.", to.LAYER + "mlp.experts.{e}."
SHARED, TO_SHARED = LAYER + "mlp.shared_experts.", to.LAYER + "mlp.shared_experts."
BIAS = "mlp.moe_statics.e_score_correction_bias"
STACKED_QKV = Cut(-1, parts=to.qkv)
MTP = "{model}.mtp_block.{n}."
predicts_ahead = partial(Drop, reason="multi-token prediction, which transformers does not run", trained=True)


def stacks_qkv(facts: Facts) -> bool:
    """Otherwise the fused rows go key/value head by key/value head."""
    return to.heads(facts) != to.kv_heads(facts) and facts.has("ernie.{rest}")


def mtp_projection_is_cut(facts: Facts) -> bool:
    rows, columns = facts.shape("{model}.mtp_linear_proj.{n}.weight")
    return rows > 2 * columns


def one_number(value: Any) -> int:
    if isinstance(value, list):
        raise Unsupported("the experts", value, "describes a multimodal model")
    return value


def last_moe_layer(facts: Facts) -> int:
    recorded = facts.settings.get("moe_layer_end_index", -1)
    return facts["num_hidden_layers"] - 1 if recorded == -1 else recorded


# The reference, after ERNIEKit's modeling_moe.py.


def mlp(module: Weights, x: Tensor, params: Params) -> Tensor:
    if not module.has("gate"):
        return paddle.feed_forward(module, x)
    scores = module.linear(x, "gate", turned=True).softmax(-1)
    bias = "moe_statics.e_score_correction_bias"
    preferences = scores + module.tensor(bias) if module.has(bias) else scores
    _, chosen = torch.topk(preferences, params.setting("moe_k", "moe_k", "moe_topk", absent=2))
    shares = scores.gather(1, chosen)
    shares = shares / shares.sum(-1, keepdim=True)
    experts = module.layers("experts")
    mixed = module.mix_experts(x, chosen, shares, len(experts), lambda n, y: paddle.feed_forward(experts[n], y))
    shared = module.at("shared_experts")
    return mixed + paddle.feed_forward(shared, x) if shared.ranks else mixed


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    rope = rope_for(params, batch["position_ids"], paddle.head_size_of(params), paddle.theta_of(params))
    heads = params.setting("num_attention_heads")
    shares_keys = params.setting("num_key_value_heads", absent=heads) < heads
    decoder = paddle.Decoder(params, rope.pairs, partial(mlp, params=params), shares_keys and model.has("ernie.norm"))
    return decoder.logits(model, model.at("ernie", "model"), batch["input_ids"])


ERNIE = Dialect(
    "ernie",
    Rule(LAYER + "self_attn.qkv_proj", (to.Q, to.K, to.V), STACKED_QKV, (T, Fused(to.qkv)), when=stacks_qkv),
    paddle.RULES,
    Rule(LAYER + "mlp.gate", to.LAYER + "mlp.gate", layout=T),
    Rule(LAYER + BIAS, to.LAYER + BIAS),
    Fill(to.LAYER + BIAS, zeros, "the router has no bias", when=lambda f: not f.settings.get("moe_use_aux_free")),
    Rule(EXPERT + "up_gate_proj", (TO_EXPERT + "gate_proj", TO_EXPERT + "up_proj"), Cut(-1, (1, 1), some_ranks=True), (T, Fused((1, 1)))),
    Rule(EXPERT + "down_proj", TO_EXPERT + "down_proj", Cut(0, whole_bias=True, some_ranks=True), T),
    Rule(EXPERT + "{matrix}", TO_EXPERT + "{matrix}", Cut(-1, some_ranks=True), T),
    Rule(SHARED + "up_gate_proj", (TO_SHARED + "gate_proj", TO_SHARED + "up_proj"), GATE_UP_OUTPUTS, (T, Fused((1, 1)))),
    Rule(SHARED + "down_proj", TO_SHARED + "down_proj", INPUTS, T),
    Rule(SHARED + "{matrix}", TO_SHARED + "{matrix}", OUTPUTS, T),
    predicts_ahead(MTP + "self_attn.qkv_proj", ranks=STACKED_QKV, when=stacks_qkv),
    predicts_ahead(MTP + "mlp.up_gate_proj", ranks=GATE_UP_OUTPUTS),
    predicts_ahead((MTP + "self_attn.o_proj", MTP + "mlp.down_proj"), ranks=INPUTS),
    predicts_ahead((MTP + "self_attn.{matrix}", MTP + "mlp.{matrix}"), ranks=OUTPUTS),
    predicts_ahead("{model}.mtp_linear_proj.{n}", ranks=OUTPUTS, when=mtp_projection_is_cut),
    predicts_ahead((MTP + "{norm}", "{model}.mtp_linear_proj.{n}", "{model}.mtp_emb_norm.{n}", "{model}.mtp_hidden_norm.{n}"), ranks=COPIES),
    about="ERNIE 4.5, dense and MoE, from Paddle",
    recognises=lambda facts: paddle.family(facts).startswith("ernie") and facts.has(LAYER + "{rest}"),
    architecture=Derived(lambda facts: "Ernie4_5_MoeForCausalLM" if facts.has(LAYER + "mlp.gate") else "Ernie4_5ForCausalLM"),
    known_by=[TensorNames("paddle", "ernie.{rest}"), paddle.TURNED],
    reference=forward,
    rank_count=paddle.rank_count,
    config={
        **paddle.CONFIG,
        "use_bias": Read(absent=False),
        "moe_num_experts": Read(convert=one_number, when=MOE),
        "moe_k": Read(("moe_k", "moe_topk"), 2, when=MOE),
        "moe_intermediate_size": Read(convert=one_number, when=MOE),
        "moe_num_shared_experts": Read(absent=0, when=MOE),
        "moe_layer_start_index": Read(absent=0, convert=one_number, when=MOE),
        "moe_layer_end_index": Derived(last_moe_layer, "moe_layer_end_index", when=MOE),
        "moe_layer_interval": Read(absent=2, when=MOE),
    },
    supported={
        **paddle.SUPPORTED,
        **dict.fromkeys(("moe_group_experts", "moe_use_hard_gate", "rope_3d", "rope_scaling"), ()),
        "moe_gate_act": ("softmax",),
        "scoring_func": ("softmax",),
        "moe_gate": ("topk", "top2_fused"),
        "moe_norm_min": (1e-12,),
        "position_embedding_type": ("rope",),
        "normalization": ("RMSNorm",),
        "softmax_type": ("vanilla",),
        "moe_norm_gate_logits": (True,),
        "use_rmsnorm": (True,),
        "compression_ratio": (1,),
    },
    known=f"""
        {paddle.KNOWN} moe_layer_end_index moe_use_aux_free gated_linear_unit n_routed_experts moe_capacity
        moe_expert_capacity_factor moe_pad_expert_input_to_capacity moe_group moe_group_origin moe_rank moe_world_size
        moe_dense_experts_token_type_id moe_router_bias_update_rate moe_dequant_input use_unified_moe using_sonic_moe
        cachekv_quant
    """,
)  # fmt: skip
