"""GLM-4.5 under Megatron's names: ordinary attention, a sigmoid router and a shared expert."""

from torch import Tensor

from model_maps.megatron import args as args_of
from model_maps.megatron import layers
from model_maps.megatron.forward import SigmoidGpt
from porting.reference import Batch, Params, Weights
from porting.rules import Derived, Dialect, Read


def forward(model: Weights, batch: Batch, args: Params) -> Tensor:
    return SigmoidGpt(args, batch["position_ids"]).logits(model, batch["input_ids"])


GLM_MOE = Dialect(
    "megatron-glm",
    layers.with_prediction_layers(
        layers.ENDS, layers.NORMS, layers.ATTENTION, layers.HEAD_NORMS, layers.DENSE, layers.EXPERTS, [layers.ROUTER_BIAS],
        layers.shared_expert("mlp.shared_experts"),
    ),
    layers.NO_ROUTER_BIAS,
    about="GLM-4.5 from Megatron",
    recognises=lambda facts: layers.family(facts) == "shared expert",
    architecture="Glm4MoeForCausalLM",
    reference=forward,
    facts=layers.FACTS,
    config={
        **layers.CONFIG,
        **layers.SIGMOID_CONFIG,
        "head_dim": layers.HEAD_SIZE,
        "partial_rotary_factor": Read("rotary_percent", 1.0),
        "attention_bias": Derived(layers.has_qkv_bias, "the tensors"),
        "use_qk_norm": Derived(lambda facts: facts.has(layers.LAYER + "self_attention.q_layernorm"), "the tensors"),
    },
    supported={
        **layers.SIGMOID_SUPPORTED,
        "rotary_percent": lambda facts: facts.settings["rotary_percent"] == 1 or not facts.settings.get("rotary_interleaved"),
        "partial_rotary_factor": lambda facts: facts.settings["partial_rotary_factor"] == facts["partial_rotary_factor"],
    },
    known=args_of.known,
    suspect=args_of.SUSPECT,
)  # fmt: skip
