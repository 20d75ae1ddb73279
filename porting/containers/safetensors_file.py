"""The header of a safetensors file. The library maps the file and gives no offsets, so it is read here."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from porting import limits
from porting.errors import BadInput, damaged, reading
from porting.storage import File
from porting.tensors import LazyTensor, stored

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LABELS = {dtype: label for label, dtype in DTYPES.items()}


def header_for(
    tensors: Mapping[str, LazyTensor], written_by: str | None = "pt", labels: Mapping[torch.dtype, str] = LABELS
) -> bytes:
    """Of a file that holds these tensors in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": written_by}} if written_by else {}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": labels[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(unique := dict(pairs)) < len(pairs):
        raise ValueError("a name stands twice in the header")
    return unique


def read_safetensors(file: File, u16: torch.dtype = torch.uint16) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """The tensors and the metadata. Paddle labels bfloat16 as U16."""
    with reading(file, "a safetensors file"):
        length = int.from_bytes(file.bytes_at(0, 8), "little")
        if length > limits.HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {limits.HEADER_BYTES:,} bytes")
        text = file.bytes_at(8, length)
        if text.count(b"{") + text.count(b"[") > 3 * limits.TENSORS:
            raise ValueError(f"it lists more than the limit of {limits.TENSORS:,} tensors")
        header = json.loads(text, object_pairs_hook=_without_repeats)
        metadata = dict(header.pop("__metadata__", None) or {})
        tensors: dict[str, LazyTensor] = {}
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise BadInput(f"{file}: {name} has the unknown or quantised type {entry['dtype']}.")
            dtype = u16 if entry["dtype"] == "U16" else DTYPES[entry["dtype"]]
            tensors[name] = stored(file, 8 + length + end, dtype, entry["shape"])
            if entry["data_offsets"] != [end, end := end + tensors[name].nbytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape or its neighbours")
        if 8 + length + end != file.size:
            raise damaged(file, "its length is not what its header says")
        return tensors, metadata
