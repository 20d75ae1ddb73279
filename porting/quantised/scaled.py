"""`(code - zero) * scale` in float32, where the codes of one tile share a scale."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from porting.errors import Damaged, ShapeError
from porting.tensors import LazyTensor, Shape, join, new_block

KEPT_VALUES = 1 << 18


def _runs(first: int, stop: int, length: int) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the number of tiles of: a part of a tile, whole tiles, and a part of a tile."""
    while first < stop:
        whole_tiles = 0 if first % length else (stop - first) // length
        end = min(stop, (first // length + max(1, whole_tiles)) * length)
        yield first, end, max(1, whole_tiles)
        first = end


@dataclass(frozen=True, eq=False, repr=False)
class Scaled(LazyTensor):
    codes: LazyTensor
    scales: LazyTensor
    tile: Shape
    """The last tile of a row or a column may be short."""
    zeros: LazyTensor | None
    row_groups: LazyTensor | None
    """For each row of the codes, its row of the scales, where those are not in order."""

    @classmethod
    def of(
        cls,
        codes: LazyTensor,
        scales: LazyTensor,
        tile: Sequence[int],
        zeros: LazyTensor | None = None,
        row_groups: LazyTensor | None = None,
    ) -> LazyTensor:
        if codes.ndim != 2 or len(tile) != 2 or not all(type(length) is int and length > 0 for length in tile):
            raise ShapeError(f"codes of shape {list(codes.shape)} cannot be scaled in tiles of {list(tile)}")
        grid = tuple(-(-length // side) for length, side in zip(codes.shape, tile))
        if row_groups is not None:
            grid = (scales.shape[0], grid[1])
        if not scales.dtype.is_floating_point:
            raise ShapeError("its scales are whole numbers")
        if row_groups is not None and row_groups.shape != codes.shape[:1]:
            raise ShapeError(f"it has {codes.shape[0]} inputs, and groups for {list(row_groups.shape)}")
        zeros = None if zeros is None else _on_grid(zeros, grid, tile, "zero points")
        return cls(
            codes.shape, torch.float32, codes, _on_grid(scales, grid, tile, "scales"), tuple(tile), zeros, row_groups
        )

    def _groups(self, first: int, count: int) -> tuple[int, int, torch.Tensor | None]:
        """The first row of the scales that these rows need, how many they need, and each one's place among those."""
        if self.row_groups is not None:
            groups = self.row_groups.read((first,), (count,)).long()
            if not 0 <= groups.min() <= groups.max() < self.scales.shape[0]:
                raise Damaged("A g_idx names a group that has no scale. Copy or download the checkpoint again.")
            return 0, self.scales.shape[0], groups
        top, bottom = first // self.tile[0], (first + count - 1) // self.tile[0]
        if top == bottom or self.tile[0] == 1:
            return top, bottom - top + 1, None
        return top, bottom - top + 1, torch.arange(first, first + count, device="cpu") // self.tile[0] - top

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        if not out.is_contiguous():
            out.copy_(self.read(start, tuple(out.shape)))
            return
        self.codes.fill(start, out)
        top, height, places = self._groups(start[0], len(out))
        for first, stop, tiles in _runs(start[1], start[1] + out.shape[1], self.tile[1]):
            values = out.narrow(1, first - start[1], stop - first).unflatten(1, (tiles, -1))
            window = (top, first // self.tile[1]), (height, tiles)
            if self.zeros is not None:
                values -= _for_each_row(self.zeros.read(*window), places)
            values *= _for_each_row(self.scales.read(*window), places)


def _for_each_row(factors: torch.Tensor, places: torch.Tensor | None) -> torch.Tensor:
    factors = factors.float()
    if places is not None:
        factors = torch.index_select(factors, 0, places, out=new_block((len(places), factors.shape[1]), torch.float32))
    return factors.unsqueeze(2)


def _on_grid(factors: LazyTensor, grid: Shape, tile: Sequence[int], what: str) -> LazyTensor:
    """Axes of length 1 are often left out."""
    if [n for n in factors.shape if n != 1] != [n for n in grid if n != 1]:
        raise ShapeError(f"tiles of {list(tile)} need {list(grid)} {what}, and it has {list(factors.shape)}")
    return factors.reshape(grid)


@lru_cache(maxsize=16)
def _kept_part(row: LazyTensor, first: int) -> torch.Tensor:
    return row.read((0, first), (1, min(KEPT_VALUES, row.numel - first)))


@dataclass(frozen=True, eq=False, repr=False)
class KeptRow(LazyTensor):
    """Scales that are quantised themselves. Restoring the few of one block takes as many calls as its codes do."""

    row: LazyTensor

    @classmethod
    def of(cls, row: LazyTensor) -> LazyTensor:
        return cls(row.shape, row.dtype, row)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        begin, end = start[1], start[1] + out.shape[1]
        for first in range(begin - begin % KEPT_VALUES, end, KEPT_VALUES):
            low, high = max(begin, first), min(end, first + KEPT_VALUES)
            out[:, low - begin : high - begin] = _kept_part(self.row, first)[:, low - first : high - first]


def stacked(matrices: Sequence[LazyTensor]) -> LazyTensor:
    """Of experts. Each is then dequantised on its own."""
    return join([matrix.reshape((1, *matrix.shape)) for matrix in matrices])
