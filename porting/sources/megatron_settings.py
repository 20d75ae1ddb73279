"""Megatron's settings, from wherever a training stack keeps them, under the keys of Megatron-LM's arguments."""

from collections.abc import Mapping
from typing import Any

from porting.errors import BadInput, reading, shortened
from porting.sources.base import Request
from porting.sources.state import training_args
from porting.storage import first_with

Settings = dict[str, Any]
BRIDGES_FILE = "run_config.yaml"
RENAMED = {
    "num_moe_experts": "num_experts",
    "bias_activation_fusion": "bias_gelu_fusion",
    "_target_": "config_class",
}
NEMOS_BANDS = ("scale_factor", "low_freq_factor", "high_freq_factor", "old_context_len")
BRIDGES_BANDS = (1, 4, 8192)


def _plain_values(config: Mapping[str, Any]) -> Settings:
    """A class, a function or a dtype is a mapping that names it. Nothing is imported."""
    return {
        RENAMED.get(key, key): value.get("_target_", value) if isinstance(value, dict) else value
        for key, value in config.items()
    }


def from_model_config(config: Mapping[str, Any]) -> Settings:
    """Bridge and NeMo record the fields of the model's config."""
    args = _plain_values(config)
    function, is_gated = str(args.pop("activation_func")).rpartition(".")[2], bool(args.pop("gated_linear_unit"))
    if (function, is_gated) not in (("silu", True), ("gelu", False)):
        raise BadInput(
            f"The source sets activation_func to {shortened(function)} with gated_linear_unit {is_gated}, which no "
            "model here has, so it cannot be converted exactly."
        )
    args["swiglu"] = is_gated
    args["group_query_attention"] = args.get("num_query_groups") is not None
    args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights")
    if args.get("multi_latent_attention"):
        args["original_max_position_embeddings"] = (
            args.get("original_max_position_embeddings") or args["max_position_embeddings"]
        )
    args["max_position_embeddings"] = args["seq_length"]
    if args.get("ffn_hidden_size") is None:
        args["ffn_hidden_size"] = 4 * args["hidden_size"]
    if args.pop("rope_scaling", None):
        args["rope_bands"] = [args["rope_scaling_factor"], *BRIDGES_BANDS]
    if "old_context_len" in args:
        args["rope_bands"] = [args.pop(key) for key in NEMOS_BANDS]
    return args


def recorded_settings(request: Request, state: Any, file: object) -> Settings | None:
    """None where the stack keeps only transformers' config, or nothing."""
    version = state.get("checkpoint_version")
    if args := training_args(state):
        if (version or 0) < 2:
            raise BadInput(
                f"{file}: before checkpoint_version 2, qkv had another order. Save it with a later Megatron-LM."
            )
        return args | {"checkpoint_version": version}
    context = first_with(request.side_folders, "context")
    with reading(request.folder, "a checkpoint whose YAML file describes its model"):
        if run := request.settings(BRIDGES_FILE):
            return from_model_config(run["model"]) | {"checkpoint_version": version or 3.0}
        if context and "model.yaml" in context / "context":
            return from_model_config((context / "context").settings("model.yaml")["config"]) | {
                "checkpoint_version": 3.0
            }
    return None
