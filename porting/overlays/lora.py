"""PEFT's LoRA adapters, and the tensors that are saved whole beside them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from porting.checkpoint import LIVE_MODULE, Checkpoint, without_wrappers
from porting.errors import BadInput, reading, some
from porting.overlays.lora_settings import contradiction, names_module, scale_of
from porting.rules.names import folded
from porting.sources.base import Tensors
from porting.tensors import Adapted, LazyTensor, Sum

PEFT_PREFIX = "base_model.model."
PART = re.compile(
    r"(.+)\.(lora_(?:[AB]|embedding_[AB]|magnitude_vector))(?:\.(?!weight$|bias$)([^.]+))?(\.weight|\.bias)?"
)


@dataclass
class Adapter:
    label: str
    settings: dict[str, Any] | None = None
    parts: dict[str, Tensors] = field(default_factory=dict)
    """By module: lora_A, lora_B and so on."""
    replacements: Tensors = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The whole model's config, if one was saved with the adapter."""

    def names(self) -> list[str]:
        return [_plain_name(module) + ".weight" for module in self.parts]

    def modules(self) -> list[str]:
        """As the adapter's config names them."""
        return [module.split(PEFT_PREFIX, 1)[-1] for module in self.parts]

    def fits(self, base: Checkpoint) -> bool:
        """Paddle may have the same names for matrices that lie the other way round."""
        return base.raw.framework in LIVE_MODULE and set(self.names()) <= set(base.tensors)


def _plain_name(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name.replace(PEFT_PREFIX, "", 1))


def separate(label: str, tensors: Tensors, settings: dict[str, Any] | None) -> tuple[Tensors, Adapter]:
    """A PEFT model's state as its base's tensors and its adapter."""
    base, adapter, adapter_names = {}, Adapter(label, settings), set()
    for wrapped, tensor in tensors.items():
        name = without_wrappers(wrapped)
        if part := PART.fullmatch(name):
            adapter.parts.setdefault(part[1], {})[part[2] + (".bias" if part[4] == ".bias" else "")] = tensor
            adapter_names.add(part[3])
        elif ".modules_to_save." in name:
            adapter.replacements[_plain_name(name)] = tensor
        else:
            base[_plain_name(name)] = tensor
    if len(adapter_names) > 1:
        raise BadInput(
            f"{label}: it holds the adapters {some(sorted(map(str, adapter_names)))}. Leave one with --drop."
        )
    return base, adapter


def holds_adapter(tensors: Tensors) -> bool:
    return any(PART.fullmatch(name) for name in tensors if ".lora_" in name)


def _adapted(base: LazyTensor, parts: Tensors, scale: float, is_conv1d: bool) -> LazyTensor:
    if "lora_embedding_A" in parts:
        if "lora_magnitude_vector" in parts:
            raise ValueError("DoRA on an embedding is not supported; merge it with peft")
        up, down, turned = parts["lora_embedding_A"].transpose(), parts["lora_embedding_B"].transpose(), False
    else:
        up, down = parts["lora_B"], parts["lora_A"]
        turned = is_conv1d if up.shape[0] == down.shape[1] else _is_turned(base, parts)
    matrix, lengths = base.transpose() if turned else base, parts.get("lora_magnitude_vector")
    if down.ndim != 2 or up.shape[1:] != down.shape[:1] or matrix.shape != (up.shape[0], down.shape[1]):
        raise ValueError(f"the base has {list(base.shape)}, and the adapter {list(up.shape)} by {list(down.shape)}")
    merged = Adapted(
        matrix.shape, torch.float32, matrix, up, down, scale, lengths and lengths.reshape(matrix.shape[:1])
    )
    return merged.transpose() if turned else merged


def _is_turned(base: LazyTensor, parts: Tensors) -> bool:
    """GPT-2 stores [in, out]. PEFT's fan_in_fan_out describes only the last module that it wrapped."""
    return "lora_A" in parts and base.shape[::-1] == (parts["lora_B"].shape[0], parts["lora_A"].shape[1]) != base.shape


