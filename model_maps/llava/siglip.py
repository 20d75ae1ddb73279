"""LLaVA-NeXT and OneVision with a SigLIP tower, as transformers' LlavaOnevision or Llava."""

import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from model_maps.llava import common, forward
from model_maps.llava.common import IMAGE, any_resolution
from porting.reference import Batch, Params, Weights
from porting.rules import Derived, Dialect, Facts, Tokens, Tower, TowerFiles, Unused

VIDEO = "<video>"
PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 3, "do_convert_rgb": True}
"""LLaVA's code has these built in, and does not read the tower's own."""


def has_siglip(config: Mapping[str, Any]) -> bool:
    return common.is_llavas(config) and common.names_siglip(config)


def kept_layers(tower_config: Mapping[str, Any]) -> int:
    return tower_config.get("num_hidden_layers", 12) - 1


def place_in_tower(name: str, tower: TowerFiles) -> str | Unused:
    name = name.removeprefix("vision_model.")
    part = name.partition(".")[0]
    if part in (*common.TEXT_SIDE_OF_TOWER, "head"):
        return Unused(part, "LLaVA uses only SigLIP's vision encoder, without its head")
    if name.startswith(f"encoder.layers.{kept_layers(tower.config.get('vision_config', tower.config))}."):
        return Unused("last layer", "LLaVA removes it")
    return "vision_model." + name


def vision_config(facts: Facts) -> dict[str, Any]:
    keys = common.tower_keys(facts)
    return keys | {
        "model_type": "siglip_vision_model",
        "num_hidden_layers": kept_layers(keys),
        "vision_use_head": False,
    }


def tile_size(facts: Facts) -> int:
    return facts["vision_config"].get("image_size", 224)


def aspect_ratio(facts: Facts) -> str:
    """Plain `anyres` never shrinks an image, which a limit of the most tiles that there can be does not either."""
    if (recorded := facts.settings["image_aspect_ratio"]) != "anyres":
        return recorded
    most_pixels = max(height * width for height, width in facts["image_grid_pinpoints"])
    return f"anyres_max_{most_pixels // tile_size(facts) ** 2}"


def video_token(facts: Facts) -> int:
    return facts.vocabulary.get(VIDEO, facts["image_token_index"] + 1)


def processor_files(facts: Facts) -> dict[str, Any]:
    """In the files that transformers 4 and 5 both read."""
    kind = "LlavaOnevision" if any_resolution(facts) else "Llava"
    pixels = PIXELS | {"size": dict.fromkeys(("height", "width"), tile_size(facts))}
    images = pixels | {"image_processor_type": f"{kind}ImageProcessor", "processor_class": f"{kind}Processor"}
    images["do_pad"] = facts.settings.get("image_aspect_ratio", "square") != "square"
    processor: dict[str, Any] = {"processor_class": f"{kind}Processor", "image_token": IMAGE}
    processor["vision_feature_select_strategy"] = "full"
    files = {"preprocessor_config.json": images, "processor_config.json": processor}
    if not any_resolution(facts):
        images["do_center_crop"] = False
        processor |= {"patch_size": common.patch_size(facts), "num_additional_image_tokens": 0}
        return files
    images["image_grid_pinpoints"] = facts["image_grid_pinpoints"]
    processor |= {"num_image_tokens": common.positions(facts), "video_token": VIDEO}
    processor["vision_aspect_ratio"] = facts["vision_aspect_ratio"]
    return files | {"video_preprocessor_config.json": pixels | {"video_processor_type": f"{kind}VideoProcessor"}}


# The reference, after siglip_encoder.py. It takes the last layer that is left, whatever the config selects.


def patch_features(tower: Weights, tile: Tensor, params: Params) -> Tensor:
    config = forward.tower_config(tower, params)
    x = forward.patches_of(tower, tile) + tower.tensor("embeddings.position_embedding")
    for layer in tower.layers("encoder.layers"):
        x = forward.tower_layer(layer, x, config, 1e-6, "gelu_pytorch_tanh")
    return x


def reference(model: Weights, batch: Batch, params: Params) -> Tensor:
    tiles = batch["pixel_values"].flatten(0, -4)
    features = [patch_features(model.at(forward.TOWER_MODULE), tile, params) for tile in tiles]
    ratio, most_tiles = params.setting("vision_aspect_ratio", "image_aspect_ratio", absent="square"), math.inf
    if ratio.startswith("anyres"):
        forward.expect_resolutions(model, params, tiles.shape[-1])
        if "<video>" in params.vocabulary:
            model.expect(video_token_index=params.given.get("video_token_index", params.vocabulary["<video>"]))
    if ratio.startswith("anyres_max_"):
        model.expect(vision_aspect_ratio=ratio)
        most_tiles = int(ratio.removeprefix("anyres_max_"))
    image = forward.image_embeddings(model.at("model"), features, batch, most_tiles)
    return forward.with_image(model, batch, params, image)


SIGLIP = Dialect(
    "llava-siglip",
    common.RULES,
    about="LLaVA-NeXT and OneVision with SigLIP",
    recognises=lambda facts: has_siglip(facts.settings),
    architecture=Derived(lambda facts: f"Llava{'Onevision' if any_resolution(facts) else ''}ForConditionalGeneration"),
    own_config=has_siglip,
    reference=reference,
    companions=[
        Tower(
            "mm_vision_tower",
            common.TOWER,
            place_in_tower,
            lambda tower: common.tower_settings(tower, "SigLIP"),
            common.tower_was_trained,
        ),
    ],
    overlay_adds=common.OVERLAY_ADDS,
    tokens=lambda facts: Tokens(appended=(IMAGE, VIDEO) if any_resolution(facts) else (IMAGE,)),
    files=processor_files,
    config={
        **common.CONFIG,
        "vision_config": Derived(vision_config, "the vision tower's config"),
        "video_token_index": Derived(video_token, "the new <video> token", when=any_resolution),
        "vision_aspect_ratio": Derived(aspect_ratio, "image_aspect_ratio", when=any_resolution),
        "image_seq_length": Derived(
            common.positions, "the vision tower's positions", when=lambda facts: not any_resolution(facts)
        ),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    },
    supported={
        **common.SUPPORTED,
        "image_aspect_ratio": lambda facts: bool(
            re.fullmatch(r"square|pad|anyres(_max_\d+)?", facts.settings["image_aspect_ratio"])
        ),
        "mm_patch_merge_type": lambda facts: (
            any_resolution(facts) or "unpad" not in facts.settings["mm_patch_merge_type"]
        ),
    },
    known=f"{common.KNOWN} mm_vision_select_*",
    leaves_behind=common.LEFT_BEHIND,
)
