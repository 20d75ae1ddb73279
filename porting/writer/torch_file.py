"""One file that `torch.load` reads, streamed: a zip of a pickle and each tensor's bytes."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from porting.containers.torch_file import STORAGES
from porting.errors import BadInput
from porting.tensors import LazyTensor, blocks, dtype_name
from porting.tensors.lazy import row_major
from porting.writer.shards import BlockReader

STORAGE_CLASSES = {dtype: getattr(torch, name) for name, dtype in STORAGES.items()}
ALIGNMENT = 64


class _Storage(int):
    """A tensor's number, in the place of its data."""


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.stored: list[LazyTensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return NotImplemented
        self.stored.append(value)
        arguments: Any = (_Storage(len(self.stored) - 1), 0, value.shape, row_major(value.shape), False, OrderedDict())
        return torch._utils._rebuild_tensor_v2, arguments

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        tensor = self.stored[value]
        return "storage", STORAGE_CLASSES[tensor.dtype], str(int(value)), "cpu", tensor.numel


def write_torch(
    path: Path, tensors: Mapping[tuple[str, ...], LazyTensor], scan: bool, advance: Callable[[int], None]
) -> None:
    """Each tensor goes under its keys in nested dicts. Tied tensors share their data."""
    tree: dict[str, Any] = {}
    distinct: dict[str, tuple[str, LazyTensor]] = {}
    for keys, tensor in tensors.items():
        if tensor.dtype not in STORAGE_CLASSES:
            raise BadInput(f"{keys[-1]} is {dtype_name(tensor.dtype)}. Write safetensors instead, or use --drop.")
        level = tree
        for key in keys[:-1]:
            level = level.setdefault(key, {})
        level[keys[-1]] = distinct.setdefault(tensor.digest, (keys[-1], tensor))[1]
    pickler, read = _Pickler(pickled := io.BytesIO()), BlockReader(scan)
    pickler.dump(tree)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in (("data.pkl", pickled.getvalue()), ("byteorder", b"little"), ("version", b"3\n")):
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for number, tensor in enumerate(pickler.stored):
            member = zipfile.ZipInfo(f"archive/data/{number}")
            # torch.load(mmap=True) needs aligned data. The header has 30 bytes, our padding 4 and zip64's field 20.
            padding = -(file.tell() + 30 + len(member.filename) + 4 + 20) % ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            with archive.open(member, "w", force_zip64=True) as stream:
                for block in blocks(tensor):
                    advance(stream.write(read(distinct[tensor.digest][0], tensor, *block)))
