"""Llama 4 whole: the text model and its vision half."""

import math
from typing import Any

import torch
from torch import Tensor

from model_maps import decoder as to
from model_maps.llama import meta
from model_maps.llama4 import text
from model_maps.llama4.tokenizer import SPECIAL
from porting.reference import Batch, Params, Rope, Weights, activation, layer_norm, plain_frequencies
from porting.rules import COLUMNS, ROWS, Derived, Dialect, Facts, Rule, Unsupported

ENCODER, ADAPTER = "vision_embeddings.vision_encoder.", "vision_embeddings.vision_adapter.mlp."
LAYER, TO = ENCODER + "transformer.resblocks.{n}.", "vision_model.model.layers.{n}."


def side_of(facts: Facts, key: str) -> int:
    size = facts.settings["vision_args"][key]
    if size["height"] != size["width"]:
        raise Unsupported(f"vision_args.{key}", size, "is not square")
    return size["height"]


def vision_config(facts: Facts) -> dict[str, Any]:
    args = facts.settings["vision_args"]
    width = int(args["mlp_ratio"] * args["dim"])
    if width != int(args["dim"] // args["pixel_shuffle_ratio"] ** 2):
        why = "does not give the width of the shuffled patches, and transformers has one setting for both"
        raise Unsupported("vision_args.mlp_ratio", args["mlp_ratio"], why)
    return {
        "model_type": "llama4_vision_model",
        "hidden_size": args["dim"],
        "intermediate_size": width,
        "num_hidden_layers": args["n_layers"],
        "num_attention_heads": args["n_heads"],
        "image_size": side_of(facts, "image_size"),
        "patch_size": side_of(facts, "patch_size"),
        "pixel_shuffle_ratio": args["pixel_shuffle_ratio"],
        "rope_theta": 1e4,
        **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), args["output_dim"]),
    }


def token(name: str) -> Derived:
    """The special tokens end the vocabulary."""
    from_end = len(SPECIAL) - SPECIAL.index(name)
    return Derived(lambda facts: facts.vocabulary.get(name, facts["vocab_size"] - from_end), f"the token {name}")


def processor_files(facts: Facts) -> dict[str, Any]:
    vision = facts["vision_config"]
    images = {
        "image_processor_type": "Llama4ImageProcessorFast",
        "processor_class": "Llama4Processor",
        "size": dict.fromkeys(("height", "width"), vision["image_size"]),
    }
    processor = {"processor_class": "Llama4Processor"} | {k: vision[k] for k in ("patch_size", "pixel_shuffle_ratio")}
    return {"preprocessor_config.json": images, "processor_config.json": processor}


# The reference, after vision/encoder.py and vision/embedding.py of llama-models.


