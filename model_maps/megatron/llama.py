"""Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE under Megatron's names."""

from model_maps import decoder as to
from model_maps.megatron import args as args_of
from model_maps.megatron import layers
from model_maps.megatron.forward import forward
from model_maps.megatron.layers import EXPERT, LAYER, expert_width, has_qkv_bias, normalises_routing
from porting.rules import Derived, Dialect, Facts, Read, Rule, Unsupported

MOE, MIXTRAL, QWEN3_MOE = to.is_a("Mixtral", "Qwen3Moe"), to.is_a("Mixtral"), to.is_a("Qwen3Moe")
MIXTRALS_EXPERTS = [
    Rule(layers.ROUTER, to.MIXTRAL_ROUTER, when=MIXTRAL),
    Rule(EXPERT + "linear_fc1", (to.MIXTRAL_EXPERT + "w1", to.MIXTRAL_EXPERT + "w3"), layers.EXPERT_ROWS, layers.EXPERT_GATE_UP, MIXTRAL),
    Rule(EXPERT + "linear_fc2", to.MIXTRAL_EXPERT + "w2", layers.EXPERT_COLUMNS, when=MIXTRAL),
]  # fmt: skip


def has_other_biases(facts: Facts) -> bool:
    return facts.has("{rest}.linear_proj.bias", "{rest}.dense.bias")


def architecture(facts: Facts) -> str:
    norms_heads = facts.has(LAYER + "self_attention.q_layernorm")
    if facts.settings.get("num_experts") or facts.has(layers.ROUTER):
        return "Qwen3MoeForCausalLM" if norms_heads else "MixtralForCausalLM"
    if norms_heads:
        return "Qwen3ForCausalLM"
    return "Qwen2ForCausalLM" if has_qkv_bias(facts) and not has_other_biases(facts) else "LlamaForCausalLM"


def mixtrals_experts(facts: Facts) -> Read:
    if not normalises_routing(facts):
        raise Unsupported("moe_router_pre_softmax", True, "Mixtral cannot do")
    return Read("num_experts")


BIASES = {
    "attention_bias": Derived(has_qkv_bias, "the tensors", when=to.is_a("Llama", "Qwen3", "Qwen3Moe")),
    "mlp_bias": Derived(has_other_biases, "the tensors", when=to.is_a("Llama")),
}

MEGATRON = Dialect(
    "megatron",
    layers.with_prediction_layers(
        layers.ENDS, layers.NORMS, layers.ATTENTION, layers.HEAD_NORMS, layers.DENSE, MIXTRALS_EXPERTS, layers.EXPERTS
    ),
    about="Llama, Qwen2, Qwen3, Mixtral and Qwen3-MoE from Megatron",
    recognises=lambda facts: layers.family(facts) == "plain",
    architecture=Derived(architecture),
    reference=forward,
    facts=layers.FACTS,
    config={
        **layers.CONFIG,
        "intermediate_size": Derived(
            lambda f: expert_width(f) if MIXTRAL(f) else f.settings["ffn_hidden_size"], "ffn_hidden_size"
        ),
        "head_dim": layers.HEAD_SIZE,
        **BIASES,
        "sliding_window": Derived(None, "Megatron has no window here", when=MIXTRAL),
        "num_local_experts": Derived(mixtrals_experts, when=MIXTRAL),
        "num_experts": Read(
            absent=Derived(lambda facts: facts.shape(layers.ROUTER + ".weight")[0], "the router"), when=QWEN3_MOE
        ),
        "num_experts_per_tok": Read("moe_router_topk", when=MOE),
        "moe_intermediate_size": Derived(expert_width, "moe_ffn_hidden_size", when=QWEN3_MOE),
        "norm_topk_prob": Derived(normalises_routing, "moe_router_pre_softmax", when=QWEN3_MOE),
        "mlp_only_layers": Derived(layers.dense_layers, "the tensors", when=QWEN3_MOE),
    },
    supported=args_of.SUPPORTED,
    known=args_of.known,
    suspect=args_of.SUSPECT,
)
