"""Rotary positions: the frequencies, the ways to stretch them, and the two orders of a head's rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def plain_frequencies(size: int, theta: float) -> Tensor:
    """Each pair's angle for one position, where `size` rows of a head rotate."""
    return 1.0 / (theta ** (torch.arange(0, size, 2).float() / size))


def banded_frequencies(plain: Tensor, factor: float, low: float = 1, high: float = 4, length: int = 8192) -> Tensor:
    """Pairs that turn under `low` times in `length` positions are slowed, and those that turn over `high` times not."""
    turns = length * plain / (2 * math.pi)
    if high == low:
        return torch.where(turns < low, plain / factor, plain)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return kept * plain + (1 - kept) * plain / factor


def yarn_frequencies(
    size: int, theta: float, factor: float, length: int, fast: float = 32, slow: float = 1, truncate: bool = True
) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return size * math.log(length / (2 * math.pi * times)) / (2 * math.log(theta))

    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = ((torch.arange(size // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
    plain = plain_frequencies(size, theta)
    return (1 - slowed) * plain + slowed * plain / factor


def yarn_gain(factor: float, mscale: float = 1) -> float:
    return 0.1 * mscale * math.log(max(factor, 1)) + 1


@dataclass(frozen=True)
class Rope:
    angles: Tensor
    """[token, pair]. Rows of a head beyond these pairs do not rotate."""
    gain: float = 1

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, gain: float = 1) -> Rope:
        return cls(positions[:, None].float() * frequencies.to(positions.device), gain)

    def halves(self, heads: Tensor) -> Tensor:
        """Each row of the first half rotates with its twin in the second."""
        size = 2 * self.angles.shape[1]
        first, second = self._rotated(*heads[..., :size].chunk(2, -1))
        return torch.cat([first, second, heads[..., size:]], -1)

    def pairs(self, heads: Tensor) -> Tensor:
        """Neighbouring rows rotate together."""
        size = 2 * self.angles.shape[1]
        first, second = self._rotated(heads[..., 0:size:2], heads[..., 1:size:2])
        return torch.cat([torch.stack([first, second], -1).flatten(-2), heads[..., size:]], -1)

    def _rotated(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        cos = self.gain * self.angles.cos()[:, None]
        sin = self.gain * self.angles.sin()[:, None]
        return first * cos - second * sin, first * sin + second * cos
