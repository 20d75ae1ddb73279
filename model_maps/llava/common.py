"""The text model and the projector, which are the same under any tower."""

import re
from collections.abc import Mapping
from typing import Any

from porting.rules import (
    Derived, Drop, Facts, Fill, Projector, Read, Resized, Rule, TowerFiles, Unsupported, identity, zeros,
)  # fmt: skip

TOWER = "model.vision_tower.vision_tower."
TEXT_SIDE_OF_TOWER = ("text_model", "text_projection", "visual_projection", "logit_scale", "logit_bias")
IMAGE = "<image>"
PROJECTOR = "multi_modal_projector.linear_"
TEXT_KEYS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    max_position_embeddings rms_norm_eps rope_theta rope_scaling attention_bias mlp_bias bos_token_id eos_token_id
    pad_token_id
""".split()  # noqa: SIM905
VISION_KEYS = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size hidden_act
    layer_norm_eps
""".split()  # noqa: SIM905
WITH_NEW_ROWS = Resized(lambda facts: facts["text_config"]["vocab_size"], grow=2)


def is_llavas(config: Mapping[str, Any]) -> bool:
    return "mm_vision_tower" in config and "text_config" not in config


def names_siglip(config: Mapping[str, Any]) -> bool:
    """LLaVA's code chooses the kind of tower by its name."""
    return "siglip" in str(config.get("mm_vision_tower")).lower()


def tower_settings(tower: TowerFiles, kind: str) -> dict[str, Any]:
    recorded = tower.config.get("model_type")
    if recorded not in (kind.lower(), f"{kind.lower()}_vision_model"):
        raise Unsupported(f"the model_type of {tower.label}", recorded, f"is not {kind}")
    return {"vision_config": tower.config.get("vision_config", tower.config), "image_processor": tower.image_processor}


def tower_was_trained(config: Mapping[str, Any]) -> bool:
    return bool(config.get("unfreeze_mm_vision_tower")) or "mm_vision_tower" in str(config.get("mm_tunable_parts"))


def any_resolution(facts: Facts) -> bool:
    is_any = str(facts.settings.get("image_aspect_ratio")).startswith("anyres")
    if is_any and facts.settings.get("mm_patch_merge_type") != "spatial_unpad":
        raise Unsupported("mm_patch_merge_type", facts.settings.get("mm_patch_merge_type", "flat"))
    return is_any


def resolutions(facts: Facts) -> list[list[int]]:
    """As heights and widths. The source lists widths first, or gives a range of tiles, as in `(1x1),...,(6x6)`."""
    sizes = facts.settings["image_grid_pinpoints"]
    if not isinstance(sizes, str):
        return [[height, width] for width, height in sizes]
    corners = [(int(across), int(down)) for across, down in re.findall(r"\((\d\d?)x(\d\d?)\)", sizes)]
    if not corners:
        raise Unsupported("image_grid_pinpoints", sizes, "is neither a list of sizes nor a range of tiles")
    (left, top), (right, bottom) = corners[0], corners[-1]
    tile = facts["vision_config"].get("image_size", 224)
    return [[tile * down, tile * across] for across in range(left, right + 1) for down in range(top, bottom + 1)]


def one_layer_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") != "mlp2x_gelu"


def no_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") == "identity"


def rows(facts: Facts) -> int:
    return facts.shape("model.embed_tokens")[0]


def classes(facts: Facts) -> str:
    return str(facts.settings.get("architectures") or "")


def has_plain_text_model(facts: Facts) -> bool:
    """Releases have the model type `llava` whatever their text model is, and only the class tells."""
    return not re.search("Moe|Mixtral|Gemma|Mpt|Phi|Qwen3", classes(facts), re.IGNORECASE)


