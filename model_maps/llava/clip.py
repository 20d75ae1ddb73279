"""LLaVA with a CLIP tower, v0 to 1.6 and XTuner's, as transformers' Llava or LlavaNext."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from model_maps.llava import common, forward, xtuner
from model_maps.llava.common import IMAGE, any_resolution
from porting.reference import Batch, Params, Weights, layer_norm
from porting.rules import Derived, Dialect, Facts, Read, Tokens, Tower, TowerFiles, Unused


def has_clip(config: Mapping[str, Any]) -> bool:
    return common.is_llavas(config) and not common.names_siglip(config)


def place_in_tower(name: str, tower: TowerFiles) -> str | Unused:
    part = name.partition(".")[0]
    if part in common.TEXT_SIDE_OF_TOWER:
        return Unused(part, "LLaVA uses only CLIP's vision encoder")
    return "vision_model." + name.removeprefix("vision_model.")


def image_features(facts: Facts) -> int:
    drops_class_token = facts["vision_feature_select_strategy"] == "default"
    return common.positions(facts) - 1 if drops_class_token else common.positions(facts)


def processor_files(facts: Facts) -> dict[str, Any]:
    """In the files that transformers 4 and 5 both read."""
    kind = "LlavaNext" if any_resolution(facts) else "Llava"
    images = {key: value for key, value in facts.settings["image_processor"].items() if not key.endswith("_type")}
    images |= {"image_processor_type": f"{kind}ImageProcessor", "processor_class": f"{kind}Processor"}
    images["do_pad"] = facts.settings.get("image_aspect_ratio") in ("pad", "anyres")
    if any_resolution(facts):
        images["image_grid_pinpoints"] = facts["image_grid_pinpoints"]
    processor = {
        "processor_class": f"{kind}Processor",
        "image_token": IMAGE,
        "patch_size": common.patch_size(facts),
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": facts["vision_feature_select_strategy"],
    }
    return {"preprocessor_config.json": images, "processor_config.json": processor}


# The reference, after the CLIP that LLaVA calls.


def patch_features(tower: Weights, tile: Tensor, params: Params) -> Tensor:
    config = forward.tower_config(tower, params)
    x = torch.cat([tower.tensor("embeddings.class_embedding")[None], forward.patches_of(tower, tile)])
    x = x + tower.tensor("embeddings.position_embedding")
    eps = config.setting("layer_norm_eps", absent=1e-5)
    x = layer_norm(x, tower.tensor("pre_layrnorm"), tower.bias("pre_layrnorm"), eps)
    layers = tower.layers("encoder.layers")
    depth = params.setting("vision_feature_layer", "mm_vision_select_layer", absent=-1) % (len(layers) + 1)
    for layer in layers[:depth]:
        x = forward.tower_layer(layer, x, config, 1e-5, "quick_gelu")
    selection = params.setting("vision_feature_select_strategy", "mm_vision_select_feature")
    return x if selection in ("full", "cls_patch") else x[1:]


def reference(model: Weights, batch: Batch, params: Params) -> Tensor:
    tiles = batch["pixel_values"].flatten(0, -4)
    features = [patch_features(model.at(forward.TOWER_MODULE), tile, params) for tile in tiles]
    if params.get("image_aspect_ratio") == "anyres":
        forward.expect_resolutions(model, params, tiles.shape[-1])
    return forward.with_image(model, batch, params, forward.image_embeddings(model.at("model"), features, batch))


LLAVA = Dialect(
    "llava",
    common.RULES,
    about="LLaVA with CLIP, v0 to 1.6 and XTuner's: whole, as a delta, as a LoRA or as a projector",
    recognises=lambda facts: has_clip(facts.settings),
    architecture=Derived(lambda facts: f"Llava{'Next' if any_resolution(facts) else ''}ForConditionalGeneration"),
    own_config=has_clip,
    reference=reference,
    companions=[
        Tower(
            "mm_vision_tower",
            common.TOWER,
            place_in_tower,
            lambda tower: common.tower_settings(tower, "CLIP"),
            common.tower_was_trained,
        ),
        common.PROJECTOR_ALONE,
        xtuner.BUNDLE,
    ],
    overlay_adds=common.OVERLAY_ADDS,
    tokens=Tokens(appended=(IMAGE,), pad_with_unknown=True),
    files=processor_files,
    config={
        **common.CONFIG,
        "vision_config": Derived(
            lambda facts: {"model_type": "clip_vision_model"} | common.tower_keys(facts), "the vision tower's config"
        ),
        "image_seq_length": Derived(image_features, "the vision tower's positions"),
        "vision_feature_layer": Read("mm_vision_select_layer", -1),
        "vision_feature_select_strategy": Read(
            "mm_vision_select_feature", "default", {"patch": "default", "cls_patch": "full"}.__getitem__
        ),
    },
    supported=common.SUPPORTED | {"image_aspect_ratio": ("square", "pad", "anyres")},
    known=common.KNOWN,
    leaves_behind=common.LEFT_BEHIND,
)
