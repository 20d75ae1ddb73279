"""Images and sound for a probe. Configs do not state their inputs' shapes, so each kind has several guesses."""

from collections.abc import Iterator
from typing import Any

import torch

from porting.forward import Batch

USUAL_IMAGE_SIZE = 64
SOUND_SAMPLES = 8000
SOUND_FRAMES = 100


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _first(config: Any, *keys: str) -> Any:
    return next((getattr(config, key) for key in keys if getattr(config, key, None)), None)


def _part(config: Any, *names: str) -> Any:
    return _first(config, *names) or config


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _tiled_image(config: Any, channels: int, tile: int) -> Batch:
    """The whole image, then its tiles at the smallest resolution that the model has."""
    height, width = min(config.image_grid_pinpoints, key=lambda size: size[0] * size[1])
    tiles = (height // tile) * (width // tile)
    return {"pixel_values": _noise(1, 1 + tiles, channels, tile, tile), "image_sizes": torch.tensor([[height, width]])}


def images(config: Any, takes: set[str]) -> Iterator[Batch]:
    if "pixel_values" not in takes:
        return
    vision = _part(config, "vision_config", "encoder", "backbone_config")
    channels = _first(vision, "num_channels", "in_channels") or 3
    height, width = _pair(_first(vision, "image_size", "img_size") or USUAL_IMAGE_SIZE)
    patch = _pair(_first(vision, "patch_size") or 16)[0]
    merged = _first(vision, "spatial_merge_size") or _first(config, "spatial_merge_size") or 1
    rows, columns = 2 * merged, 3 * merged
    if _first(config, "image_grid_pinpoints"):
        yield _tiled_image(config, channels, height)
    if "image_grid_thw" in takes:
        values_in_patch = channels * (_first(vision, "temporal_patch_size") or 1) * patch * patch
        grid = torch.tensor([[1, rows, columns]])
        yield {"pixel_values": _noise(rows * columns, values_in_patch), "image_grid_thw": grid}
    if "image_sizes" in takes:
        sizes = torch.tensor([[rows * patch, columns * patch]])
        yield {"pixel_values": _noise(1, channels, rows * patch, columns * patch), "image_sizes": sizes}
    yield {"pixel_values": _noise(1, channels, height, width)}
    yield {"pixel_values": _noise(1, _first(vision, "num_frames") or 1, channels, height, width)}
    yield {"pixel_values": _noise(1, channels, 224, 224)}


def sounds(config: Any, takes: set[str]) -> Iterator[Batch]:
    audio = _part(config, "audio_config", "encoder_config", "encoder")
    bins = _first(audio, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim") or 80
    if "input_values" in takes:
        yield {"input_values": _noise(1, SOUND_SAMPLES)}
        yield {"input_values": _noise(1, _first(audio, "audio_channels") or 1, SOUND_SAMPLES)}
        yield {"input_values": _noise(1, _first(audio, "max_length") or SOUND_FRAMES, bins)}
    if "input_features" in takes:
        if positions := _first(audio, "max_source_positions"):
            yield {"input_features": _noise(1, bins, 2 * positions)}
        frames = _noise(1, SOUND_FRAMES, bins)
        yield {"input_features": frames}
        yield {"input_features": frames, "attention_mask": torch.ones(1, SOUND_FRAMES, dtype=torch.long)}
