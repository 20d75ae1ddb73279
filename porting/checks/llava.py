"""LLaVA as its own code runs it: CLIP, the projector, and a language model given the joined embeddings."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from porting.checks.arithmetic import Arithmetic, Trace
from porting.checks.streamed import attach, in_memory_names, run_model
from porting.modeling.classes import built_in
from porting.modeling.config import build_config
from porting.modeling.meta_model import MetaModel
from porting.plan import Plan

TOWER = "model.vision_tower.vision_tower."


def _built(name: str, values: Mapping[str, Any]) -> MetaModel:
    architecture = built_in(name)
    assert architecture
    return MetaModel.build(architecture.model_class, build_config(architecture.model_class.config_class, values))


class Llava:
    def __init__(self, plan: Plan, arithmetic: Arithmetic) -> None:
        checkpoint = plan.checkpoint
        assert checkpoint.dialect
        self.tensors, self.arithmetic = checkpoint.tensors, arithmetic
        self.given = {key: value.value for key, value in checkpoint.stated().items()}
        self.config = checkpoint.settings_for(checkpoint.dialect) or {}
        self.image_token = plan.config["image_token_index"]
        self.tower = _built("CLIPVisionModel", self.config["vision_config"] | self._given_for("vision_config"))
        self.pixels, self.side = (
            self.tower.model.config.image_size,
            self.tower.model.config.image_size // self.tower.model.config.patch_size,
        )
        self.any_resolution = self.config.get("image_aspect_ratio") == "anyres"
        self.keeps_class_token = self.config.get("mm_vision_select_feature") == "cls_patch"

    def _given_for(self, part: str) -> dict[str, Any]:
        dotted = {
            key.removeprefix(part + "."): value for key, value in self.given.items() if key.startswith(part + ".")
        }
        return self.given.get(part, {}) | dotted

    def image_inputs(self) -> tuple[dict[str, Tensor], int]:
        """A picture of noise, and the number of tokens that it takes."""
        random = torch.Generator().manual_seed(0)
        if not self.any_resolution:
            return {
                "pixel_values": torch.randn(1, 3, self.pixels, self.pixels, generator=random)
            }, self.side**2 + self.keeps_class_token
        width, height = min(self.config["image_grid_pinpoints"], key=lambda size: size[0] * size[1])
        rows, columns = height // self.pixels, width // self.pixels
        pixels = torch.randn(1, 1 + rows * columns, 3, self.pixels, self.pixels, generator=random)
        tokens = self.side**2 + rows * self.side * (columns * self.side + 1)
        return {"pixel_values": pixels, "image_sizes": torch.tensor([[height, width]])}, tokens

    def _features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        arithmetic = self.arithmetic
        own = {name.removeprefix(TOWER): tensor for name, tensor in self.tensors.items() if name.startswith(TOWER)}
        pixels = inputs["pixel_values"].flatten(0, -4).to(arithmetic.device)
        states = attach(self.tower, in_memory_names(self.tower, own), arithmetic)(
            pixels, output_hidden_states=True
        ).hidden_states
        x = states[self.given.get("vision_feature_layer", self.config.get("mm_vision_select_layer", -1))]
        x = x if self.keeps_class_token else x[:, 1:]
        for name in ("model.mm_projector.", "model.mm_projector.0.", "model.mm_projector.2."):
            if name + "weight" in self.tensors:
                x = torch.nn.functional.gelu(x) if name.endswith("2.") else x
                x = arithmetic.linear(x, self.tensors[name + "weight"]) + arithmetic.whole(self.tensors[name + "bias"])
        if not self.any_resolution:
            return x[0]
        rows = int(inputs["image_sizes"][0, 0]) // self.pixels
        grid = (
            x[1:]
            .unflatten(0, (rows, -1))
            .unflatten(2, (self.side, self.side))
            .transpose(1, 2)
            .flatten(2, 3)
            .flatten(0, 1)
        )
        newline = arithmetic.whole(self.tensors["model.image_newline"]).expand(len(grid), 1, -1)
        return torch.cat([x[0], torch.cat([grid, newline], 1).flatten(0, 1)])

    def run(self, inputs: Mapping[str, Tensor], stage: str) -> Trace:
        family = "Mistral" if self.config.get("model_type") == "llava_mistral" else "Llama"
        table = self.tensors["model.embed_tokens.weight"]
        own = {"num_key_value_heads": self.config["num_attention_heads"]} | self.config | {"vocab_size": table.shape[0]}
        language = _built(f"{family}ForCausalLM", own | self._given_for("text_config"))
        ids = inputs["input_ids"].to(self.arithmetic.device)
        is_image = ids == self.image_token
        embeddings = self.arithmetic.rows(table, ids.masked_fill(is_image, 0))
        embeddings[is_image] = self._features(inputs)
        text = {key: inputs[key] for key in ("attention_mask", "position_ids")} | {"inputs_embeds": embeddings}
        return run_model(language, in_memory_names(language, self.tensors), text, self.arithmetic, stage)
