"""GPT-2 under Megatron's names: learned positions, LayerNorm, biases and a plain MLP."""

from torch import Tensor

from model_maps.megatron import args as args_of
from model_maps.megatron import layers
from model_maps.megatron.forward import Gpt
from model_maps.megatron.layers import LAYER
from porting.reference import Batch, Params, Weights, activation, attention, layer_norm, split_fused, split_heads
from porting.rules import COLUMNS, ROWS, Derived, Dialect, Facts, Fused, Read, Resized, Rule, Stacked, Transposed

TO, T = "transformer.h.{n}.", Transposed()
POSITIONS = ("embedding.position_embeddings", "language_model.embedding.position_embeddings")


def gelu(facts: Facts) -> str:
    """The fused kernel is the tanh form."""
    return "gelu_new" if facts.settings["bias_gelu_fusion"] or facts.settings.get("openai_gelu") else "gelu"


class Gpt2(Gpt):
    @property
    def heads(self) -> int:
        return self.args.setting("n_head", "num_attention_heads")

    @property
    def eps(self) -> float:
        return self.args.setting("layer_norm_epsilon", "norm_epsilon", "layernorm_epsilon")

    def expect_config(self, model: Weights) -> None:
        model.expect(layer_norm_epsilon=self.eps)

    def norm(self, module: Weights, x: Tensor, *names: str) -> Tensor:
        return layer_norm(x, module.tensor(*names), module.bias(*names), self.eps)

    def embedded(self, model: Weights, ids: Tensor) -> Tensor:
        return super().embedded(model, ids) + model.lookup(self.positions, *POSITIONS)

    def self_attention(self, module: Weights, x: Tensor, window: int | None) -> Tensor:
        parts = split_fused(module.column_parallel(x, "linear_qkv", "query_key_value"), (1, 1, 1), groups=self.heads)
        q, k, v = (split_heads(part, x.shape[-1] // self.heads) for part in parts)
        return module.row_parallel(attention(q, k, v), "linear_proj", "dense")

    def activate(self, fused: Tensor) -> Tensor:
        is_tanh = self.args.get("bias_gelu_fusion") or self.args.get("openai_gelu")
        return activation(self.args.given.get("activation_function") or ("gelu_new" if is_tanh else "gelu"), fused)


def forward(model: Weights, batch: Batch, args: Params) -> Tensor:
    return Gpt2(args, batch["position_ids"]).logits(model, batch["input_ids"])


GPT_2 = Dialect(
    "megatron-gpt2",
    Rule(layers.EMBEDDING, "transformer.wte", ROWS, Resized()),
    Rule(POSITIONS, "transformer.wpe"),
    Rule(layers.INPUT_NORM, TO + "ln_1"),
    Rule(LAYER + "self_attention.linear_qkv.layer_norm_{part}", TO + "ln_1.{part}"),
    Rule(layers.QKV, TO + "attn.c_attn", ROWS, (Fused((1, 1, 1), groups=lambda facts: facts["n_head"]), Stacked(), T)),
    Rule(layers.OUTPUT.source, TO + "attn.c_proj", COLUMNS, T),
    Rule(layers.MLP_NORM, TO + "ln_2"),
    Rule(LAYER + "mlp.linear_fc1.layer_norm_{part}", TO + "ln_2.{part}"),
    Rule(layers.FC1, TO + "mlp.c_fc", ROWS, T),
    Rule(layers.FC2, TO + "mlp.c_proj", COLUMNS, T),
    Rule(layers.FINAL_NORM, "transformer.ln_f"),
    layers.HEAD,
    about="GPT-2 from Megatron",
    recognises=lambda facts: layers.family(facts) == "learned positions",
    architecture="GPT2LMHeadModel",
    reference=forward,
    config={
        "vocab_size": layers.VOCABULARY,
        "n_positions": Derived(lambda facts: facts.shape(*POSITIONS)[0], "the table of positions"),
        "n_embd": Read("hidden_size"),
        "n_inner": Derived(lambda facts: facts.shape(*(name + ".weight" for name in layers.FC1))[0], "the tensors"),
        "n_layer": Read(("num_layers", "encoder_num_layers")),
        "n_head": Read("num_attention_heads"),
        "activation_function": Derived(gelu, "bias_gelu_fusion"),
        "layer_norm_epsilon": Derived(args_of.norm_epsilon),
        "tie_word_embeddings": layers.CONFIG["tie_word_embeddings"],
    },
    supported=args_of.supported_with(
        "openai_gelu",
        **dict.fromkeys(("swiglu", "use_rotary_position_embeddings", "layernorm_zero_centered_gamma", "apply_layernorm_1p"), ()),
        normalization=("LayerNorm",),
        position_embedding_type=("learned_absolute",),
    ),
    known=lambda args: f"{args_of.known(args)} openai_gelu",
    suspect=args_of.SUSPECT,
)  # fmt: skip
