"""A file in a framework's own format, as a frame: the bytes that follow from names and shapes, and slots for data."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from porting.tensors import LazyTensor


@dataclass(frozen=True, eq=False)
class Slot:
    """For a tensor's values, in row-major order."""

    name: str
    tensor: LazyTensor

    def __len__(self) -> int:
        return self.tensor.nbytes


@dataclass(frozen=True)
class CrcOf:
    """Four bytes that are known once a slot is filled."""

    slot: Slot

    def __len__(self) -> int:
        return 4


Piece = bytes | Slot | CrcOf
Frame = list[Piece]


def length_of(frame: Sequence[Piece]) -> int:
    return sum(map(len, frame))


def with_offsets(frame: Frame) -> Iterator[tuple[int, Piece]]:
    offset = 0
    for piece in frame:
        yield offset, piece
        offset += len(piece)


def json_frame(values: Any) -> Frame:
    return [(json.dumps(values, indent=2) + "\n").encode()]
