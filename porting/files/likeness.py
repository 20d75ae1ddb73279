"""Whether another file holds the model that is being converted, perhaps rounded or under other names.

This compares samples, which tell a copy from a model that was trained further. It never decides a value of the output.
"""

from collections.abc import Mapping
from enum import Enum, auto

import torch

from porting.checkpoint import without_wrappers
from porting.tensors import LazyTensor, same_but_for_rounding

SAMPLE_VALUES = 1 << 14
FIRST_VALUES = 8
CONTAINER_PARTS = {"model", "module", "base_model", "base_layer", "default"}


class Likeness(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNRELATED = auto()


def _by_bare_name(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Wrappers and PEFT add these parts to a name."""
    bare = {}
    for name, tensor in tensors.items():
        if tensor.dtype.is_floating_point and tensor.numel:
            parts = [part for part in without_wrappers(name).split(".") if part not in CONTAINER_PARTS]
            bare[".".join(parts)] = tensor
    return bare


def _samples_agree(ours: LazyTensor, theirs: LazyTensor) -> bool:
    if ours.shape != theirs.shape:
        return False
    count = min(ours.numel, SAMPLE_VALUES)
    ours, theirs = ours.reshape([-1]), theirs.reshape([-1])
    starts = {0, (ours.numel - count) // 2, ours.numel - count}
    return all(same_but_for_rounding(ours.read((at,), (count,)), theirs.read((at,), (count,))) for at in starts)


def _first_values(tensors: Mapping[str, LazyTensor]) -> list[torch.Tensor]:
    matrices = [tensor for tensor in tensors.values() if tensor.ndim > 1 and tensor.numel >= FIRST_VALUES]
    return [matrix.reshape([-1]).read((0,), (FIRST_VALUES,)).float() for matrix in matrices]


def _all_among(wanted: list[torch.Tensor], known: list[torch.Tensor]) -> bool:
    beginnings = torch.stack(known)
    rounding = torch.finfo(torch.bfloat16).eps
    return all(torch.isclose(beginnings, values, rtol=rounding, atol=1e-7).all(1).any() for values in wanted)


def _begin_alike(ours: Mapping[str, LazyTensor], theirs: Mapping[str, LazyTensor]) -> bool:
    """Another layout, or the first of several ranks, still begins each matrix with the same values.

    A fused matrix begins as its first part does, so it is enough that one side's are all found in the other's.
    """
    first, second = _first_values(ours), _first_values(theirs)
    return bool(first and second) and (_all_among(second, first) or _all_among(first, second))


def likeness(ours: Mapping[str, LazyTensor], theirs: Mapping[str, LazyTensor]) -> Likeness:
    ours, theirs = _by_bare_name(ours), _by_bare_name(theirs)
    shared = [name for name in theirs if name in ours]
    if not all(_samples_agree(ours[name], theirs[name]) for name in shared):
        return Likeness.DIFFERENT
    if 2 * len(shared) >= len(theirs) > 0 or _begin_alike(ours, theirs):
        return Likeness.SAME
    return Likeness.UNRELATED
