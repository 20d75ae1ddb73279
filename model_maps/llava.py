"""The original LLaVA, v0 to 1.6, as transformers' Llava or LlavaNext."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from model_maps.positions import rope_for, window_for
from porting.reference import Batch, Params, Weights, activation, attention, layer_norm, rms_norm, split_heads, swiglu
from porting.rules import (
    Derived, Dialect, Drop, Facts, Fill, Projector, Read, Resized, Rule, Tokens, Tower, TowerFiles, Unsupported, Unused,
    identity, zeros,
)  # fmt: skip

TOWER = "model.vision_tower.vision_tower."
TEXT_SIDE_OF_TOWER = ("text_model", "text_projection", "visual_projection", "logit_scale")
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
WITH_IMAGE_ROW = Resized(lambda facts: facts["text_config"]["vocab_size"], grow=1)


def is_llavas(config: Mapping[str, Any]) -> bool:
    return "mm_vision_tower" in config and "text_config" not in config


def place_in_tower(name: str, tower: TowerFiles) -> str | Unused:
    part = name.partition(".")[0]
    if part in TEXT_SIDE_OF_TOWER:
        return Unused(part, "LLaVA uses only CLIP's vision encoder")
    return "vision_model." + name.removeprefix("vision_model.")


def tower_settings(tower: TowerFiles) -> dict[str, Any]:
    kind = tower.config.get("model_type")
    if kind not in ("clip", "clip_vision_model"):
        raise Unsupported(f"the model_type of {tower.label}", kind, "is not CLIP")
    return {"vision_config": tower.config.get("vision_config", tower.config), "image_processor": tower.image_processor}


def tower_was_trained(config: Mapping[str, Any]) -> bool:
    return bool(config.get("unfreeze_mm_vision_tower")) or "mm_vision_tower" in str(config.get("mm_tunable_parts"))


def any_resolution(facts: Facts) -> bool:
    is_any = facts.settings.get("image_aspect_ratio") == "anyres"
    if is_any and facts.settings.get("mm_patch_merge_type") != "spatial_unpad":
        raise Unsupported("mm_patch_merge_type", facts.settings.get("mm_patch_merge_type", "flat"))
    return is_any


def one_layer_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") != "mlp2x_gelu"


def no_projector(facts: Facts) -> bool:
    return facts.settings.get("mm_projector_type") == "identity"


def rows(facts: Facts) -> int:
    return facts.shape("model.embed_tokens")[0]


def text_config(facts: Facts) -> dict[str, Any]:
    settings = facts.settings
    text = {"rope_theta": 1e4} | {key: settings[key] for key in TEXT_KEYS if settings.get(key) is not None}
    text |= {"model_type": "llama", "vocab_size": max(rows(facts), facts["image_token_index"] + 1)}
    if settings.get("model_type") == "llava_mistral":
        text |= {"model_type": "mistral", "sliding_window": settings.get("sliding_window", 4096)}
    return text | {"tie_word_embeddings": facts["tie_word_embeddings"]}


def vision_config(facts: Facts) -> dict[str, Any]:
    tower = facts.settings["vision_config"]
    return {"model_type": "clip_vision_model"} | {key: tower[key] for key in VISION_KEYS if key in tower}


def image_features(facts: Facts) -> int:
    positions = facts.shape("{rest}.embeddings.position_embedding.weight")[0]
    drops_class_token = facts["vision_feature_select_strategy"] == "default"
    return positions - 1 if drops_class_token else positions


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
        "patch_size": facts.shape("{rest}.patch_embedding.weight")[-1],
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": facts["vision_feature_select_strategy"],
    }
    return {"preprocessor_config.json": images, "processor_config.json": processor}


# The reference, after llava_arch.py and the CLIP and Llama that it calls.


def tower_layer(layer: Weights, x: Tensor, config: Params) -> Tensor:
    eps = config.setting("layer_norm_eps", absent=1e-5)
    head_size = x.shape[-1] // config.setting("num_attention_heads", absent=12)
    normed = layer_norm(x, layer.tensor("layer_norm1"), layer.bias("layer_norm1"), eps)
    q, k, v = (split_heads(layer.linear(normed, f"self_attn.{part}_proj"), head_size) for part in "qkv")
    x = x + layer.linear(attention(q, k, v, causal=False), "self_attn.out_proj")
    normed = layer_norm(x, layer.tensor("layer_norm2"), layer.bias("layer_norm2"), eps)
    hidden = activation(config.setting("hidden_act", absent="quick_gelu"), layer.linear(normed, "mlp.fc1"))
    return x + layer.linear(hidden, "mlp.fc2")


def patch_features(tower: Weights, tile: Tensor, params: Params) -> Tensor:
    config = params.part("vision_config", params["vision_config"])
    tower.expect(
        **{
            f"vision_config.{key}": config.setting(key)
            for key in ("image_size", "layer_norm_eps")
            if config.setting(key)
        }
    )
    kernel = tower.tensor("embeddings.patch_embedding")
    patches = torch.nn.functional.conv2d(tile, kernel, stride=kernel.shape[-1]).flatten(1).T
    x = torch.cat([tower.tensor("embeddings.class_embedding")[None], patches])
    x = x + tower.tensor("embeddings.position_embedding")
    x = layer_norm(
        x, tower.tensor("pre_layrnorm"), tower.bias("pre_layrnorm"), config.setting("layer_norm_eps", absent=1e-5)
    )
    layers = tower.layers("encoder.layers")
    depth = params.setting("vision_feature_layer", "mm_vision_select_layer", absent=-1) % (len(layers) + 1)
    for layer in layers[:depth]:
        x = tower_layer(layer, x, config)
    keeps_class_token = params.setting("vision_feature_select_strategy", "mm_vision_select_feature") in (
        "full",
        "cls_patch",
    )
    return x if keeps_class_token else x[1:]


def projected(body: Weights, x: Tensor) -> Tensor:
    if body.has("mm_projector.2"):
        return body.linear(activation("gelu", body.linear(x, "mm_projector.0")), "mm_projector.2")
    return body.linear(x, "mm_projector", "mm_projector.0") if body.has("mm_projector", "mm_projector.0") else x


def image_embeddings(body: Weights, batch: Batch, params: Params) -> Tensor:
    """With any resolution: the whole image, then its tiles as one grid, with a newline after each row of patches."""
    tower = body.at("vision_tower.vision_tower.vision_model")
    tiles = batch["pixel_values"].flatten(0, -4)
    whole, *parts = (projected(body, patch_features(tower, tile, params)) for tile in tiles)
    if params.get("image_aspect_ratio") != "anyres":
        return whole
    body.expect(
        image_grid_pinpoints=params.given.get("image_grid_pinpoints")
        or [size[::-1] for size in params["image_grid_pinpoints"]]
    )
    side = int(len(whole) ** 0.5)
    tile_rows = int(batch["image_sizes"][0, 0]) // tiles.shape[-2]
    by_tile = torch.stack(parts).unflatten(0, (tile_rows, -1)).unflatten(2, (side, side))
    grid = by_tile.transpose(1, 2).flatten(2, 3).flatten(0, 1)
    newlines = body.tensor("image_newline").expand(len(grid), 1, -1)
    return torch.cat([whole, torch.cat([grid, newlines], 1).flatten(0, 1)])


def decoded(model: Weights, x: Tensor, positions: Tensor, config: Params) -> Tensor:
    eps = config.setting("rms_norm_eps", absent=1e-6)
    head_size = config.setting("head_dim") or x.shape[-1] // config.setting("num_attention_heads")
    rope = rope_for(config, positions, head_size, config.get("rope_theta", 1e4), config.get("rope_scaling"))
    model.expect(rms_norm_eps=eps)
    is_mistral = config.get("model_type") == "llava_mistral"
    window = window_for(model, config, config.recorded.get("sliding_window", 4096) if is_mistral else None)
    for layer in model.layers("model.layers"):
        normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
        q, k, v = (split_heads(layer.linear(normed, f"self_attn.{part}_proj"), head_size) for part in "qkv")
        mixed = attention(rope.halves(q), rope.halves(k), v, window=window)
        x = x + layer.note("attention", layer.linear(mixed, "self_attn.o_proj"))
        normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
        hidden = swiglu(layer.linear(normed, "mlp.gate_proj"), layer.linear(normed, "mlp.up_proj"))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.down_proj"))
    return model.linear(rms_norm(x, model.tensor("model.norm"), eps), "lm_head", "model.embed_tokens")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    if IMAGE in params.vocabulary:
        model.expect(image_token_index=params.given.get("image_token_index", params.vocabulary[IMAGE]))
    is_image = batch["image_mask"]
    x = model.lookup(batch["input_ids"].masked_fill(is_image, 0), "model.embed_tokens")
    x[is_image] = image_embeddings(model.at("model"), batch, params)
    model.note("embedding", x)
    return decoded(model, x, batch["position_ids"], params.part("text_config", params.recorded))


LLAVA = Dialect(
    "llava",
    Drop(("{rest}.rotary_emb.inv_freq", "{rest}.position_ids"), "computed from the config", buffer=True),
    Rule("model.embed_tokens", "language_model.model.embed_tokens", layout=WITH_IMAGE_ROW),
    Rule("model.layers.{rest}", "language_model.model.layers.{rest}"),
    Rule("model.norm", "language_model.model.norm"),
    Rule("lm_head", "language_model.lm_head", layout=WITH_IMAGE_ROW),
    Rule(("model.mm_projector", "model.mm_projector.0"), PROJECTOR + "1"),
    Rule("model.mm_projector.2", PROJECTOR + "2"),
    Fill(PROJECTOR + "1.weight", identity, "the source has no projector", no_projector),
    Fill(PROJECTOR + "1.bias", zeros, "the source has no projector", no_projector),
    Fill(PROJECTOR + "2.weight", identity, "the source's projector has one layer", one_layer_projector),
    Fill(PROJECTOR + "2.bias", zeros, "the source's projector has one layer", one_layer_projector),
    Rule(TOWER + "vision_model.{rest}", "vision_tower.vision_model.{rest}"),
    Rule("model.image_newline", "image_newline", when=any_resolution),
    about="LLaVA v0 to 1.6: whole, as a delta, as a LoRA or as a projector",
    recognises=lambda facts: is_llavas(facts.settings),
    architecture=Derived(lambda f: "LlavaNextForConditionalGeneration" if any_resolution(f) else "LlavaForConditionalGeneration"),
    own_config=is_llavas,
    reference=forward,
    companions=[
        Tower("mm_vision_tower", TOWER, place_in_tower, tower_settings, tower_was_trained),
        Projector("mm_projector.bin", "{rest}.mm_projector.{part}"),
    ],
    overlay_adds=("model.mm_projector.{rest}", "model.vision_tower.{rest}", "model.image_newline"),
    tokens=Tokens(appended=(IMAGE,), pad_with_unknown=True),
    files=processor_files,
    config={
        "text_config": Derived(text_config, "the flat keys"),
        "vision_config": Derived(vision_config, "the vision tower's config"),
        "image_token_index": Derived(lambda facts: facts.vocabulary.get(IMAGE, rows(facts)), "the new <image> token"),
        "image_seq_length": Derived(image_features, "the vision tower's positions"),
        "projector_hidden_act": Derived(lambda facts: "linear" if one_layer_projector(facts) else "gelu", "mm_projector_type"),
        "vision_feature_layer": Read("mm_vision_select_layer", -1),
        "vision_feature_select_strategy": Read("mm_vision_select_feature", "default", {"patch": "default", "cls_patch": "full"}.__getitem__),
        "image_grid_pinpoints": Read(convert=lambda sizes: [[height, width] for width, height in sizes], when=any_resolution),
        "tie_word_embeddings": Read(absent=False),
    },
    supported={
        "model_type": ("llama", "llava", "llava_llama", "llava_mistral"),
        "mm_projector_type": ("linear", "identity", "mlp1x_gelu", "mlp2x_gelu"),
        "image_aspect_ratio": ("square", "pad", "anyres"),
        "s2": (),
        "mm_resampler_type": (),
    },
    known=" ".join([*TEXT_KEYS, "sliding_window mm_newline_position use_pos_skipping pos_skipping_range s2_scales mm_perceiver_*"]),
    leaves_behind={"mm_projector.bin": "the projector of the first stage, which LLaVA does not load beside a later one"},
)  # fmt: skip