def text_config(facts: Facts) -> dict[str, Any]:
    settings = facts.settings
    last_token = max(facts[key] for key in facts.table if key.endswith("_token_index") and facts.applies(key))
    text = {"rope_theta": 1e4} | {key: settings[key] for key in TEXT_KEYS if settings.get(key) is not None}
    text |= {"model_type": "llama", "vocab_size": max(rows(facts), last_token + 1)}
    if "mistral" in settings.get("model_type", ""):
        text |= {"model_type": "mistral", "sliding_window": settings.get("sliding_window", 4096)}
    elif "qwen" in settings.get("model_type", "") or "Qwen" in classes(facts):
        text |= {"model_type": "qwen2"}
    return text | {"tie_word_embeddings": facts["tie_word_embeddings"]}


def tower_keys(facts: Facts) -> dict[str, Any]:
    tower = facts.settings["vision_config"]
    return {key: tower[key] for key in VISION_KEYS if key in tower}


def positions(facts: Facts) -> int:
    return facts.shape("{rest}.embeddings.position_embedding.weight")[0]


def patch_size(facts: Facts) -> int:
    return facts.shape("{rest}.patch_embedding.weight")[-1]


RULES: list[Rule | Fill] = [
    Drop(("{rest}.rotary_emb.inv_freq", "{rest}.position_ids"), "computed from the config", buffer=True),
    Rule("model.embed_tokens", "language_model.model.embed_tokens", layout=WITH_NEW_ROWS),
    Rule("model.layers.{rest}", "language_model.model.layers.{rest}"),
    Rule("model.norm", "language_model.model.norm"),
    Rule("lm_head", "language_model.lm_head", layout=WITH_NEW_ROWS),
    Rule(("model.mm_projector", "model.mm_projector.0"), PROJECTOR + "1"),
    Rule("model.mm_projector.2", PROJECTOR + "2"),
    Fill(PROJECTOR + "1.weight", identity, "the source has no projector", no_projector),
    Fill(PROJECTOR + "1.bias", zeros, "the source has no projector", no_projector),
    Fill(PROJECTOR + "2.weight", identity, "the source's projector has one layer", one_layer_projector),
    Fill(PROJECTOR + "2.bias", zeros, "the source's projector has one layer", one_layer_projector),
    Rule(TOWER + "vision_model.{rest}", "vision_tower.vision_model.{rest}"),
    Rule("model.image_newline", "image_newline", when=any_resolution),
]
PROJECTOR_ALONE = Projector("mm_projector.bin", "{rest}.mm_projector.{part}")
OVERLAY_ADDS = ("model.mm_projector.{rest}", "model.vision_tower.{rest}", "model.image_newline")
CONFIG: dict[str, Any] = {
    "text_config": Derived(text_config, "the flat keys"),
    "image_token_index": Derived(lambda facts: facts.vocabulary.get(IMAGE, rows(facts)), "the new <image> token"),
    "projector_hidden_act": Derived(
        lambda facts: "linear" if one_layer_projector(facts) else "gelu", "mm_projector_type"
    ),
    "image_grid_pinpoints": Derived(resolutions, "image_grid_pinpoints", when=any_resolution),
    "tie_word_embeddings": Read(absent=False),
}
SUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("s2", "mm_resampler_type", "use_sliding_window", "add_faster_video"), ()),
    "model_type": ("llama", "mistral", "qwen2", "llava", "llava_llama", "llava_mistral", "llava_qwen"),
    "architectures": has_plain_text_model,
    "mm_projector_type": ("linear", "identity", "mlp1x_gelu", "mlp2x_gelu"),
}
FOR_TRAINING_OR_VIDEO = """
    mm_newline_position use_pos_skipping pos_skipping_range s2_scales mm_perceiver_* mm_spatial_pool_*
"""
KNOWN = " ".join([*TEXT_KEYS, "rope_parameters sliding_window max_window_layers layer_types", FOR_TRAINING_OR_VIDEO])
LEFT_BEHIND = {"mm_projector.bin": "the projector of the first stage, which LLaVA does not load beside a later one"}
