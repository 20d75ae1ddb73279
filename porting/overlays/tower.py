"""The CLIP vision tower that a LLaVA checkpoint names and seldom holds."""

from dataclasses import dataclass, replace
from typing import Any

from porting.checkpoint import Checkpoint
from porting.errors import BadInput
from porting.sources.base import Tensors

PREFIX = "model.vision_tower.vision_tower."
TEXT_SIDE = ("text_model.", "text_projection.", "visual_projection.", "logit_scale")


@dataclass(frozen=True)
class Tower:
    label: str
    config: dict[str, Any]
    image_processor: dict[str, Any]
    tensors: Tensors
    """Empty if the checkpoint trained its own."""


def add_tower(checkpoint: Checkpoint, tower: Tower) -> Checkpoint:
    vision = tower.config.get("vision_config", tower.config)
    if tower.config.get("model_type") not in ("clip", "clip_vision_model"):
        raise BadInput(f"{tower.label}: LLaVA's tower is CLIP, and this is {tower.config.get('model_type')}.")
    tensors, dropped = dict(checkpoint.tensors), dict(checkpoint.dropped)
    if tower.tensors:
        if any(name.startswith(PREFIX) for name in tensors):
            dropped[PREFIX + "*"] = "a frozen copy of the tower, which LLaVA itself loads afresh"
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(PREFIX)}
        for name, tensor in tower.tensors.items():
            if name.startswith(TEXT_SIDE):
                dropped[f"the tower's {name.partition('.')[0]}"] = "LLaVA uses only CLIP's vision encoder"
            else:
                tensors[f"{PREFIX}vision_model.{name.removeprefix('vision_model.')}"] = tensor
    recorded = {**(checkpoint.recorded or {}), "vision_config": vision, "image_processor": tower.image_processor}
    return replace(checkpoint, tensors=tensors, dropped=dropped, recorded=recorded)
