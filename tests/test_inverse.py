"""Each layout and each cut, run backwards: the values that it gives lead back to those that were stored."""

import inspect
from collections import UserDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from porting.errors import ShapeError
from porting.rules import COLUMNS, COPIES, ROWS, SUMMED, Cut, layouts
from porting.tensors import InMemory, Sum, raw_bytes
from porting.tensors.inverse import stored_values


class Facts(UserDict):
    used = {}


def lazy(tensor):
    return InMemory(tuple(tensor.shape), tensor.dtype, raw_bytes(tensor.contiguous()).tobytes())


def whole_numbers(*shape):
    return torch.randint(-500, 500, shape).float()


def backwards(results, wanted):
    return stored_values({result: lazy(values) for result, values in zip(results, wanted, strict=True)})


sizes = st.integers(1, 4)
proportions = st.lists(sizes, min_size=1, max_size=3)
LAYOUTS = {
    "Transposed": lambda parts, groups: [layouts.Transposed()],
    "RopePairs": lambda parts, groups: [layouts.Fused(parts, groups), layouts.RopePairs()],
    "Fused": lambda parts, groups: [layouts.Transposed(), layouts.Transposed(), layouts.Fused(parts, groups)],
    "Stacked": lambda parts, groups: [layouts.Fused(parts, groups), layouts.Stacked()],
    "Unflattened": lambda parts, groups: [layouts.Unflattened(lambda facts: groups), layouts.Transposed()],
    "Alternating": lambda parts, groups: [layouts.Alternating(), layouts.Transposed()],
    "PlusOne": lambda parts, groups: [layouts.PlusOne(), layouts.Fused(parts)],
    "Only": lambda parts, groups: [layouts.Only(lambda facts: groups > 2, layouts.Alternating(), layouts.Fused(parts))],
}


def test_every_layout_is_tried():
    classes = {name for name, found in inspect.getmembers(layouts, inspect.isclass) if "__call__" in vars(found)}
    assert classes - {"Layout", "Callable"} == {*LAYOUTS, "Resized", "UnitRows"}


@pytest.mark.parametrize("name", LAYOUTS)
@settings(max_examples=25, deadline=None)
@given(proportions, sizes, sizes, st.sampled_from([(), (1,), (5,)]), sizes, st.booleans())
def test_a_layout_over_ranks_is_undone(name, parts, groups, half_head, columns, ranks, by_columns):
    facts = Facts(head_dim=2 * half_head)
    held = [whole_numbers(sum(parts) * groups * facts["head_dim"], *columns) for _ in range(ranks)]
    leaves = list(map(lazy, held))
    cut = Cut(1) if by_columns and columns else Cut(0, parts)
    results = [cut.joined(list(enumerate(leaves)), facts)]
    for layout in LAYOUTS[name](parts, groups):
        results = layout(results, facts)
    solved = backwards(results, [result.read() for result in results])
    assert all(torch.equal(solved[leaf].read(), values) for leaf, values in zip(leaves, held))


@pytest.mark.parametrize(
    "cut", [ROWS, COLUMNS, COPIES, SUMMED, Cut(-1), Cut(0, (2, 1)), Cut(0, whole=lambda facts: facts["rows"])]
)
@settings(max_examples=15, deadline=None)
@given(sizes, st.sampled_from([1, 2, 4]), st.sampled_from([(), (3,)]))
def test_ranks_that_are_filled_backwards_join_to_the_wanted_values(cut, thirds, ranks, columns):
    facts = Facts(rows=3 * thirds * max(1, ranks // 2))
    leaves = [lazy(whole_numbers(3 * thirds, *columns)) for _ in range(ranks)]
    joined = cut.joined(list(enumerate(leaves)), facts)
    wanted = whole_numbers(*joined.shape)
    solved = backwards([joined], [wanted])
    again = cut.joined([(rank, lazy(solved[leaf].read())) for rank, leaf in enumerate(leaves)], facts)
    assert torch.equal(again.read(), wanted)


@settings(max_examples=15, deadline=None)
@given(sizes, sizes)
def test_rows_that_a_layout_adds_are_not_stored(rows, added):
    leaf, wanted = lazy(whole_numbers(rows, 3)), whole_numbers(rows + added, 3)
    results = layouts.Resized(grow=added)([leaf], Facts(vocab_size=rows + added))
    assert torch.equal(backwards(results, [wanted])[leaf].read(), wanted[:rows])


@settings(max_examples=15, deadline=None)
@given(sizes, sizes)
def test_rows_of_length_one_stay(rows, columns):
    leaf, wanted = lazy(whole_numbers(rows, columns)), torch.nn.functional.normalize(torch.rand(rows, columns) + 1)
    stored = backwards(layouts.UnitRows()([leaf], Facts()), [wanted])[leaf]
    torch.testing.assert_close(layouts.UnitRows()([stored], Facts())[0].read(), wanted)


def test_what_the_wanted_values_do_not_settle_is_refused():
    leaf = lazy(whole_numbers(4, 3))
    for partial in (layouts.Resized()([leaf], Facts(vocab_size=3))[0], leaf.reorder_rows(2, [0])):
        with pytest.raises(ShapeError):
            backwards([partial], [partial.read()])
    with pytest.raises(ShapeError):
        backwards([Sum.of(leaf, leaf)], [leaf.read()])
