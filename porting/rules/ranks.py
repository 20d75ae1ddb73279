"""How a tensor is spread over tensor-parallel ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from porting.errors import ShapeError, some
from porting.rules.facts import Facts, evaluated
from porting.tensors import Agreed, LazyTensor, Shape, Sum, join

Pieces = Sequence[tuple[str, LazyTensor]]


@dataclass(frozen=True)
class Cut:
    axis: int | None
    """None: every rank holds a copy."""
    parts: Sequence[int] | Callable[[Facts], Sequence[int]] = (1,)
    """Each rank holds its share of several parts, stacked in these proportions."""
    whole: Callable[[Facts], int] | None = None
    """The full length. If the ranks add up to more, neighbours hold copies."""
    whole_bias: bool = False
    some_ranks: bool = False
    """An expert may lie on fewer ranks than there are."""
    summed: bool = False
    """Each rank holds an addend. The sum is float32."""

    def axis_in(self, shape: Shape) -> int | None:
        """The axis that is cut in a tensor of this shape."""
        if self.axis is None or (self.whole_bias and len(shape) == 1):
            return None
        return self.axis % len(shape)

    def joined(self, pieces: Pieces, facts: Facts) -> LazyTensor:
        first = pieces[0][1]
        if self.summed:
            return reduce(Sum.of, (piece for _, piece in pieces))
        if self.axis is None or (self.whole_bias and first.ndim == 1):
            return Agreed.among(pieces)
        if any(piece.shape != first.shape for _, piece in pieces):
            raise ShapeError(f"its pieces differ in shape: {some(list(piece.shape) for _, piece in pieces)}")
        if not -first.ndim <= self.axis < first.ndim:
            raise ShapeError(f"its pieces have the shape {list(first.shape)}, and no axis {self.axis}")
        length = first.shape[self.axis]
        copies = max(1, length * len(pieces) // self.whole(facts)) if self.whole else 1
        distinct = [Agreed.among(pieces[at : at + copies]) for at in range(0, len(pieces), copies)]
        if len(distinct) == 1:
            return distinct[0]
        sizes = shares(length, evaluated(self.parts, facts))
        by_part = zip(*(piece.split(sizes, self.axis) for piece in distinct))
        return join([piece for part in by_part for piece in part], self.axis)


def shares(length: int, proportions: Sequence[int]) -> list[int]:
    total = sum(proportions)
    if total < 1 or any(length * part % total for part in proportions):
        raise ShapeError(f"{length} rows cannot be shared out as {' : '.join(map(str, proportions))}")
    return [length * part // total for part in proportions]


COPIES = Cut(None)
ROWS = Cut(0)
COLUMNS = Cut(1, whole_bias=True)
SUMMED = Cut(None, summed=True)
