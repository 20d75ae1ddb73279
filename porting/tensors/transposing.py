"""Transposing a tile with vector instructions. torch's `copy_` goes value by value, at less than half the speed."""

import torch

from porting.tensors.memory import new_block

FEWEST_VALUES = 1 << 12


def _transposed_words(tile: torch.Tensor) -> torch.Tensor:
    """Shuffling one pixel's channels is a transposition, and for float32 a fast one. It only moves bits."""
    if not tile.is_contiguous() or tile.storage_offset():
        tile = new_block(tile.shape, tile.dtype).copy_(tile)
    pixel = tile.view(torch.float32).view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, len(tile)).view(-1, len(tile))


def transpose_into(tile: torch.Tensor, out: torch.Tensor) -> None:
    """As `out.copy_(tile.T)`, for matrices of one dtype."""
    is_large = tile.numel() >= FEWEST_VALUES
    if is_large and tile.itemsize == 4:
        out.view(torch.float32).copy_(_transposed_words(tile))
    elif is_large and tile.itemsize == 2 and tile.shape[1] % 2 == 0:
        pairs, rows = _transposed_words(tile).view(torch.int32), out.view(torch.int16)
        rows[0::2].copy_(pairs)  # narrowing keeps the lower half
        rows[1::2].copy_(pairs.bitwise_right_shift_(16))
    else:
        out.copy_(tile.T)
