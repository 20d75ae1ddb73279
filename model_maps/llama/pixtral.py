"""Pixtral and Mistral Small 3.1 as Mistral releases them, as transformers' Llava or Mistral3."""

from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.llama import meta
from porting.reference import Batch, Params, Rope, Weights, activation, plain_frequencies, rms_norm
from porting.rules import Assumed, Derived, Dialect, Facts, Read, RopePairs, Rule, Unsupported

LAYER, TO = "vision_encoder.transformer.layers.{n}.", "vision_tower.transformer.layers.{n}."
PROJECTOR = "multi_modal_projector."
TOWER_EPS = 1e-5
"""Built into Mistral's code."""
TOWER_KEYS = "hidden_size num_channels image_size patch_size intermediate_size num_hidden_layers num_attention_heads"
OTHER_TOWER_KEYS = """
    rope_theta image_token_id image_break_token_id image_end_token_id max_image_size adapter_bias mm_projector_id
    spatial_merge_size add_pre_mm_projector_layer_norm
"""
SAME_AS_MISTRAL = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
    hidden_act rms_norm_eps
"""
TEXT = {
    **{key: meta.META.config[key] for key in SAME_AS_MISTRAL.split()},
    "rope_theta": Read(absent=Assumed(1e6, "the default of Mistral's code"), convert=float),
    "max_position_embeddings": Read(
        ("max_position_embeddings", "max_seq_len"), Assumed(131072, "that of the releases")
    ),
    "sliding_window": Read(("sliding_window", "_sliding_window"), None, meta.one_window),
}


def tower(facts: Facts) -> dict[str, Any]:
    recorded = facts.settings["vision_encoder"]
    for key in recorded.keys() - {*TOWER_KEYS.split(), *OTHER_TOWER_KEYS.split()}:
        if recorded[key]:
            raise Unsupported(f"vision_encoder.{key}", recorded[key])
    return recorded


def merges_patches(facts: Facts) -> bool:
    merges, has_norm = tower(facts).get("mm_projector_id"), tower(facts).get("add_pre_mm_projector_layer_norm")
    if merges not in (None, "", "patch_merge") or bool(merges) != bool(has_norm):
        why = "fits no class: transformers has the patch merger with the norm before it, or neither"
        raise Unsupported("vision_encoder.mm_projector_id", merges, why)
    if has_norm and facts["rms_norm_eps"] != TOWER_EPS:
        why = f"would go to the projector's norm too in transformers, and that norm has {TOWER_EPS}"
        raise Unsupported("norm_eps", facts["rms_norm_eps"], why)
    return bool(merges)


def tower_head_size(facts: Facts) -> int:
    return tower(facts)["hidden_size"] // tower(facts)["num_attention_heads"]


def vision_config(facts: Facts) -> dict[str, Any]:
    return {key: tower(facts)[key] for key in TOWER_KEYS.split()} | {
        "model_type": "pixtral",
        "hidden_act": "silu",
        "rope_theta": float(tower(facts).get("rope_theta", 1e4)),
    }


def processor_files(facts: Facts) -> dict[str, Any]:
    recorded, patch = tower(facts), tower(facts)["patch_size"]
    images = {
        "image_processor_type": "PixtralImageProcessor",
        "processor_class": "PixtralProcessor",
        "size": {"longest_edge": recorded.get("max_image_size", recorded["image_size"])},
        "patch_size": {"height": patch, "width": patch},
    }
    merged = facts["spatial_merge_size"] if merges_patches(facts) else 1
    processor = {"processor_class": "PixtralProcessor", "patch_size": patch, "spatial_merge_size": merged}
    return {"preprocessor_config.json": images, "processor_config.json": processor}


# The reference, after vision_encoder.py of mistral-inference.


def grid_rope(rows: int, columns: int, head_size: int, theta: float, device: torch.device) -> Rope:
    """Rows take the even frequencies, and columns the odd ones."""
    frequencies, places = plain_frequencies(head_size, theta), torch.arange(rows * columns, device=device)
    down, across = Rope.at(places // columns, frequencies[::2]), Rope.at(places % columns, frequencies[1::2])
    return Rope(torch.cat([down.angles, across.angles], 1))


def patch_features(encoder: Weights, image: Tensor, config: Params) -> Tensor:
    """As [row, column, width]."""
    kernel = encoder.tensor("patch_conv")
    grid = torch.nn.functional.conv2d(image, kernel, stride=kernel.shape[-1]).permute(1, 2, 0)
    rows, columns, width = grid.shape
    head_size = width // config.setting("num_attention_heads")
    rope = grid_rope(rows, columns, head_size, config.setting("rope_theta", absent=1e4), image.device)
    x = rms_norm(grid.flatten(0, 1), encoder.tensor("ln_pre"), 1e-5)
    for layer in encoder.layers("transformer.layers"):
        normed = rms_norm(x, layer.tensor("attention_norm"), 1e-5)
        x = x + meta.self_attention(layer.at("attention"), normed, rope, head_size, None, causal=False)
        x = x + meta.feed_forward(layer.at("feed_forward"), rms_norm(x, layer.tensor("ffn_norm"), 1e-5))
    return x.unflatten(0, (rows, columns))


def image_embeddings(model: Weights, batch: Batch, params: Params) -> Tensor:
    config = params.part("vision_config", params["vision_encoder"])
    model.expect(**{"vision_config.image_size": config.setting("image_size")})
    model.expect(image_token_index=params.given.get("image_token_index", config.get("image_token_id", 10)))
    height, width = batch["image_sizes"][0].tolist()
    x = patch_features(model.at("vision_encoder"), batch["pixel_values"][0, :, :height, :width], config)
    if config.get("add_pre_mm_projector_layer_norm"):
        x = rms_norm(x, model.tensor("pre_mm_projector_norm"), 1e-5)
    if config.get("mm_projector_id") == "patch_merge":
        side = config.get("spatial_merge_size", 1)
        squares = torch.nn.functional.unfold(x.permute(2, 0, 1), side, stride=side).T
        x = model.linear(squares, "patch_merger.merging_layer")
    adapter = model.at("vision_language_adapter")
    return adapter.linear(activation("gelu", adapter.linear(x.flatten(0, -2), "w_in")), "w_out")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    x = meta.embedded(model, batch["input_ids"])
    x[batch["image_mask"]] = image_embeddings(model, batch, params)
    return meta.decoded(model, x, batch["position_ids"], params.with_part("text_config"))


PIXTRAL = Dialect(
    "pixtral",
    to.under("language_model.", meta.DENSE_RULES),
    Rule("vision_encoder.patch_conv", "vision_tower.patch_conv"),
    Rule("vision_encoder.ln_pre", "vision_tower.ln_pre"),
    Rule(LAYER + "attention_norm", TO + "attention_norm"),
    Rule(LAYER + "attention.wq", TO + "attention.q_proj", layout=RopePairs(tower_head_size)),
    Rule(LAYER + "attention.wk", TO + "attention.k_proj", layout=RopePairs(tower_head_size)),
    Rule(LAYER + "attention.wv", TO + "attention.v_proj"),
    Rule(LAYER + "attention.wo", TO + "attention.o_proj"),
    Rule(LAYER + "ffn_norm", TO + "ffn_norm"),
    Rule(LAYER + "feed_forward.w1", TO + "feed_forward.gate_proj"),
    Rule(LAYER + "feed_forward.w3", TO + "feed_forward.up_proj"),
    Rule(LAYER + "feed_forward.w2", TO + "feed_forward.down_proj"),
    Rule("pre_mm_projector_norm", PROJECTOR + "norm"),
    Rule("patch_merger.merging_layer", PROJECTOR + "patch_merger.merging_layer"),
    Rule("vision_language_adapter.w_in", PROJECTOR + "linear_1"),
    Rule("vision_language_adapter.w_out", PROJECTOR + "linear_2"),
    about="Pixtral and Mistral Small 3.1 under Mistral's names",
    recognises=lambda facts: facts.has("vision_encoder.ln_pre") and facts.has("tok_embeddings"),
    architecture=Derived(lambda facts: f"{'Mistral3' if merges_patches(facts) else 'Llava'}ForConditionalGeneration"),
    reference=forward,
    files=processor_files,
    facts=TEXT,
    config={
        "text_config": to.nested("mistral", TEXT),
        "vision_config": Derived(vision_config, "vision_encoder"),
        "image_token_index": Derived(lambda facts: tower(facts).get("image_token_id", 10), "vision_encoder"),
        "spatial_merge_size": Derived(
            lambda facts: tower(facts).get("spatial_merge_size", 1), "vision_encoder", when=merges_patches
        ),
        "multimodal_projector_bias": Derived(lambda facts: tower(facts).get("adapter_bias", True), "vision_encoder"),
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": Derived(lambda facts: "full", when=lambda facts: not merges_patches(facts)),
        "tie_word_embeddings": Derived(lambda facts: not facts.has("output"), "the tensors"),
    },
    supported={
        **dict.fromkeys(("moe", "quantization", "yarn", "llama_4_scaling"), ()),
        "sliding_window": lambda facts: len(set(meta.windows(facts))) == 1,
    },
    known="vision_encoder tied_embeddings",
)
