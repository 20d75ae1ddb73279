"""Running lazy tensors backwards: what must be stored, so that they give wanted values.

Layouts and joins are made of these few operations, so each of them gets its inverse from here.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter

from porting.errors import ShapeError
from porting.tensors.computed import Constant, MeanRow, Normalised, Sum
from porting.tensors.copies import Agreed
from porting.tensors.joining import Joined, join, paste
from porting.tensors.lazy import (
    Cast,
    LazyTensor,
    Narrowed,
    Reordered,
    Reshaped,
    Shape,
    Squeezed,
    SwappedAxes,
    replaced,
    walk,
)


def _from_picked_rows(tensor: LazyTensor, takers: list[tuple[Reordered, LazyTensor]]) -> LazyTensor:
    """The takers share out the rows of each run between them."""
    period = takers[0][0].period
    picks = [row for taker, _ in takers for row in taker.picks]
    if sorted(picks) != list(range(period)) or any(taker.period != period for taker, _ in takers):
        raise ShapeError("some of its rows are not used, or are used twice")
    in_picked_order = takers[0][1]
    if len(takers) > 1:
        runs = [values.reshape((-1, len(taker.picks), *tensor.shape[1:])) for taker, values in takers]
        in_picked_order = join(runs, 1).reshape(tensor.shape)
    return in_picked_order.reorder_rows(period, sorted(range(period), key=picks.__getitem__))


def _for_operands(tensor: LazyTensor, values: LazyTensor) -> Iterator[tuple[LazyTensor, LazyTensor]]:
    """The whole values of each operand."""
    match tensor:
        case Joined():
            yield from zip(tensor.parts, values.split([part.shape[tensor.axis] for part in tensor.parts], tensor.axis))
        case SwappedAxes():
            yield tensor.base, values.transpose(tensor.first, tensor.second)
        case Reshaped() | Squeezed():
            yield tensor.base, values.reshape(tensor.base.shape)
        case Sum() if isinstance(tensor.other, Constant):
            yield tensor.base, Sum.of(values, tensor.other, -tensor.scale)
        case Sum():  # of ranks: one holds all
            yield tensor.base, values
            yield tensor.other, Constant(tensor.shape, tensor.other.dtype)
        case MeanRow():
            pass  # it stands for rows that are not stored
        case Agreed() | Cast() | Normalised():  # rows of length 1 stay as they are
            yield from ((operand, values) for operand in tensor.operands())
        case _ if tensor.is_its_operand:
            yield next(tensor.operands()), values
        case _:
            raise ShapeError(f"{type(tensor).__name__} cannot be run backwards")


def stored_values(wanted: Mapping[LazyTensor, LazyTensor]) -> dict[LazyTensor, LazyTensor]:
    """For each tensor without operands that the keys of `wanted` read. Raises ShapeError if one is not settled."""
    boxes: dict[LazyTensor, list[tuple[Shape, LazyTensor]]] = defaultdict(list)
    takers: dict[LazyTensor, list[tuple[Reordered, LazyTensor]]] = defaultdict(list)

    def place(tensor: LazyTensor, values: LazyTensor, corner: Shape | None = None) -> None:
        boxes[tensor].append((corner or (0,) * tensor.ndim, values.cast(tensor.dtype)))

    for tensor, values in wanted.items():
        place(tensor, values)
    operands = {tensor: list(tensor.operands()) for tensor in walk(wanted)}
    solved = {}
    for tensor in reversed(list(TopologicalSorter(operands).static_order())):
        if tensor in takers:
            place(tensor, _from_picked_rows(tensor, takers.pop(tensor)))
        if tensor not in boxes or not tensor.numel:
            continue
        values = paste(tensor.shape, boxes.pop(tensor))
        if not operands[tensor]:
            solved[tensor] = values
        elif isinstance(tensor, Narrowed):
            place(tensor.base, values, replaced((0,) * tensor.ndim, tensor.axis, tensor.offset))
        elif isinstance(tensor, Reordered):
            takers[tensor.base].append((tensor, values))
        else:
            for operand, its_values in _for_operands(tensor, values):
                place(operand, its_values)
    return solved
