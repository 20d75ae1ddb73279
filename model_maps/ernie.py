"""ERNIE 4.5, dense and MoE, from Paddle."""

from typing import Any

from model_maps import decoder as to
from model_maps import paddle
from model_maps.paddle import GATE_UP_OUTPUTS, INPUTS, LAYER, OUTPUTS, T
from porting.rules import COPIES, Cut, Derived, Dialect, Drop, Facts, Fill, Fused, Read, Rule, Unsupported, zeros

MOE = to.is_a("Ernie4_5_Moe")
EXPERT, TO_EXPERT = LAYER + "mlp.experts.{e}.", to.LAYER + "mlp.experts.{e}."
SHARED, TO_SHARED = LAYER + "mlp.shared_experts.", to.LAYER + "mlp.shared_experts."
BIAS = "mlp.moe_statics.e_score_correction_bias"
STACKED_QKV = Cut(-1, parts=to.qkv)
MTP = "{model}.mtp_block.{n}."
PREDICTS_AHEAD = "multi-token prediction, which transformers does not run; `port-model merge` keeps it"


def stacks_qkv(facts: Facts) -> bool:
    """Otherwise the fused rows go key/value head by key/value head."""
    return to.heads(facts) != to.kv_heads(facts) and facts.has("ernie.embed_tokens")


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
    Drop(MTP + "self_attn.qkv_proj", PREDICTS_AHEAD, STACKED_QKV, when=stacks_qkv),
    Drop(MTP + "mlp.up_gate_proj", PREDICTS_AHEAD, GATE_UP_OUTPUTS),
    Drop((MTP + "self_attn.o_proj", MTP + "mlp.down_proj"), PREDICTS_AHEAD, INPUTS),
    Drop((MTP + "self_attn.{matrix}", MTP + "mlp.{matrix}"), PREDICTS_AHEAD, OUTPUTS),
    Drop("{model}.mtp_linear_proj.{n}", PREDICTS_AHEAD, OUTPUTS, when=mtp_projection_is_cut),
    Drop((MTP + "{norm}", "{model}.mtp_linear_proj.{n}", "{model}.mtp_emb_norm.{n}", "{model}.mtp_hidden_norm.{n}"), PREDICTS_AHEAD, COPIES),
    about="ERNIE 4.5, dense and MoE, from Paddle",
    recognises=lambda facts: paddle.family(facts).startswith("ernie") and facts.has("{model}.embed_tokens"),
    architecture=Derived(lambda facts: "Ernie4_5_MoeForCausalLM" if facts.has(LAYER + "mlp.gate") else "Ernie4_5ForCausalLM"),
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
