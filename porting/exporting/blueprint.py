"""The tensors that one rank of a framework holds, worked out from a plan's names and shapes."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from porting.errors import BadInput, some
from porting.plan import Plan
from porting.plan.plan import Planned
from porting.rules import Order, Resized, Rule, Target, Transposed
from porting.rules.names import PLACEHOLDER, compiled, filled, folded
from porting.rules.rule import several
from porting.tensors import Constant, LazyTensor, Shape
from porting.tensors.lazy import replaced
from porting.writer.frames import Frame


@dataclass(frozen=True)
class Held:
    whole: Shape
    dtype: torch.dtype
    axis: int | None
    """That tensor ranks cut."""
    stage: int


@dataclass(frozen=True)
class Blueprint:
    order: Order
    settings: dict[str, Any]
    tensors: Mapping[str, Held]

    def share(self, stage: int = 0) -> dict[str, LazyTensor]:
        """Placeholders for what one tensor rank of this stage holds."""
        share: dict[str, LazyTensor] = {}
        for name, held in self.tensors.items():
            shape = held.whole
            if held.axis is not None:
                shape = replaced(shape, held.axis, shape[held.axis] // self.order.tensor_ranks)
            if held.stage == stage:
                share[name] = Constant(shape, held.dtype)
        return share


@dataclass(frozen=True)
class Form:
    """How a format arranges its files. A module of this package names a tuple of these FORMS."""

    name: str
    frames: Callable[[Blueprint], dict[str, Frame]]
    has_stages: bool = True
    has_expert_ranks: bool = False


def _stored_name(rule: Rule, found: re.Match[str]) -> str:
    """Only the placeholders that the target has are filled."""
    words = found.groupdict()
    name = PLACEHOLDER.sub(lambda word: words.get(word[1]) or word[0], several(rule.source)[0])
    return name + (found["_suffix"] or "")


def _whole_shape(rule: Rule, parts: list[Planned], vocabulary: int) -> Shape:
    layouts = several(rule.layout)
    is_padded = any(isinstance(layout, Resized) for layout in layouts)
    rows = vocabulary if is_padded else sum(part.exact.shape[0] for part in parts)
    shape = (rows, *parts[0].exact.shape[1:])
    return shape[::-1] if Transposed() in layouts else shape


def blueprint_of(plan: Plan, target: Target, order: Order) -> Blueprint:
    wanted, rules = plan.with_aliases(), target.rules(order)
    tensors: dict[str, Held] = {}
    homeless = []
    stage = 0
    for name in wanted:
        matches = ((rule, compiled(part).fullmatch(name)) for rule in rules for part in several(rule.target))
        rule, found = next(((rule, found) for rule, found in matches if found), (None, None))
        if rule is None or found is None:
            homeless += [] if name in plan.ties else [folded(name)]
            continue
        if "n" in found.groupdict():
            stage = int(found["n"]) * order.stages // order["num_hidden_layers"]
        parts = [wanted[filled(part, found)] for part in several(rule.target)]
        shape = _whole_shape(rule, parts, target.padded_vocabulary(order))
        dtype = reduce(torch.promote_types, (part.dtype for part in parts))
        tensors[target.spelled(_stored_name(rule, found), order)] = Held(shape, dtype, rule.ranks.axis_in(shape), stage)
    if homeless:
        raise BadInput(f"--to {order.format} has no place for {some(dict.fromkeys(homeless))}. Choose another format.")
    return Blueprint(order, target.settings(order), tensors)