def _check_targets(base: Checkpoint, adapter: Adapter) -> None:
    """peft would ignore tensors that the config does not name, and leave untrained the modules that have none."""
    settings, adapted = adapter.settings or {}, set(adapter.modules())
    targets = settings.get("target_modules")
    if not targets or targets == "all-linear" or settings.get("ensure_weight_tying"):
        return
    if strays := sorted(module for module in adapted if not names_module(targets, module)):
        raise contradiction(adapter.label, f"target_modules does not name {some(strays, 3)}")
    modules = [name.removesuffix(".weight") for name in base.tensors if name.endswith(".weight")]
    kinds = set(map(folded, adapted))
    lost = []
    if settings.get("layers_to_transform") is None and not settings.get("exclude_modules"):
        lost += [m for m in modules if folded(m) in kinds and m not in adapted and names_module(targets, m)]
    saved_whole = settings.get("modules_to_save")
    if isinstance(saved_whole, list) and not adapter.replacements:
        lost += [module for module in modules if names_module(saved_whole, module)]
    if lost:
        raise contradiction(adapter.label, f"it names {some(lost, 3)}, for which there are none")


def apply_adapter(base: Checkpoint, adapter: Adapter, rename: Callable[[str], str] = str) -> Checkpoint:
    """`rename` turns a name of the model that was trained into the base's."""
    settings, config = adapter.settings or {}, adapter.config or base.config
    tensors, round_to, changed_by = dict(base.tensors), dict(base.round_to), dict(base.changed_by)

    def change(name: str, tensor: LazyTensor, how: str) -> None:
        if name in base.tensors and tensor.dtype.is_floating_point:
            round_to.setdefault(name, base.tensors[name].dtype)
        tensors[name], changed_by[name] = tensor, how

    for name, tensor in adapter.replacements.items():
        name = rename(name)
        change(name, tensor, "from the adapter's files")
        own = base.tensors.get(name)
        if own and own.ndim == 2 and config and own.shape[0] == config.get("vocab_size") != tensor.shape[0]:
            config = config | {"vocab_size": tensor.shape[0]}
    names = dict(zip(adapter.parts, map(rename, adapter.names())))
    if absent := [name for name in names.values() if name not in tensors]:
        raise BadInput(
            f"{base.label} is not the base of {adapter.label}: it lacks {some(absent)}. Use the base that was trained."
        )
    with reading(adapter.label, "a LoRA adapter"):
        is_conv1d = bool(settings.get("fan_in_fan_out")) or (config or {}).get("model_type") == "gpt2"
        is_conv1d |= any(_is_turned(tensors[names[module]], parts) for module, parts in adapter.parts.items())
        _check_targets(base, adapter)
        for (module, parts), short_name in zip(adapter.parts.items(), adapter.modules()):
            name = names[module]
            rank = (parts.get("lora_A") or parts["lora_embedding_A"]).shape[0]
            scale = scale_of(adapter.label, settings, short_name, rank)
            if bool(settings.get("use_dora")) != ("lora_magnitude_vector" in parts):
                raise contradiction(adapter.label, f"use_dora does not fit the tensors of {short_name}")
            try:
                change(name, _adapted(tensors[name], parts, scale, is_conv1d), "merged with the LoRA")
                if "lora_B.bias" in parts:
                    if (bias := name.removesuffix("weight") + "bias") not in tensors:
                        raise ValueError("lora_bias needs a bias in the base, which has none")
                    change(bias, Sum.of(tensors[bias], parts["lora_B.bias"], scale), "merged with the LoRA")
            except ValueError as error:
                raise BadInput(f"{adapter.label} does not fit {base.label} at {name}: {error}.") from error

    if settings.get("ensure_weight_tying"):
        twins = {base.tensors[name].digest: name for name in changed_by if name in base.tensors}
        for name, tensor in base.tensors.items():
            if name not in changed_by and tensor.digest in twins:
                change(name, tensors[twins[tensor.digest]], "tied")
    return replace(base, tensors=tensors, round_to=round_to, changed_by=changed_by, config=config).recognised()
