"""Llama and Qwen2 from PaddleNLP."""

from typing import Any

from torch import Tensor

from model_maps import decoder as to
from model_maps import paddle
from model_maps.positions import Scaling, rope_for
from porting.reference import Batch, Params, Weights
from porting.rules import Derived, Dialect, Facts, TensorNames, Unsupported


def scaling_kind(facts: Facts) -> str | None:
    """PaddleNLP's Qwen2 keeps these settings and never uses them."""
    if not to.is_a("Llama")(facts):
        return None
    is_llama3 = (facts.settings.get("rope_scaling") or {}).get("rope_type") == "llama3"
    return "llama3" if is_llama3 else facts.settings.get("rope_scaling_type")


def is_applied_or_idle(facts: Facts) -> bool:
    """PaddleNLP looks at no other kind than Llama 3's. Its successor may."""
    return (
        not facts.settings["rope_scaling"]
        or scaling_kind(facts) == "llama3"
        or "paddleformers_version" not in facts.settings
    )


def rope_theta(facts: Facts) -> float:
    theta = paddle.recorded_theta(facts).resolve("rope_theta", facts).value
    if scaling_kind(facts) != "ntk":
        return theta
    size = facts["head_dim"]
    return theta * facts.settings["rope_scaling_factor"] ** (size / (size - 2))


def rope_scaling(facts: Facts) -> dict[str, Any] | None:
    match scaling_kind(facts):
        case None | "ntk":
            return None
        case "linear":
            return to.linear_scaling(facts.settings["rope_scaling_factor"])
        case "dynamic_ntk":
            return {"rope_type": "dynamic", "factor": float(facts.settings["rope_scaling_factor"])}
        case "llama3":
            return to.llama3_scaling(**facts.settings["rope_scaling"])
    raise Unsupported("rope_scaling_type", scaling_kind(facts))


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    """The reference. Only PaddleNLP's Llama scales its RoPE."""
    size, theta = paddle.head_size_of(params), paddle.theta_of(params)
    scaling: Scaling = None
    if params.get("model_type", "llama" if model.has("llama.norm") else "qwen2") == "llama":
        kind, factor = params.get("rope_scaling_type"), params.get("rope_scaling_factor")
        if params.get("rope_scaling", {}).get("rope_type") == "llama3":
            scaling = params["rope_scaling"]
        elif kind == "linear":
            scaling = {"rope_type": "linear", "factor": factor}
        elif kind == "ntk":
            theta *= factor ** (size / (size - 2))
    rope = rope_for(params, batch["position_ids"], size, theta, scaling)
    return paddle.Decoder(params, rope.halves).logits(model, model.at("llama", "qwen2", "model"), batch["input_ids"])


PADDLENLP = Dialect(
    "paddlenlp",
    paddle.RULES,
    about="Llama and Qwen2 from PaddleNLP, fused or not",
    recognises=lambda facts: paddle.family(facts) in ("llama", "qwen2"),
    architecture=Derived(lambda facts: paddle.family(facts).capitalize() + "ForCausalLM"),
    known_by=[TensorNames("paddle", "llama.{rest}"), TensorNames("paddle", "qwen2.{rest}")],
    reference=forward,
    rank_count=paddle.rank_count,
    config={
        **paddle.CONFIG,
        "rope_theta": Derived(rope_theta, "rope_theta and rope_scaling_type"),
        "rope_scaling": Derived(rope_scaling, "rope_scaling_type and rope_scaling"),
    },
    supported={
        **paddle.SUPPORTED,
        "rope_parameters": lambda facts: paddle.has_plain_rope(facts) or scaling_kind(facts) == "llama3",
        "rope_scaling": is_applied_or_idle,
        "alibi": (),
        "use_long_sequence_strategies": (),
        "use_sliding_window": (),
    },
    known=f"{paddle.KNOWN} rope_scaling rope_scaling_type rope_scaling_factor sliding_window max_window_layers",
)
