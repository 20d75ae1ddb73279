"""The CLIP vision tower that a LLaVA checkpoint names and seldom holds."""

from dataclasses import dataclass, field, replace
from typing import Any

from porting.checkpoint import Checkpoint
from porting.errors import BadInput
from porting.sources.base import Tensors
from porting.tensors import equal, same_but_for_rounding

PREFIX = "model.vision_tower.vision_tower."
TEXT_SIDE = ("text_model.", "text_projection.", "visual_projection.", "logit_scale")


@dataclass(frozen=True)
class Tower:
    label: str
    config: dict[str, Any]
    image_processor: dict[str, Any]
    tensors: Tensors
    """Empty if the checkpoint says that it trained its own."""
    reads_values: bool = True
    _copies: dict[str, bool] = field(default_factory=dict)

    def has_copy_in(self, own: Tensors) -> bool:
        """Whether all these tensors equal the tower's. Training leaves no other sign in some checkpoints."""
        key = "".join(tensor.digest for tensor in own.values())
        if self.reads_values and key not in self._copies:
            original = self.under_llavas_names()
            self._copies[key] = all(
                name in original and equal(original[name], tensor, same_but_for_rounding)
                for name, tensor in own.items()
                if tensor.dtype.is_floating_point
            )
        return self._copies.get(key, True)

    def under_llavas_names(self) -> Tensors:
        return {
            f"{PREFIX}vision_model.{name.removeprefix('vision_model.')}": tensor
            for name, tensor in self.tensors.items()
            if not name.startswith(TEXT_SIDE)
        }


def add_tower(checkpoint: Checkpoint, tower: Tower) -> Checkpoint:
    vision = tower.config.get("vision_config", tower.config)
    if tower.config.get("model_type") not in ("clip", "clip_vision_model"):
        raise BadInput(f"{tower.label}: LLaVA's tower is CLIP, and this is {tower.config.get('model_type')}.")
    dropped = dict(checkpoint.dropped)
    own = {name: tensor for name, tensor in checkpoint.tensors.items() if name.startswith(PREFIX)}
    tensors = checkpoint.tensors | tower.under_llavas_names() | own
    if own and tower.tensors and tower.has_copy_in(own):
        tensors = checkpoint.tensors | tower.under_llavas_names()
        how = "it equals" if tower.reads_values else "it is used instead unless it equals"
        dropped[PREFIX + "*"] = f"a frozen copy: {how} the tower, but for rounding"
    elif own and tower.tensors:
        dropped["the tower's own tensors"] = "the checkpoint holds a tower that was trained"
    for name in filter(lambda name: name.startswith(TEXT_SIDE), tower.tensors):
        dropped[f"the tower's {name.partition('.')[0]}"] = "LLaVA uses only CLIP's vision encoder"
    recorded = {**(checkpoint.recorded or {}), "vision_config": vision, "image_processor": tower.image_processor}
    return replace(checkpoint, tensors=tensors, dropped=dropped, recorded=recorded)
