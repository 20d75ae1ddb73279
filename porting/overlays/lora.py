"""PEFT's LoRA adapters, and the tensors that are saved whole beside them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from porting.checkpoint import Change, Checkpoint, Level, Naming, without_wrappers
from porting.errors import BadInput, ShapeError, reading, some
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
        return base.naming is not Naming.FRAMEWORK and set(self.names()) <= set(base.tensors)


@dataclass(frozen=True)
class Fit:
    """A base that is ready for an adapter, with what transformers knows of its model."""

    base: Checkpoint
    name_in_base: Callable[[str], str] = str
    """From a name in the model that was trained."""
    is_stored_turned: Callable[[str], bool] = lambda name: False
    """Whether a matrix lies as [in, out], as in transformers' Conv1D."""


def _plain_name(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name.replace(PEFT_PREFIX, "", 1))


def separate(label: str, tensors: Tensors, settings: dict[str, Any] | None) -> tuple[Tensors, Adapter]:
    """A PEFT model's state as its base's tensors and its adapter."""
    base, adapter, adapter_names = {}, Adapter(label, settings), set()
    for wrapped, tensor in tensors.items():
        name = without_wrappers(wrapped)
        if part := PART.fullmatch(name):
            module, kind, adapter_name, suffix = part.groups()
            key = f"{kind}.bias" if suffix == ".bias" else kind
            adapter.parts.setdefault(module, {})[key] = tensor
            adapter_names.add(adapter_name)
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


def _factors(parts: Tensors) -> tuple[LazyTensor, LazyTensor]:
    """The two matrices whose product is the update: up, then down."""
    if "lora_embedding_A" not in parts:
        return parts["lora_B"], parts["lora_A"]
    if "lora_magnitude_vector" in parts:
        raise ShapeError("DoRA on an embedding is not supported; merge it with peft")
    return parts["lora_embedding_A"].transpose(), parts["lora_embedding_B"].transpose()


def _fits_only_turned(base: LazyTensor, parts: Tensors) -> bool:
    if "lora_A" not in parts:
        return False
    update_shape = (parts["lora_B"].shape[0], parts["lora_A"].shape[1])
    return base.shape != update_shape and base.shape[::-1] == update_shape


def _adapted(base: LazyTensor, parts: Tensors, scale: float, squares_are_turned: bool) -> LazyTensor:
    up, down = _factors(parts)
    if "lora_A" in parts and up.shape[0] == down.shape[1]:
        is_turned = squares_are_turned
    else:
        is_turned = _fits_only_turned(base, parts)
    matrix = base.transpose() if is_turned else base
    if down.ndim != 2 or up.shape[1:] != down.shape[:1] or matrix.shape != (up.shape[0], down.shape[1]):
        raise ShapeError(f"the base has {list(base.shape)}, and the adapter {list(up.shape)} by {list(down.shape)}")
    lengths = parts.get("lora_magnitude_vector")
    if lengths is not None:
        lengths = lengths.reshape(matrix.shape[:1])
    merged = Adapted(matrix.shape, torch.float32, matrix, up, down, scale, lengths)
    return merged.transpose() if is_turned else merged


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


class _Merger:
    """The base's tensors while one adapter is merged into them."""

    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self.fit = fit
        self.adapter = adapter
        self.base = fit.base
        self.config = adapter.config or fit.base.settings[Level.CONFIG_FILE]
        self.tensors = dict(fit.base.tensors)
        self.round_to = dict(fit.base.round_to)
        self.changes: dict[str, Change] = {}

    def put(self, name: str, tensor: LazyTensor, change: Change) -> None:
        if name in self.base.tensors and tensor.dtype.is_floating_point:
            self.round_to.setdefault(name, self.base.tensors[name].dtype)
        self.tensors[name] = tensor
        self.changes[name] = change

    def replace_whole_tensors(self) -> None:
        for trained_name, tensor in self.adapter.replacements.items():
            name = self.fit.name_in_base(trained_name)
            self.put(name, tensor, Change.FROM_ADAPTER)
            own = self.base.tensors.get(name)
            is_vocabulary = own is not None and own.ndim == 2 and own.shape[0] == self.config.get("vocab_size")
            if is_vocabulary and tensor.ndim == 2:
                self.config = {**self.config, "vocab_size": tensor.shape[0]}

    def merge_modules(self) -> None:
        adapter, settings = self.adapter, self.adapter.settings or {}
        names = [self.fit.name_in_base(name) for name in adapter.names()]
        if absent := [name for name in names if name not in self.tensors]:
            raise BadInput(
                f"{self.base.label} is not the base of {adapter.label}: it lacks {some(absent)}. "
                "Use the base that was trained."
            )
        _check_targets(self.base, adapter)
        # PEFT's fan_in_fan_out describes only the last module that it wrapped.
        others_are_turned = bool(settings.get("fan_in_fan_out")) or any(
            _fits_only_turned(self.tensors[name], parts) for name, parts in zip(names, adapter.parts.values())
        )
        for name, module, parts in zip(names, adapter.modules(), adapter.parts.values()):
            rank = (parts.get("lora_A") or parts["lora_embedding_A"]).shape[0]
            scale = scale_of(adapter.label, settings, module, rank)
            if bool(settings.get("use_dora")) != ("lora_magnitude_vector" in parts):
                raise contradiction(adapter.label, f"use_dora does not fit the tensors of {module}")
            try:
                self._merge(name, parts, scale, others_are_turned or self.fit.is_stored_turned(name))
            except ShapeError as error:
                raise BadInput(f"{adapter.label} does not fit {self.base.label} at {name}: {error}.") from error

    def _merge(self, name: str, parts: Tensors, scale: float, squares_are_turned: bool) -> None:
        self.put(name, _adapted(self.tensors[name], parts, scale, squares_are_turned), Change.LORA_MERGED)
        if "lora_B.bias" not in parts:
            return
        bias = name.removesuffix("weight") + "bias"
        if bias not in self.tensors:
            raise ShapeError("lora_bias needs a bias in the base, which has none")
        self.put(bias, Sum.of(self.tensors[bias], parts["lora_B.bias"], scale), Change.LORA_MERGED)

    def keep_ties(self) -> None:
        changed_twins = {self.base.tensors[name].digest: name for name in self.changes if name in self.base.tensors}
        for name, tensor in self.base.tensors.items():
            if name not in self.changes and tensor.digest in changed_twins:
                self.put(name, self.tensors[changed_twins[tensor.digest]], Change.TIED)

    def result(self) -> Checkpoint:
        return replace(
            self.base,
            tensors=self.tensors,
            round_to=self.round_to,
            changes={**self.base.changes, **self.changes},
            settings=self.base.settings.with_level(Level.CONFIG_FILE, self.config),
        ).recognised()


def apply_adapter(fit: Fit, adapter: Adapter) -> Checkpoint:
    merger = _Merger(fit, adapter)
    merger.replace_whole_tensors()
    with reading(adapter.label, "a LoRA adapter"):
        merger.merge_modules()
    if (adapter.settings or {}).get("ensure_weight_tying"):
        merger.keep_ties()
    return merger.result()
