"""`(code - zero) * scale` in float32, where the codes of one tile share a scale."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from porting.errors import Damaged, ShapeError
from porting.tensors import LazyTensor, Shape, join, new_block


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

    def _groups(self, first: int, count: int) -> torch.Tensor:
        if self.row_groups is None:
            return torch.arange(first, first + count, device="cpu") // self.tile[0]
        groups = self.row_groups.read((first,), (count,)).long()
        if not 0 <= groups.min() <= groups.max() < self.scales.shape[0]:
            raise Damaged("A g_idx names a group that has no scale. The file is damaged: copy or download it again.")
        return groups

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        if not out.is_contiguous():
            out.copy_(self.read(start, tuple(out.shape)))
            return
        self.codes.fill(start, out)
        groups = self._groups(start[0], len(out))
        top, bottom = int(groups.min()), int(groups.max())
        for first, stop, tiles in _runs(start[1], start[1] + out.shape[1], self.tile[1]):
            values = out.narrow(1, first - start[1], stop - first).unflatten(1, (tiles, -1))
            window = (top, first // self.tile[1]), (bottom - top + 1, tiles)
            if self.zeros is not None:
                values -= _for_each_row(self.zeros.read(*window), groups - top)
            values *= _for_each_row(self.scales.read(*window), groups - top)


def _for_each_row(factors: torch.Tensor, groups: torch.Tensor) -> torch.Tensor:
    if len(factors) == 1:
        return factors.float()[:, :, None]
    spread = new_block((len(groups), factors.shape[1]), torch.float32)
    return torch.index_select(factors.float(), 0, groups, out=spread)[:, :, None]


def _on_grid(factors: LazyTensor, grid: Shape, tile: Sequence[int], what: str) -> LazyTensor:
    """Axes of length 1 are often left out."""
    if [n for n in factors.shape if n != 1] != [n for n in grid if n != 1]:
        raise ShapeError(f"tiles of {list(tile)} need {list(grid)} {what}, and it has {list(factors.shape)}")
    return factors.reshape(grid)


def stacked(matrices: Sequence[LazyTensor]) -> LazyTensor:
    """Of experts. Each is then dequantised on its own."""
    return join([matrix.reshape((1, *matrix.shape)) for matrix in matrices])
