"""What goes into each slot of the hollow checkpoint, and at which step of the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

from porting.errors import BadInput, ShapeError, counted, some
from porting.plan import Plan
from porting.plan.steps import Steps
from porting.rules import Drop
from porting.rules.layouts import PADDED_VOCABULARY
from porting.storage.parts import start_in_whole
from porting.tensors import LazyTensor, MeanRow, Stored, equal, join, walk
from porting.tensors.inverse import stored_values
from porting.tensors.lazy import Narrowed
from porting.writer.filling import Placed
from porting.writer.frames import Slot

SMALL_VALUES = 1 << 16
"""A reference reads such tensors in any order, so they are written first."""


@dataclass(frozen=True)
class Contents:
    steps: list[list[Placed]]
    notes: list[str]


def _padded(tensor: LazyTensor, values: LazyTensor, rows: int) -> tuple[LazyTensor, LazyTensor]:
    """Padding gets the mean row, whose logit is never the highest."""
    if not (isinstance(tensor, Narrowed) and tensor.axis == 0 and tensor.base.shape[0] == rows):
        return tensor, values
    return tensor.base, join([values, MeanRow((rows - values.shape[0], *values.shape[1:]), values.dtype, values)])


def _of_the_model(source: Plan, hollow: Plan) -> dict[LazyTensor, LazyTensor]:
    ours, padding = source.with_aliases(), hollow.facts.get(PADDED_VOCABULARY)
    wanted = {}
    for name, planned in hollow.tensors.items():
        if not planned.sources and not equal(planned.exact.cast(ours[name].exact.dtype), ours[name].exact):
            raise BadInput(f"The files have no place for {name} ({planned.origin}), and SOURCE's has values.")
        tensor, values = planned.exact, ours[name].exact
        if padding and tensor.shape[:1] == (hollow.config["vocab_size"],):
            tensor, values = _padded(tensor, values, padding.value)
        wanted[tensor] = values
    return wanted


def _trained_extras(hollow: Plan) -> list[str]:
    """Trained tensors that transformers does not run, such as prediction layers."""
    checkpoint, facts = hollow.checkpoint, hollow.checkpoint.facts(hollow.facts)
    assert checkpoint.dialect
    matches = {name: checkpoint.dialect.rule_for(name, facts) for name in hollow.dropped if name in checkpoint.tensors}
    return [name for name, match in matches.items() if match and isinstance(match[0], Drop) and match[0].trained]


def _place_of(leaf: Stored) -> tuple[PurePath, int]:
    return leaf.file.path, (start_in_whole(leaf.file) or 0) + leaf.offset


def contents_of(source: Plan, hollow: Plan, slots: Mapping[Slot, Placed], scan: bool) -> Contents:
    wanted, kept = _of_the_model(source, hollow), []
    for name in _trained_extras(hollow):
        theirs, ours = hollow.checkpoint.tensors[name], source.checkpoint.tensors.get(name)
        if ours is not None and source.checkpoint.dialect is hollow.checkpoint.dialect and ours.shape == theirs.shape:
            wanted[theirs] = ours
        else:
            kept.append(name)
    try:
        solved = {_place_of(leaf): values for leaf, values in stored_values(wanted).items() if isinstance(leaf, Stored)}
    except ShapeError as error:
        raise BadInput(f"The map cannot be run backwards on these files: {error}. Use another template.") from error

    steps, seen = Steps.of(hollow), set[LazyTensor]()
    step_of = {
        _place_of(leaf): steps.by_name[name]
        for name, planned in hollow.tensors.items()
        for leaf in walk([planned.exact], seen)
        if isinstance(leaf, Stored)
    }
    by_step: list[list[Placed]] = [[] for _ in steps.names]
    for placed in slots.values():
        place = placed.path, placed.offset
        if place in solved:
            placed = replace(placed, tensor=solved.pop(place), scan=scan)
        by_step[0 if placed.tensor.numel <= SMALL_VALUES else step_of.get(place, -1)].append(placed)
    assert not solved, "the reader and the frames disagree on where a tensor lies"
    note = f"SOURCE has none of {counted(len(kept), 'tensor')} that no logit depends on, such as {some(kept, 2)}."
    return Contents(by_step, [f"{note} They keep the template's values."] if kept else [])
