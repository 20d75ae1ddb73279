"""Merging a LoRA adapter into its base."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from porting.checkpoint import Change, Checkpoint, Level
from porting.errors import BadInput, ShapeError, reading, some
from porting.overlays.adapter import Adapter
from porting.overlays.fit import Fit
from porting.overlays.lora_settings import contradiction, names_module, scale_of
from porting.overlays.lora_stacks import low_rank, targeted_parameters, update_of
from porting.overlays.token_rows import trained_tokens, with_rows
from porting.rules.names import folded
from porting.rules.settings import POSITION_WORDS, speaks_of
from porting.sources.base import Tensors
from porting.tensors import Adapted, LazyTensor, Sum, WithDelta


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
    if isinstance(targets, list) and all(len(target) == 1 for target in targets):
        return  # verl makes a list of the letters of "all-linear"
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


def _with_vocabulary(config: Mapping[str, Any], old_size: int, new_size: int) -> Mapping[str, Any]:
    if isinstance(config.get("text_config"), dict):
        config = {**config, "text_config": _with_vocabulary(config["text_config"], old_size, new_size)}
    return {**config, "vocab_size": new_size} if config.get("vocab_size") == old_size else config


def _described_by(adapter: Adapter, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An adapter that was trained on the text model alone has only that part's config."""
    text_config = config.get("text_config")
    if (
        adapter.config
        and isinstance(text_config, dict)
        and text_config.get("model_type") == adapter.config["model_type"]
    ):
        return {**config, "text_config": adapter.config}
    return adapter.config or config


class _Merger:
    """The base's tensors while one adapter is merged into them."""

    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self.fit = fit
        self.adapter = adapter
        self.base = fit.base
        self.config: Mapping[str, Any] = {
            **_described_by(adapter, fit.base.settings[Level.CONFIG_FILE]),
            **adapter.added_config,
        }
        self.tensors = dict(fit.base.tensors)
        self.round_to = dict(fit.base.round_to)
        self.changes: dict[str, Change] = {}

    def put(self, name: str, tensor: LazyTensor, change: Change) -> None:
        own = self.base.tensors.get(name)
        if own is not None and tensor.dtype.is_floating_point:
            self.round_to.setdefault(name, own.dtype)
        if own is not None and own.ndim == tensor.ndim == 2:
            self.config = _with_vocabulary(self.config, own.shape[0], tensor.shape[0])
        self.tensors[name] = tensor
        self.changes[name] = change

    def require(self, names: list[str]) -> None:
        if absent := [name for name in names if name not in self.tensors]:
            raise BadInput(
                f"{self.base.label} is not the base of {self.adapter.label}: it lacks {some(absent)}. "
                "Use the base that was trained."
            )

    @contextmanager
    def at(self, name: str) -> Iterator[None]:
        try:
            yield
        except ShapeError as error:
            raise BadInput(
                f"{self.adapter.label} does not fit {self.base.label} at {name}: {error}. "
                "Use the base that was trained."
            ) from error

    def add(self, updates: Tensors) -> None:
        self.require(list(updates))
        for name, update in updates.items():
            with self.at(name):
                self.put(name, WithDelta.of(self.tensors[name], update), Change.LORA_MERGED)

    def replace_whole_tensors(self) -> None:
        for trained_name, tensor in self.adapter.replacements.items():
            self.put(self.fit.name_in_base(trained_name), tensor, Change.FROM_ADAPTER)

    def replace_token_rows(self) -> None:
        modules = {self.fit.name_in_base(f"{module}.weight"): module for module in self.adapter.token_rows}
        self.require(list(modules))
        ties = self.fit.model.ties if self.fit.model else {}
        followers = {alias: modules[owner] for alias, owner in ties.items() if owner in modules}
        for name, module in (followers | modules).items():
            tokens = trained_tokens(self.adapter, module)
            with self.at(name):
                self.put(
                    name, with_rows(self.tensors[name], tokens, self.adapter.token_rows[module]), Change.ROWS_TRAINED
                )

    def merge_parameters(self) -> None:
        adapter, model = self.adapter, self.fit.model
        if not (model and adapter.setting("target_parameters")):
            return
        of_modules = dict(adapter.parts)
        for key, name, shape in targeted_parameters(adapter, model):
            with self.at(name):
                self.add(model.parts_on_disk(name, update_of(adapter, key, name, shape, model)))
            del of_modules[key]
        self.adapter = replace(adapter, parts=of_modules)

    def merge_modules(self) -> None:
        adapter, settings = self.adapter, self.adapter.settings or {}
        names = [self.fit.name_in_base(name) for name in adapter.names()]
        self.require(names)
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
            with self.at(name):
                self._merge(name, parts, scale, others_are_turned or self.fit.is_stored_turned(name))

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
        settings = self.base.settings.with_level(Level.CONFIG_FILE, self.config)
        if self.adapter.origin and settings[Level.RECORDED]:  # training may have stretched the context
            own = self.adapter.origin.settings[Level.RECORDED]
            of_positions = {key: value for key, value in own.items() if speaks_of(str(key), POSITION_WORDS)}
            settings = settings.with_level(Level.RECORDED, {**settings[Level.RECORDED], **of_positions})
        changes = {**self.base.changes, **self.changes}
        return replace(
            self.base, tensors=self.tensors, round_to=self.round_to, changes=changes, settings=settings
        ).recognised()


def updates_of(adapter: Adapter) -> Tensors:
    """What a framework's adapter adds to each of that framework's tensors."""
    updates = {}
    with reading(adapter.label, "a LoRA adapter"):
        for name, module, parts in zip(adapter.names(), adapter.modules(), adapter.parts.values()):
            if odd := parts.keys() - {"lora_A", "lora_B"}:
                raise BadInput(
                    f"{adapter.label}: {module} has a {min(odd)}. Give the base in the adapter's own format."
                )
            up, down = _factors(parts)
            update = low_rank(up, down, scale_of(adapter.label, adapter.settings or {}, module, down.shape[0]))
            updates[name] = update.transpose() if adapter.setting("fan_in_fan_out") else update
    return updates


def apply_adapter(fit: Fit, adapter: Adapter) -> Checkpoint:
    merger = _Merger(fit, adapter)
    merger.replace_whole_tensors()
    with reading(adapter.label, "a LoRA adapter"):
        merger.replace_token_rows()
        merger.add(adapter.updates)
        merger.merge_parameters()
        merger.merge_modules()
    if adapter.setting("ensure_weight_tying"):
        merger.keep_ties()
    return merger.result()
