"""A GGUF file's metadata and tensors. The `gguf` package maps the whole file to read them, so that is done here."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from porting import limits
from porting.errors import BadInput, reading
from porting.storage import File
from porting.tensors import LazyTensor, Shape, stored

MAGIC = b"GGUF"
VERSIONS = (2, 3)
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
TEXT, ARRAY = 8, 9
PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
USUAL_ALIGNMENT = 32
READ_BYTES = 1 << 20
MOST_ITEMS = 10_000_000
VALUES_AT_ONCE = 1 << 19


@dataclass(frozen=True, eq=False, repr=False)
class GgmlBlocks(LazyTensor):
    """One row of float32 values for each row of bytes in `codes`."""

    codes: LazyTensor
    kind: Any

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        import gguf

        # `gguf.dequantize` would go through the rows sixteen at a time, and copy each result again.
        block_type = getattr(gguf.quants, self.kind.name)
        block_type.init_grid()
        codes = self.codes.narrow(0, start[0], len(out)).read().numpy()
        step = VALUES_AT_ONCE // self.shape[1]
        for first in range(0, len(codes), step):
            with np.errstate(all="ignore"):
                values = torch.from_numpy(block_type.dequantize_blocks(codes[first : first + step]))
            out[first : first + step] = values.narrow(1, start[1], out.shape[1])


@dataclass(frozen=True)
class GgufContent:
    metadata: dict[str, Any]
    tensors: dict[str, LazyTensor]
    block_types: dict[str, str]
    """Of the tensors that are quantised."""


class _Header:
    def __init__(self, file: File) -> None:
        self._stream = file.stream(READ_BYTES)
        self.position = 0

    def _bytes(self, count: int) -> bytes:
        self.position += count
        if self.position > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        data = self._stream.read(count)
        if len(data) < count:
            raise EOFError("it ends inside its header")
        return data

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self._bytes(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def count(self, most: int) -> int:
        count = self.number("Q")
        if count > most:
            raise ValueError(f"it lists {count:,} entries, over the limit of {most:,}")
        return count

    def text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()

    def value(self, kind: int) -> Any:
        if kind == TEXT:
            return self.text()
        if kind != ARRAY:
            number = self.number(NUMBERS[kind])
            return float(str(np.float32(number))) if NUMBERS[kind] == "f" else number  # 1e-05, as it was meant
        kind, count = self.number("I"), self.count(MOST_ITEMS)
        return self.numbers(NUMBERS[kind], count) if kind in NUMBERS else [self.value(kind) for _ in range(count)]


def _block_type(file: File, name: str, number: int) -> Any:
    import gguf

    try:
        kind = gguf.GGMLQuantizationType(number)
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except (ValueError, NotImplementedError) as error:
        raise BadInput(
            f"{file}: {name} has a type that the gguf package cannot read ({error}). Upgrade gguf, or take another "
            "quantisation of the model."
        ) from error
    return kind


def _tensor(file: File, offset: int, kind: Any, shape: Shape) -> LazyTensor:
    import gguf

    if kind.name in PLAIN_TYPES:
        return stored(file, offset, PLAIN_TYPES[kind.name], shape)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if shape[-1] % values:
        raise ValueError(f"rows of {shape[-1]} values are no whole blocks of {kind.name}")
    count = math.prod(shape) // values
    codes = stored(file, offset, torch.uint8, (count, size))
    return GgmlBlocks((count, values), torch.float32, codes, kind).reshape(shape)


def read_gguf(file: File) -> GgufContent:
    with reading(file, "a GGUF file"):
        header = _Header(file)
        _, version = header.numbers("I", 2)
        if version not in VERSIONS:
            raise BadInput(
                f"{file}: its GGUF version reads as {version}, and only 2 and 3 are read, in little-endian order. "
                "Convert the model again with llama.cpp."
            )
        tensor_count, key_count = header.count(limits.TENSORS), header.count(limits.TENSORS)
        metadata = {header.text(): header.value(header.number("I")) for _ in range(key_count)}
        entries = {}
        for _ in range(tensor_count):
            name, shape = header.text(), header.numbers("Q", header.number("I"))
            entries[name] = tuple(reversed(shape)), header.number("I"), header.number("Q")
        if (len(entries), len(metadata)) != (tensor_count, key_count):
            raise ValueError("a name stands twice in the header")
        start = header.position + -header.position % metadata.get("general.alignment", USUAL_ALIGNMENT)
        examples = {number: name for name, (_, number, _) in entries.items()}
        kinds = {number: _block_type(file, name, number) for number, name in examples.items()}
        tensors = {
            name: _tensor(file, start + at, kinds[number], shape) for name, (shape, number, at) in entries.items()
        }
        names = {name: kinds[number].name for name, (_, number, _) in entries.items()}
    return GgufContent(metadata, tensors, {name: kind for name, kind in names.items() if kind not in PLAIN_TYPES})
