"""XTuner's LLaVA: one file with all that was trained over a text model and a CLIP tower."""

from collections.abc import Mapping
from typing import Any

from model_maps.llava.common import TOWER
from porting.rules import Bundle, BundlePart, Unsupported

KEYS = """
    type llm visual_encoder freeze_llm freeze_visual_encoder visual_select_layer pretrained_pth projector_depth llm_lora
    visual_encoder_lora use_activation_checkpointing
"""
"""The one that is left, max_position_embeddings, stretches RoPE as the model is built."""


def is_xtuners(settings: Mapping[str, Any]) -> bool:
    model = settings.get("model")
    return isinstance(model, dict) and str(model.get("type")).endswith("LLaVAModel")


def parts(settings: Mapping[str, Any]) -> list[BundlePart]:
    model = settings["model"]
    tower = model["visual_encoder"]
    if "CLIPVisionModel" not in tower["type"]:
        raise Unsupported("visual_encoder.type", tower["type"], "is not CLIP")
    for key, value in model.items():
        if value is not None and key not in KEYS.split():
            raise Unsupported(f"model.{key}", value)
    depth = model.get("projector_depth", 2)
    config = {
        "mm_vision_tower": tower["pretrained_model_name_or_path"],
        "mm_projector_type": f"mlp{depth}x_gelu",
        "mm_vision_select_layer": model.get("visual_select_layer", -2),
        "image_aspect_ratio": "pad",  # XTuner's chat and evaluation always pad
    }
    for_vision = {"projector.model.": "model.mm_projector.", "visual_encoder.": TOWER}
    return [
        BundlePart({"llm.": ""}, model.get("llm_lora")),
        BundlePart(for_vision, model.get("visual_encoder_lora"), config),
    ]


BUNDLE = Bundle(is_xtuners, parts, base=lambda settings: settings["model"]["llm"]["pretrained_model_name_or_path"])
