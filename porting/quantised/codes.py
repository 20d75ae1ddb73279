"""The numbers that stored codes stand for, before any scale. All but `Bytes` are float32 matrices."""

from dataclasses import dataclass
from functools import cached_property

import torch

from porting.errors import ShapeError
from porting.tensors import LazyTensor, Shape, converted, dtype_name, new_block
from porting.tensors.lazy import replaced

WORD_BITS = 32


def _covering(first: int, length: int, per_unit: int) -> tuple[int, int]:
    """The first unit and the number of units that hold these values."""
    return first // per_unit, (first + length - 1) // per_unit - first // per_unit + 1


@dataclass(frozen=True, eq=False, repr=False)
class Bytes(LazyTensor):
    """A tensor's bytes as one row, whatever dtype they were given for storage."""

    stored: LazyTensor

    @classmethod
    def of(cls, tensor: LazyTensor) -> LazyTensor:
        if tensor.dtype == torch.uint8:
            return tensor.reshape((1, tensor.numel))
        return cls((1, tensor.nbytes), torch.uint8, tensor.reshape([tensor.numel]))

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        item = self.stored.dtype.itemsize
        first, count = _covering(start[1], out.shape[1], item)
        data = self.stored.read((first,), (count,)).view(torch.uint8)
        out.copy_(data.narrow(0, start[1] % item, out.shape[1]))


@dataclass(frozen=True, eq=False, repr=False)
class Widened(LazyTensor):
    """Codes that are numbers themselves: FP8 or int8."""

    codes: LazyTensor

    @classmethod
    def of(cls, codes: LazyTensor) -> LazyTensor:
        return cls(codes.shape, torch.float32, codes)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        codes = self.codes.read(start, tuple(out.shape))
        if codes.dtype != torch.float8_e4m3fn or _holds_nan(codes):
            out.copy_(codes)
            return
        # torch converts FP8 value by value. With its bits moved, it is a float16 of 1/256 the size, which is fast.
        bits = converted(codes.view(torch.int8), torch.int16)
        bits.bitwise_left_shift_(7).bitwise_and_(~(1 << 14))
        out.copy_(bits.view(torch.float16)).mul_(256)


def _holds_nan(codes: torch.Tensor) -> bool:
    return bool(codes.view(torch.int8).max() == 0x7F or codes.view(torch.uint8).max() == 0xFF)


@dataclass(frozen=True, eq=False, repr=False)
class LookedUp(LazyTensor):
    """Codes that are places in a table. A byte holds one code if that has 256 values, and two if it has 16."""

    codes: LazyTensor
    table: LazyTensor
    high_first: bool

    @classmethod
    def of(cls, codes: LazyTensor, table: LazyTensor, high_first: bool = False) -> LazyTensor:
        if codes.dtype != torch.uint8 or table.shape not in ((16,), (256,)):
            raise ShapeError(f"{dtype_name(codes.dtype)} codes do not fit a table of {list(table.shape)} values")
        per_byte = 2 if table.numel == 16 else 1
        return cls((codes.shape[0], codes.shape[1] * per_byte), torch.float32, codes, table, high_first)

    @cached_property
    def _by_byte(self) -> torch.Tensor:
        """Each byte's values as one item, so that one look-up serves both codes."""
        values = self.table.read().float()
        if len(values) == 256:
            return values
        high, low = values.repeat_interleave(16), values.repeat(16)
        return torch.stack([high, low] if self.high_first else [low, high], 1).view(torch.int64).flatten()

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        (height, width), per_byte = out.shape, self.shape[1] // self.codes.shape[1]
        first, count = _covering(start[1], width, per_byte)
        codes = converted(self.codes.read((start[0], first), (height, count)), torch.int32)
        fits = out.is_contiguous() and count * per_byte == width and out.storage_offset() % per_byte == 0
        values = out if fits else new_block((height, count * per_byte), torch.float32)
        torch.index_select(self._by_byte, 0, codes.view(-1), out=values.view(-1).view(self._by_byte.dtype))
        if not fits:
            out.copy_(values.narrow(1, start[1] % per_byte, width))


@dataclass(frozen=True, eq=False, repr=False)
class Fields(LazyTensor):
    """Whole numbers that are packed into int32 words along one axis."""

    words: LazyTensor
    axis: int
    places: tuple[int, ...]
    """Where in a word each number lies, counted in fields from the lowest bits."""
    offset: int
    """Taken off each number."""
    word_addend: int
    """Added to each word before it is cut up, so a field may carry into the next."""

    @classmethod
    def of(
        cls,
        words: LazyTensor,
        bits: int,
        axis: int,
        places: tuple[int, ...] = (),
        offset: int = 0,
        word_addend: int = 0,
    ) -> LazyTensor:
        if words.dtype != torch.int32 or words.ndim != 2:
            raise ShapeError(f"packed numbers should be a matrix of int32, and are {dtype_name(words.dtype)}")
        places = places or tuple(range(WORD_BITS // bits))
        shape = replaced(words.shape, axis, words.shape[axis] * len(places))
        return cls(shape, torch.float32, words, axis, places, offset, word_addend)

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        axis, per_word = self.axis, len(self.places)
        bits = WORD_BITS // per_word
        first, count = _covering(start[axis], out.shape[axis], per_word)
        words = self.words.read(replaced(start, axis, first), replaced(tuple(out.shape), axis, count))
        words += self.word_addend
        shifts = bits * torch.tensor(self.places, dtype=torch.int32, device="cpu")
        fields = words.unsqueeze(axis + 1) >> (shifts[:, None] if axis == 0 else shifts)
        fields &= (1 << bits) - 1
        fields -= self.offset
        out.copy_(fields.flatten(axis, axis + 1).narrow(axis, start[axis] % per_word, out.shape[axis]))
