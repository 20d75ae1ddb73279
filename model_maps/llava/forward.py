"""The reference that all LLaVAs share, after llava_arch.py and the text models that it calls."""

import math

import torch
from torch import Tensor

from model_maps.positions import rope_for, window_for
from porting.reference import Batch, Params, Weights, activation, attention, layer_norm, rms_norm, split_heads, swiglu

TOWER_MODULE = "model.vision_tower.vision_tower.vision_model"
SHRINKS_FROM = 1.1


def tower_config(tower: Weights, params: Params) -> Params:
    config = params.part("vision_config", params["vision_config"])
    for key in ("image_size", "layer_norm_eps"):
        if value := config.setting(key):
            tower.expect(**{f"vision_config.{key}": value})
    return config


def patches_of(tower: Weights, tile: Tensor) -> Tensor:
    kernel = tower.tensor("embeddings.patch_embedding")
    patches = torch.nn.functional.conv2d(tile, kernel, stride=kernel.shape[-1]).flatten(1).T
    return patches + tower.bias("embeddings.patch_embedding")


def tower_layer(layer: Weights, x: Tensor, config: Params, usual_eps: float, usual_activation: str) -> Tensor:
    eps = config.setting("layer_norm_eps", absent=usual_eps)
    head_size = x.shape[-1] // config.setting("num_attention_heads", absent=12)
    normed = layer_norm(x, layer.tensor("layer_norm1"), layer.bias("layer_norm1"), eps)
    q, k, v = (split_heads(layer.linear(normed, f"self_attn.{part}_proj"), head_size) for part in "qkv")
    x = x + layer.linear(attention(q, k, v, causal=False), "self_attn.out_proj")
    normed = layer_norm(x, layer.tensor("layer_norm2"), layer.bias("layer_norm2"), eps)
    hidden = activation(config.setting("hidden_act", absent=usual_activation), layer.linear(normed, "mlp.fc1"))
    return x + layer.linear(hidden, "mlp.fc2")


def projected(body: Weights, x: Tensor) -> Tensor:
    if body.has("mm_projector.2"):
        return body.linear(activation("gelu", body.linear(x, "mm_projector.0")), "mm_projector.2")
    return body.linear(x, "mm_projector", "mm_projector.0") if body.has("mm_projector", "mm_projector.0") else x


def shrunk(grid: Tensor, most_patches: float) -> Tensor:
    height, width, _ = grid.shape
    times = math.sqrt(height * width / most_patches)
    if times <= SHRINKS_FROM:
        return grid
    size = [int(height // times), int(width // times)]
    return torch.nn.functional.interpolate(grid.permute(2, 0, 1)[None], size, mode="bilinear")[0].permute(1, 2, 0)


def image_embeddings(body: Weights, features: list[Tensor], batch: Batch, most_tiles: float = math.inf) -> Tensor:
    """The whole image, then any tiles as one grid, with a newline after each row of patches."""
    whole, *parts = (projected(body, of_tile) for of_tile in features)
    if not parts:
        return whole
    side = math.isqrt(len(whole))
    tile_rows = int(batch["image_sizes"][0, 0]) // batch["pixel_values"].shape[-2]
    by_tile = torch.stack(parts).unflatten(0, (tile_rows, -1)).unflatten(2, (side, side))
    grid = shrunk(by_tile.transpose(1, 2).flatten(2, 3).flatten(0, 1), most_tiles * len(whole))
    newlines = body.tensor("image_newline").expand(len(grid), 1, -1)
    return torch.cat([whole, torch.cat([grid, newlines], 1).flatten(0, 1)])


def expect_resolutions(model: Weights, params: Params, tile: int) -> None:
    """The source lists widths first, or gives a range of tiles as text."""
    recorded = params["image_grid_pinpoints"]
    if isinstance(recorded, str):
        first, *_, last = (part.strip(" ()").split("x") for part in recorded.split(","))
        across, down = (range(int(low), int(high) + 1) for low, high in zip(first, last))
        recorded = [[tile * columns, tile * rows] for columns in across for rows in down]
    model.expect(image_grid_pinpoints=params.given.get("image_grid_pinpoints") or [size[::-1] for size in recorded])


def recorded_window(config: Params) -> int | None:
    is_mistral = "mistral" in config.get("model_type", "")
    return config.recorded.get("sliding_window", 4096) if is_mistral else None


def decoded(model: Weights, x: Tensor, positions: Tensor, config: Params) -> Tensor:
    eps = config.setting("rms_norm_eps", absent=1e-6)
    head_size = config.setting("head_dim") or x.shape[-1] // config.setting("num_attention_heads")
    rope = rope_for(config, positions, head_size, config.get("rope_theta", 1e4), config.get("rope_scaling"))
    model.expect(rms_norm_eps=eps)
    window = window_for(model, config, recorded_window(config))
    for layer in model.layers("model.layers"):
        normed = rms_norm(x, layer.tensor("input_layernorm"), eps)
        q, k, v = (split_heads(layer.linear(normed, f"self_attn.{part}_proj"), head_size) for part in "qkv")
        mixed = attention(rope.halves(q), rope.halves(k), v, window=window)
        x = x + layer.note("attention", layer.linear(mixed, "self_attn.o_proj"))
        normed = rms_norm(x, layer.tensor("post_attention_layernorm"), eps)
        hidden = swiglu(layer.linear(normed, "mlp.gate_proj"), layer.linear(normed, "mlp.up_proj"))
        x = x + layer.note("mlp", layer.linear(hidden, "mlp.down_proj"))
    return model.linear(rms_norm(x, model.tensor("model.norm"), eps), "lm_head", "model.embed_tokens")


def with_image(model: Weights, batch: Batch, params: Params, image: Tensor) -> Tensor:
    """The logits of a text in which the image takes the place of its tokens."""
    if "<image>" in params.vocabulary:
        model.expect(image_token_index=params.given.get("image_token_index", params.vocabulary["<image>"]))
    is_image = batch["image_mask"]
    x = model.lookup(batch["input_ids"].masked_fill(is_image, 0), "model.embed_tokens")
    x[is_image] = image
    model.note("embedding", x)
    return decoded(model, x, batch["position_ids"], params.part("text_config", params.recorded))
