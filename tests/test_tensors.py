"""Lazy operations against torch's own."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from porting.errors import BadInput, CheckFailed
from porting.storage import LocalFile
from porting.storage.parts import Latin1Text
from porting.tensors import Adapted, InMemory, Sum, blocks, equal, join, paste, raw_bytes, stored


def lazy(tensor):
    return InMemory(tuple(tensor.shape), tensor.dtype, raw_bytes(tensor.contiguous()).tobytes())


def on_disk(folder, draw, shape):
    """Counting values in a file, unaligned, with their axes in any order and gaps between them."""
    order = draw(st.permutations(range(len(shape))))
    room = [shape[axis] + draw(st.sampled_from([0, 0, 1, 128])) * (axis == order[-1]) for axis in order]
    data = (torch.arange(math.prod(room)) % 251).to(torch.bfloat16).view(room)
    path = Path(tempfile.mkstemp(dir=folder)[1])
    path.write_bytes(b"odd" + raw_bytes(data).tobytes())
    view = data.permute([order.index(axis) for axis in range(len(shape))])[tuple(slice(size) for size in shape)]
    return stored(LocalFile.at(path), 3, data.dtype, shape, view.stride()), view


def one_step(folder, draw, ours, theirs):
    axis = draw(st.integers(0, ours.ndim - 1))
    size = ours.shape[axis]
    match draw(st.sampled_from(["narrow", "select", "transpose", "reshape", "reorder", "join", "sum", "cast"])):
        case "narrow":
            start = draw(st.integers(0, size - 1))
            length = draw(st.integers(1, size - start))
            return ours.narrow(axis, start, length), theirs.narrow(axis, start, length)
        case "select" if ours.ndim > 1:
            index = draw(st.integers(0, size - 1))
            return ours.select(index, axis), theirs.select(axis, index)
        case "transpose":
            return ours.transpose(0, axis), theirs.transpose(0, axis)
        case "reshape":
            first = draw(st.sampled_from([n for n in range(1, ours.numel + 1) if ours.numel % n == 0]))
            second = draw(st.sampled_from([n for n in range(1, 9) if ours.numel // first % n == 0]))
            shape = draw(st.sampled_from([(-1,), (first, -1), (first, second, -1)]))
            return ours.reshape(shape), theirs.reshape(shape)
        case "reorder":
            period = draw(st.sampled_from([n for n in range(1, 9) if ours.shape[0] % n == 0]))
            picks = draw(st.lists(st.integers(0, period - 1), min_size=1, max_size=4))
            return ours.reorder_rows(period, picks), theirs.unflatten(0, (-1, period))[:, picks].flatten(0, 1)
        case "join":
            more, values = on_disk(folder, draw, ours.shape)
            return join([ours, more.cast(ours.dtype)], axis), torch.cat([theirs, values.to(theirs.dtype)], axis)
        case "sum":
            more, values = on_disk(folder, draw, ours.shape)
            return Sum.of(ours, more).cast(ours.dtype), (theirs.float() + values.float()).to(theirs.dtype)
    return ours.cast(torch.float32), theirs.float()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_chain_of_operations_equals_torchs_in_any_blocks(data):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        import sys

        for module, name in (("stored", "TILE_BYTES"), ("stored", "WINDOW_BYTES"), ("lazy", "WIDENED_BYTES")):
            patch.setattr(sys.modules[f"porting.tensors.{module}"], name, data.draw(st.sampled_from([8, 64, 1 << 20])))
        ours, theirs = on_disk(folder, data.draw, tuple(data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))))
        for _ in range(data.draw(st.integers(0, 4))):
            ours, theirs = one_step(folder, data.draw, ours, theirs)
        limit = data.draw(st.integers(4, 200))
        parts = [ours.read(*block) for block in blocks(ours, limit)]
        assert max(part.nbytes for part in parts) <= limit
        assert ours.shape == theirs.shape
        assert torch.equal(torch.cat([part.flatten() for part in parts]), theirs.flatten())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.float64, torch.uint8], ids=str)
@pytest.mark.parametrize(
    ("height", "width", "gap"), [(96, 130, 0), (97, 129, 0), (65, 128, 3), (5000, 2, 1), (2, 5000, 0)]
)
def test_a_large_matrix_is_transposed_bit_for_bit(tmp_path, dtype, height, width, gap):
    """Random bits hold every kind of NaN, which arithmetic would change."""
    bits = torch.randint(256, (height, (width + gap) * dtype.itemsize), dtype=torch.uint8)
    (tmp_path / "data").write_bytes(b"odd" + bits.numpy().tobytes())
    transposed = stored(LocalFile.at(tmp_path / "data"), 3, dtype, (width, height), (1, width + gap))
    expected = bits.view(dtype)[:, :width].T
    assert raw_bytes(transposed.read()) == raw_bytes(expected.contiguous())
    assert raw_bytes(transposed.read((1, 0), (width - 1, height))) == raw_bytes(expected[1:].contiguous())
    beside_another = join([transposed, transposed], 1).read()
    assert raw_bytes(beside_another) == raw_bytes(torch.cat([expected, expected], 1))


def test_pieces_that_form_no_grid_are_pasted():
    whole = torch.arange(12.0).view(3, 4)
    pieces = [((0, 0), whole[:, :1]), ((0, 1), whole[:2, 1:]), ((2, 1), whole[2:, 1:3]), ((2, 3), whole[2:, 3:])]
    pieces = [(corner, lazy(piece)) for corner, piece in pieces]
    assert torch.equal(paste((3, 4), pieces).read(), whole)
    with pytest.raises(ValueError, match="hole"):
        paste((3, 4), pieces[:-1])
    with pytest.raises(ValueError, match="overlap"):
        paste((3, 4), pieces + pieces[:1])


def test_any_range_of_latin1_text_gives_its_bytes(tmp_path):
    data = torch.randint(256, (300_000,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    (tmp_path / "text").write_bytes(data.numpy().tobytes().decode("latin-1").encode())
    file = LocalFile.at(tmp_path / "text")
    tensor = stored(Latin1Text(file.path, len(data), file.version, file), 0, torch.uint8, (len(data),))
    assert torch.equal(torch.cat([tensor.read(*block) for block in blocks(tensor, 7919)]), data)


@pytest.mark.parametrize("with_lengths", [False, True])
def test_any_block_of_an_adapted_matrix_is_right(with_lengths):
    base, up, down, lengths = torch.randn(6, 5), torch.randn(6, 2), torch.randn(2, 5), torch.rand(6)
    expected = base + 3 * up @ down
    expected = expected * (lengths / expected.norm(dim=1))[:, None] if with_lengths else expected
    adapted = Adapted(
        (6, 5), torch.float32, lazy(base), lazy(up), lazy(down), 3, lazy(lengths) if with_lengths else None
    )
    torch.testing.assert_close(adapted.read((2, 1), (3, 2)), expected[2:5, 1:3])


def test_an_overflow_fails_and_the_largest_value_does_not():
    assert lazy(torch.tensor([65504.0, 65504.0])).cast(torch.float16).read().isfinite().all()
    with pytest.raises(CheckFailed, match="too large for float16"):
        lazy(torch.tensor([1.0, -70000.0])).cast(torch.float16).read()
    large = lazy(torch.tensor([60000.0], dtype=torch.float16))
    with pytest.raises(CheckFailed, match="too large"):
        Sum.of(large, large).cast(torch.float16).read()


def test_equal_sees_the_last_value():
    values = torch.zeros(1 << 20)
    changed = values.clone()
    changed[-1] = 1
    assert equal(lazy(values), join([lazy(values[:5]), lazy(values[5:])]))
    assert not equal(lazy(values), lazy(changed))


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    tensor = stored(LocalFile.at(tmp_path / "data"), 0, torch.float32, (2,))
    (tmp_path / "data").write_bytes(bytes(12))
    with pytest.raises(BadInput, match="changed while it was read"):
        tensor.read()
