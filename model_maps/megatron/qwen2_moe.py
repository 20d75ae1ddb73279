"""Qwen2-MoE under Megatron's names: a softmax router, and a shared expert with a gate of its own."""

from torch import Tensor

from model_maps import decoder as to
from model_maps.megatron import args as args_of
from model_maps.megatron import layers
from model_maps.megatron.forward import Gpt
from porting.reference import Batch, Params, Weights
from porting.rules import Derived, Dialect, Read, Rows, Rule


class GatedSharedGpt(Gpt):
    def mixture(self, module: Weights, x: Tensor) -> Tensor:
        shared = module.at("shared_experts")
        return super().mixture(module, x) + shared.product(x, "gate_weight").sigmoid() * self.mlp(shared, x)

    def expect_config(self, model: Weights) -> None:
        """Its config has a window of 0 where there is none."""
        model.expect(rms_norm_eps=self.eps, use_sliding_window=False)


def forward(model: Weights, batch: Batch, args: Params) -> Tensor:
    return GatedSharedGpt(args, batch["position_ids"]).logits(model, batch["input_ids"])


QWEN2_MOE = Dialect(
    "megatron-qwen2-moe",
    layers.with_prediction_layers(
        layers.ENDS, layers.NORMS, layers.ATTENTION, layers.DENSE, layers.EXPERTS, layers.shared_expert("mlp.shared_expert"),
        [Rule(layers.SHARED + "gate_weight", to.LAYER + "mlp.shared_expert_gate.weight")],
    ),
    about="Qwen2-MoE from Megatron",
    recognises=lambda facts: layers.family(facts) == "gated shared expert",
    architecture="Qwen2MoeForCausalLM",
    reference=forward,
    facts=layers.FACTS,
    config={
        **layers.CONFIG,
        "head_dim": layers.HEAD_SIZE,
        "qkv_bias": Derived(layers.has_qkv_bias, "the tensors"),
        "num_experts": Read(),
        "num_experts_per_tok": Read("moe_router_topk"),
        "moe_intermediate_size": Derived(layers.expert_width, "moe_ffn_hidden_size"),
        "shared_expert_intermediate_size": Rows(layers.SHARED + "linear_fc2.weight", 1),
        "norm_topk_prob": Derived(layers.normalises_routing, "moe_router_pre_softmax"),
        "mlp_only_layers": Derived(layers.dense_layers, "the tensors"),
    },
    supported=args_of.supported_with("moe_shared_expert_intermediate_size"),
    known=args_of.known,
    suspect=args_of.SUSPECT,
)  # fmt: skip
