"""Finding the model's weights in a saved object that may also hold an optimizer and counters."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from porting import limits
from porting.containers.pickles import Opaque
from porting.errors import BadInput
from porting.sources.mmengine import model_settings
from porting.tensors import LazyTensor

KeyPath = tuple[str, ...]
OPTIMIZER = re.compile(r"optim(izer)?s?(_\d+|_states?|_state_dict)?")
MOMENTS = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


def leaves(saved: Any, file: object) -> dict[KeyPath, Any]:
    """Every tensor in nested dicts, by its keys. A tensor of a special kind stays an inert record."""
    found: dict[KeyPath, Any] = {}
    pending: list[tuple[KeyPath, Any]] = [((), saved)]
    seen = characters = 0
    while pending:
        path, value = pending.pop()
        if isinstance(value, Opaque) and value.entries:
            value = value.entries
        if isinstance(value, dict):
            seen += len(value)
            characters += len(value) * sum(map(len, path))
            if len(path) >= limits.NESTING or seen > limits.TENSORS or characters > limits.HEADER_BYTES:
                raise BadInput(
                    f"{file}: it is over the limit of {limits.NESTING} levels, {limits.TENSORS:,} entries "
                    f"or {limits.HEADER_BYTES:,} bytes of names."
                )
            pending += [((*path, str(key)), inner) for key, inner in reversed(value.items())]
        elif path and path[-1].endswith("_extra_state"):
            continue
        elif isinstance(value, LazyTensor) or (isinstance(value, Opaque) and _is_tensor(value)):
            found[path] = value
    return found


def _is_tensor(value: Opaque) -> bool:
    return value.name.startswith(("tensor ", "torch._utils._rebuild", "torch.distributed._shard"))


def ordinary_tensor(value: Any, name: str, file: object) -> LazyTensor:
    if isinstance(value, LazyTensor):
        return value
    if value.name.endswith("DTensor"):
        raise BadInput(f"{file}: {name} is one rank's part of a DTensor. Give the folder with the files of all ranks.")
    raise BadInput(
        f"{file}: {name} is a quantised, sparse or sharded tensor ({value.name}), which cannot be rebuilt. "
        "Save plain weights, or a distributed checkpoint."
    )


def pick_weights(axes: Mapping[KeyPath, int]) -> tuple[dict[str, KeyPath], dict[str, str]]:
    """Name the tensors in the innermost dict that holds all matrices, and say why the others are left out."""
    own = [path for path in axes if not (path[-1] in MOMENTS or any(map(OPTIMIZER.fullmatch, path[:-1])))]
    homes = [path[:-1] for path in own if axes[path] > 1] or [path[:-1] for path in own]
    home = tuple(keys[0] for keys in takewhile(lambda keys: len(set(keys)) == 1, zip(*homes)))
    inside = [path for path in own if path[: len(home)] == home and len(path) > len(home)]
    names = {".".join(path[len(home) :]): path for path in inside}
    if len(names) < len(inside):
        raise ValueError("two tensors have the same name")
    dropped = {".".join(path): "training state" for path in sorted(set(own) - set(inside))}
    if len(own) < len(axes):
        dropped[f"({len(axes) - len(own)} optimizer tensors)"] = "optimizer state"
    return names, dropped


@dataclass(frozen=True)
class SavedWeights:
    tensors: dict[str, LazyTensor]
    nesting: dict[str, KeyPath]
    """The keys under which each tensor lay."""
    dropped: dict[str, str]


def _beside_lightnings_model(saved: Any, paths: Iterable[KeyPath]) -> set[str]:
    """Lightning loads `state_dict`. Under weight averaging that is the average, and the rest serves to resume."""
    if not (isinstance(saved, dict) and {"pytorch-lightning_version", "state_dict"} <= saved.keys()):
        return set()
    return {path[0] for path in paths if path[0] != "state_dict" and not OPTIMIZER.fullmatch(path[0])}


def weights_in(saved: Any, file: object) -> SavedWeights:
    found = {path: value for path, value in leaves(saved, file).items() if path}
    others = _beside_lightnings_model(saved, found)
    axes = {path: getattr(value, "ndim", 2) for path, value in found.items() if path[0] not in others}
    names, dropped = pick_weights(axes)
    dropped |= {f"{key}.*": "training state; Lightning's model is `state_dict`" for key in sorted(others)}
    if not names:
        raise BadInput(f"{file}: it holds no model weights. Give the file with the model's state_dict().")
    return SavedWeights(
        {name: ordinary_tensor(found[path], name, file) for name, path in names.items()}, names, dropped
    )


def training_args(saved: Any) -> dict[str, Any] | None:
    """The settings that training loops save beside the weights."""
    if not isinstance(saved, dict):
        return None
    settings = model_settings(saved)
    for key in ("config", "hyper_parameters", "model_args", "args"):
        group = saved.get(key)
        if isinstance(group, Opaque):
            group = group.attributes
        if isinstance(group, dict):
            settings |= group
    return settings or None