def grid_rope(side: int, head_size: int, device: torch.device) -> Rope:
    """Columns and rows count from 1. The class token comes last, and is not rotated."""
    frequencies, places = plain_frequencies(head_size // 2, 1e4), torch.arange(side * side, device=device)
    across, down = Rope.at(places % side + 1, frequencies), Rope.at(places // side + 1, frequencies)
    return Rope(torch.nn.functional.pad(torch.cat([across.angles, down.angles], 1), (0, 0, 0, 1)))


def normed(module: Weights, x: Tensor, name: str) -> Tensor:
    return layer_norm(x, module.tensor(name), module.bias(name), 1e-5)


def two_layers(module: Weights, x: Tensor) -> Tensor:
    return module.row_parallel(activation("gelu", module.column_parallel(x, "c_fc")), "c_proj")


def patch_features(encoder: Weights, tile: Tensor, args: Params) -> Tensor:
    patch = args["patch_size"]["height"]
    patches = encoder.column_parallel(torch.nn.functional.unfold(tile, patch, stride=patch).T, "conv1._linear")
    x = torch.cat([patches, encoder.tensor("class_embedding")[None]]) + encoder.tensor("positional_embedding_vlm")
    head_size = x.shape[-1] // args.setting("num_attention_heads", "n_heads")
    rope = grid_rope(math.isqrt(len(patches)), head_size, x.device)
    x = normed(encoder, x, "ln_pre")
    for layer in encoder.layers("transformer.resblocks"):
        x = x + meta.self_attention(layer.at("attn"), normed(layer, x, "ln_1"), rope, head_size, None, causal=False)
        x = x + two_layers(layer.at("mlp"), normed(layer, x, "ln_2"))
    return normed(encoder, x, "ln_post")[:-1]


def shuffled(x: Tensor, ratio: float) -> Tensor:
    """Each square of neighbouring patches becomes one, row by row."""
    side, square = math.isqrt(len(x)), round(1 / ratio)
    by_square = x.reshape(side // square, square, side // square, -1).transpose(1, 2)
    return by_square.flatten(2).flatten(0, 1)


def tile_embeddings(model: Weights, tile: Tensor, args: Params) -> Tensor:
    features = patch_features(model.at("vision_embeddings.vision_encoder"), tile, args)
    squares = shuffled(features, args.setting("pixel_shuffle_ratio"))
    adapted = activation("gelu", two_layers(model.at("vision_embeddings.vision_adapter.mlp"), squares))
    return model.column_parallel(adapted, "vision_projection")


def forward(model: Weights, batch: Batch, params: Params) -> Tensor:
    args = params.part("vision_config", params["vision_args"])
    model.expect(**{"vision_config.image_size": args.given.get("image_size", args["image_size"]["height"])})
    for key, name in {"image": "<|patch|>", "boi": "<|image_start|>", "eoi": "<|image_end|>"}.items():
        if name in params.vocabulary:
            model.expect(**{f"{key}_token_index": params.given.get(f"{key}_token_index", params.vocabulary[name])})
    x = model.lookup_in_rows(batch["input_ids"], "tok_embeddings")
    x[batch["image_mask"]] = torch.cat([tile_embeddings(model, tile, args) for tile in batch["pixel_values"]])
    return text.decoded(model, x, batch["position_ids"], params.with_part("text_config"))


LLAMA_4 = Dialect(
    "llama4",
    to.under("language_model.", text.RULES),
    Rule(ENCODER + "conv1._linear", "vision_model.patch_embedding.linear", ROWS),
    Rule(ENCODER + "class_embedding", "vision_model.class_embedding"),
    Rule(ENCODER + "positional_embedding_vlm", "vision_model.positional_embedding_vlm"),
    Rule(ENCODER + "ln_pre", "vision_model.layernorm_pre"),
    Rule(LAYER + "ln_1", TO + "input_layernorm"),
    [Rule(LAYER + f"attn.w{part}", TO + f"self_attn.{part}_proj", ROWS) for part in "qkv"],
    Rule(LAYER + "attn.wo", TO + "self_attn.o_proj", COLUMNS),
    Rule(LAYER + "ln_2", TO + "post_attention_layernorm"),
    Rule(LAYER + "mlp.c_fc", TO + "mlp.fc1", ROWS),
    Rule(LAYER + "mlp.c_proj", TO + "mlp.fc2", COLUMNS),
    Rule(ENCODER + "ln_post", "vision_model.layernorm_post"),
    Rule(ADAPTER + "c_fc", "vision_model.vision_adapter.mlp.fc1", ROWS),
    Rule(ADAPTER + "c_proj", "vision_model.vision_adapter.mlp.fc2", COLUMNS),
    Rule("vision_projection", "multi_modal_projector.linear_1", ROWS),
    about="Llama 4 under Meta's names",
    recognises=lambda facts: text.is_llama_4(facts) and facts.has("vision_projection"),
    architecture="Llama4ForConditionalGeneration",
    reference=forward,
    rank_count=text.rank_count,
    files=processor_files,
    facts=text.CONFIG,
    config={
        "text_config": to.nested("llama4_text", text.CONFIG),
        "vision_config": Derived(vision_config, "vision_args"),
        "image_token_index": token("<|patch|>"),
        "boi_token_index": token("<|image_start|>"),
        "eoi_token_index": token("<|image_end|>"),
    },
    supported=text.SUPPORTED,
    known=f"{text.KNOWN} vision_args",
)
