"""PEFT's LoRA adapters, and the tensors that are saved whole beside them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import regex
import torch

from porting.checkpoint import LIVE_MODULE, Checkpoint, without_wrappers
from porting.errors import BadInput, reading, some
from porting.sources.base import Tensors
from porting.tensors import Adapted, LazyTensor, Sum

PEFT_PREFIX = "base_model.model."
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
PART = re.compile(
    r"(.+)\.(lora_(?:[AB]|embedding_[AB]|magnitude_vector))(?:\.(?!weight$|bias$)([^.]+))?(\.weight|\.bias)?"
)
UNDERSTOOD = """
    r lora_alpha alpha_pattern rank_pattern use_rslora use_dora fan_in_fan_out lora_bias bias modules_to_save
    ensure_weight_tying peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    target_modules exclude_modules layers_pattern layers_to_transform lora_dropout init_lora_weights eva_config
    megatron_core megatron_config qalora_group_size runtime_config
""".split()  # noqa: SIM905
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class Adapter:
    label: str
    settings: dict[str, Any] | None = None
    parts: dict[str, Tensors] = field(default_factory=dict)
    """By module: lora_A, lora_B and so on."""
    replacements: Tensors = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The whole model's config, where the adapter makes it another model."""

    def names(self) -> list[str]:
        return [_plain_name(module) + ".weight" for module in self.parts]

    def fits(self, base: Checkpoint) -> bool:
        """Paddle may have the same names for matrices that lie the other way round."""
        return base.saved.framework in LIVE_MODULE and set(self.names()) <= set(base.tensors)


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


def check_settings(adapter: Adapter) -> None:
    settings = adapter.settings
    if settings is None:
        if adapter.parts:
            raise BadInput(
                f"{adapter.label}: adapter_config.json, which has the LoRA's alpha, is missing. Put it there."
            )
        return
    odd = {key: value for key, value in settings.items() if value and key not in UNDERSTOOD}
    if settings.get("peft_type", "LORA") != "LORA":
        odd = {"peft_type": settings["peft_type"]}
    if settings.get("init_lora_weights", True) not in HARMLESS_STARTS:
        odd["init_lora_weights"] = settings["init_lora_weights"]
    if switches := some(f"{key}={value!s:.40}" for key, value in odd.items()):
        raise BadInput(
            f"{adapter.label}: the adapter uses {switches}, so adding "
            "B·A to the base would give a wrong model. Merge it with peft's merge_and_unload, then port the result."
        )


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    alpha = settings["lora_alpha"]
    for pattern, value in (settings.get("alpha_pattern") or {}).items():
        try:
            matches = regex.fullmatch(rf"(.*\.)?({pattern})", module.split(PEFT_PREFIX, 1)[-1], timeout=1)
        except (regex.error, TimeoutError) as error:
            raise ValueError(f"the alpha_pattern {pattern!r} cannot be matched") from error
        if matches:
            alpha = value
            break
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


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


def _with_head(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """A tied head is often not stored. An adapter on it or on the embedding alone parts the two."""
    config = base.given.config or base.config or {}
    is_tied = config.get("tie_word_embeddings", not config) and "Classification" not in str(config.get("architectures"))
    if is_tied and EMBEDDING in base.tensors and {EMBEDDING, HEAD} & {*adapter.names(), *adapter.replacements}:
        return replace(base, tensors={HEAD: base.tensors[EMBEDDING]} | base.tensors)
    return base


def apply_adapter(base: Checkpoint, adapter: Adapter, rename: Callable[[str], str] = str) -> Checkpoint:
    """`rename` turns a name of the model that was trained into the base's."""
    settings, config = adapter.settings or {}, adapter.config or base.config
    base = _with_head(base, adapter)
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
        for module, parts in adapter.parts.items():
            name = names[module]
            scale = _scale(settings, module, (parts.get("lora_A") or parts["lora_embedding_A"]).shape[0])
            if bool(settings.get("use_dora")) != ("lora_magnitude_vector" in parts):
                raise ValueError(f"use_dora and the tensors of {module} disagree")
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
