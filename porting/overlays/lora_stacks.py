"""Adapters on parameters that are no module's `weight`, such as a stack of all experts: peft's `target_parameters`."""

import re
from collections.abc import Iterator

import torch

from porting.errors import ShapeError
from porting.overlays.adapter import Adapter, plain_name
from porting.overlays.fit import TrainedModel
from porting.overlays.lora_settings import contradiction, names_module, scale_of
from porting.sources.base import Tensors
from porting.tensors import Adapted, Constant, LazyTensor, Shape, join

FIRST_TO_GO_BY_THE_MODULE = (0, 19)
"""Earlier releases of peft take every stack for [expert, in, out]."""


def low_rank(up: LazyTensor, down: LazyTensor, scale: float) -> LazyTensor:
    """The update alone."""
    if up.ndim != 2 or down.ndim != 2 or up.shape[1] != down.shape[0]:
        raise ShapeError(f"the factors {list(up.shape)} and {list(down.shape)} cannot be multiplied")
    shape = (up.shape[0], down.shape[1])
    return Adapted(shape, torch.float32, Constant(shape, torch.float32), up, down, scale)


def targeted_parameters(adapter: Adapter, model: TrainedModel) -> Iterator[tuple[str, str, Shape]]:
    """The key of each adapted one in `adapter.parts`, its name and its shape.

    peft wraps a module once for each, in the module's order, and each wrapper adds `.base_layer` to those inside.
    """
    wrappers: dict[str, list[str]] = {}
    for key in sorted(adapter.parts, key=len, reverse=True):
        wrappers.setdefault(plain_name(key), []).append(key)
    for module, keys in wrappers.items():
        own = {f"{module}.{name}": shape for name, shape in model.own_parameters(module).items()}
        targets = [name for name in own if names_module(adapter.setting("target_parameters"), name)]
        if targets and len(targets) != len(keys):
            raise contradiction(adapter.label, f"it names {len(targets)} parameters of {module}, and has {len(keys)}")
        yield from ((key, name, own[name]) for key, name in zip(keys, targets))


def _is_turned(adapter: Adapter, parts: Tensors, shape: Shape, module_says_so: bool) -> bool:
    if shape[1] != shape[2]:
        return parts["lora_A"].shape[1] == shape[1]
    release = tuple(map(int, re.findall(r"\d+", str(adapter.setting("peft_version")))[:2]))
    return module_says_so or release < FIRST_TO_GO_BY_THE_MODULE


def update_of(adapter: Adapter, key: str, name: str, shape: Shape, model: TrainedModel) -> LazyTensor:
    """The rows of `lora_A` go expert by expert. In the columns of `lora_B`, the experts take turns."""
    parts = adapter.parts[key]
    up, down = parts["lora_B"], parts["lora_A"]
    experts = shape[0] if len(shape) == 3 else 1
    rank = down.shape[0] // experts
    scale = scale_of(adapter.label, adapter.settings or {}, name, rank)
    ups = [up.transpose().reorder_rows(experts, [number]).transpose() for number in range(experts)]
    updates = [low_rank(*factors, scale) for factors in zip(ups, down.split([rank] * experts))]
    if len(shape) == 3:
        if _is_turned(adapter, parts, shape, model.has_turned_stacks(name.rpartition(".")[0])):
            updates = [update.transpose() for update in updates]
        updates = [update.reshape((1, *update.shape)) for update in updates]
    whole = join(updates)
    if whole.shape != shape:
        raise ShapeError(f"the base has {list(shape)}, and the adapter gives {list(whole.shape)}")
    return whole
