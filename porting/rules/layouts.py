"""How a source arranges a tensor's values. Each layout undoes one arrangement, and they apply in order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from porting.rules.facts import Condition, Facts, evaluated
from porting.rules.provenance import Basis, Fact
from porting.rules.ranks import shares
from porting.tensors import Constant, LazyTensor, MeanRow, Normalised, Sum, join

Parts = list[LazyTensor]
PADDED_VOCABULARY = "padded_vocab_size"
"""The fact by which the checks know that a wider reference is no fault."""


class Layout(Protocol):
    def __call__(self, tensors: Parts, facts: Facts) -> Parts: ...


@dataclass(frozen=True)
class Transposed:
    """Stored as [in, out]. A bias stays as it is."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        return [tensor.transpose() if tensor.ndim == 2 else tensor for tensor in tensors]


@dataclass(frozen=True)
class RopePairs:
    """Each head's rows rotate in adjacent pairs, where transformers rotates halves. Of q, k and v, v is spared."""

    head_size: Callable[[Facts], int] | None = None
    """If it is not the fact `head_dim`."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        size = self.head_size(facts) if self.head_size else facts["head_dim"]
        picks = [*range(0, size, 2), *range(1, size, 2)]
        return [tensor.reorder_rows(size, picks) for tensor in tensors[:2]] + tensors[2:]


@dataclass(frozen=True)
class Fused:
    """Several tensors stacked in these proportions; with `groups`, that many such stacks in a row."""

    parts: Sequence[int] | Callable[[Facts], Sequence[int]]
    groups: int | Callable[[Facts], int] = 1

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        (tensor,) = tensors
        groups = tensor.split(shares(tensor.shape[0], [1] * evaluated(self.groups, facts)))
        sizes = shares(groups[0].shape[0], evaluated(self.parts, facts))
        return [join(part) for part in zip(*(group.split(sizes) for group in groups))]


@dataclass(frozen=True)
class Stacked:
    """The parts that an earlier layout gave, one after another in one tensor."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        return [join(tensors)]


@dataclass(frozen=True)
class Unflattened:
    """A stack of `count` matrices, stored as one matrix."""

    count: Callable[[Facts], int]

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        (tensor,) = tensors
        rows = shares(tensor.shape[0], [1] * self.count(facts))
        return [tensor.reshape((len(rows), rows[0], *tensor.shape[1:]))]


@dataclass(frozen=True)
class UnitRows:
    """The source scales each row to length 1 as it runs. The result is float32."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        return [Normalised(tensor.shape, torch.float32, tensor) for tensor in tensors]


@dataclass(frozen=True)
class Alternating:
    """Two tensors whose rows take turns."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        (tensor,) = tensors
        return [tensor.reorder_rows(2, [0]), tensor.reorder_rows(2, [1])]


@dataclass(frozen=True)
class PlusOne:
    """A norm's weight stored minus one. The result is float32, since 16 bits cannot hold the sum."""

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        return [Sum.of(tensor, Constant(tensor.shape, tensor.dtype, 1)) for tensor in tensors]


@dataclass(frozen=True)
class Resized:
    """A vocabulary cut to `rows`, or grown by up to `grow` mean rows, whose logit is never the highest."""

    rows: Callable[[Facts], int] = lambda facts: facts["vocab_size"]
    grow: int = 0

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        (tensor,) = tensors
        missing = self.rows(facts) - tensor.shape[0]
        if 0 < missing <= self.grow:
            return [join([tensor, MeanRow((missing, tensor.shape[1]), tensor.dtype, tensor)])]
        if missing < 0 and not self.grow:
            facts.used[PADDED_VOCABULARY] = Fact(tensor.shape[0], Basis.DERIVED, "the rows before the padding was cut")
            return [tensor.narrow(0, 0, self.rows(facts))]
        return tensors


@dataclass(frozen=True)
class Only:
    """One layout if a condition holds; otherwise another, or none."""

    when: Condition
    layout: Layout
    otherwise: Layout | None = None

    def __call__(self, tensors: Parts, facts: Facts) -> Parts:
        layout = self.layout if self.when(facts) else self.otherwise
        return layout(tensors, facts) if layout else tensors
