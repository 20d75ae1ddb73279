"""Telling the zeros that an unfinished copy leaves from those that a model is meant to have.

Meant zeros fill whole tensors, rows or columns. A copy stops wherever its last buffer ended.
"""

from collections.abc import Iterable

import numpy as np

from porting.errors import Damaged, damaged
from porting.storage import File
from porting.tensors import LazyTensor, Stored, walk
from porting.tensors.lazy import row_major

SHORTEST_ROW = 8
RAREST_ZERO = 1e-4
"""The chance that a value is exactly zero, where the values around it show none."""
NO_ACCIDENT = 1e-9
SCAN_BYTES = 1 << 16


def _unfilled(file: object, where: str) -> Damaged:
    return damaged(file, f"it holds only zeros {where}, as a file does that was preallocated and never fully copied")


def _breaks_off(row: np.ndarray, neighbour: np.ndarray) -> bool:
    """Whether the row ends in more zeros than pruning or empty columns can explain."""
    zeros = len(row) - 1 - int(np.flatnonzero(row)[-1])
    shares = [float(np.mean(values == 0)) for values in (row[:-zeros], neighbour, neighbour[-zeros:])]
    chance = max(*shares, RAREST_ZERO)
    return chance < 0.5 and chance**zeros < NO_ACCIDENT


def _has_torn_row(rows: np.ndarray, is_empty: np.ndarray) -> bool:
    """A full row, then one that breaks off, then an empty one."""
    suspects = np.flatnonzero(is_empty[2:] & ~is_empty[1:-1] & (rows[1:-1, -1] == 0)) + 1
    return any(_breaks_off(rows[number], rows[number - 1]) for number in suspects)


def refuse_torn_rows(tensor: Stored, offset: int, data: memoryview) -> None:
    """Looks for the edge of a hole in some bytes of a matrix. Where there is none, it costs one value a row."""
    is_plain_matrix = tensor.ndim > 1 and tensor.strides == row_major(tensor.shape) and tensor.dtype.is_floating_point
    if not is_plain_matrix or tensor.shape[-1] < SHORTEST_ROW:
        return
    width, item = tensor.shape[-1], tensor.dtype.itemsize
    values = np.frombuffer(data, f"u{item}")[(tensor.offset - offset) // item % width :]
    rows = values[: len(values) // width * width].reshape(-1, width)
    is_empty = rows[:, 0] == 0
    if not is_empty.any():
        return
    is_empty[is_empty] = ~rows[is_empty].any(axis=1)
    if _has_torn_row(rows, is_empty) or _has_torn_row(rows[::-1, ::-1], is_empty[::-1]):
        raise _unfilled(tensor.file, f"from the middle of a row, within {len(data):,} bytes after byte {offset:,}")


def _start_of_final_zeros(file: File) -> int:
    stop, step = file.size, 64
    while stop > 0:
        start = max(0, stop - step)
        if kept := len(file.bytes_at(start, stop - start).rstrip(b"\0")):
            return start + kept
        stop, step = start, SCAN_BYTES
    return 0


def refuse_unfilled_ends(tensors: Iterable[LazyTensor]) -> None:
    """A model may end in one matrix of zeros, such as a fresh head. It does not end in more."""
    by_file: dict[File, list[Stored]] = {}
    for tensor in walk(tensors):
        if isinstance(tensor, Stored) and tensor.file.whole is tensor.file and tensor.numel:
            by_file.setdefault(tensor.file, []).append(tensor)
    for file, stored in by_file.items():
        zeros = _start_of_final_zeros(file)
        empty_matrices = {tensor.offset for tensor in stored if tensor.ndim > 1 and tensor.offset >= zeros}
        # The last bytes of a sound value may be zero, so a cut inside the last value does not count.
        begins_inside = any(t.offset < zeros <= t.offset + t.nbytes - SHORTEST_ROW * t.dtype.itemsize for t in stored)
        if len(empty_matrices) > 1 or (empty_matrices and begins_inside):
            raise _unfilled(file, f"from byte {zeros:,} to its end")
