"""Llama and Qwen2 from PaddleNLP."""

from typing import Any

from model_maps import decoder as to
from model_maps import paddle
from porting.rules import Derived, Dialect, Facts, Unsupported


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
    theta, size = paddle.CONFIG["rope_theta"].resolve("rope_theta", facts).value, facts["head_dim"]
    return (
        theta * facts.settings["rope_scaling_factor"] ** (size / (size - 2)) if scaling_kind(facts) == "ntk" else theta
    )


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


PADDLENLP = Dialect(
    "paddlenlp",
    paddle.RULES,
    about="Llama and Qwen2 from PaddleNLP, fused or not",
    recognises=lambda facts: paddle.family(facts) in ("llama", "qwen2"),
    architecture=Derived(lambda facts: paddle.family(facts).capitalize() + "ForCausalLM"),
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
