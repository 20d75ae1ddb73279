"""Safetensors shards, laid out from shapes and then filled at known offsets by several threads."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory
from zlib_ng import zlib_ng

from porting.containers.safetensors_file import LABELS, header_for
from porting.errors import BadInput
from porting.storage.file import GrowingFile
from porting.tensors import LazyTensor, dtype_name, stored
from porting.writer.filling import Placed, fill_in, write_at
from porting.writer.trail import Trail

INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Shard:
    name: str
    tensors: dict[str, LazyTensor]
    """In the order in which they are written."""

    @cached_property
    def _in_file_order(self) -> dict[str, LazyTensor]:
        """Wide types go first, which keeps every tensor aligned."""
        return dict(sorted(self.tensors.items(), key=lambda item: -item[1].dtype.itemsize))

    @cached_property
    def header(self) -> bytes:
        return header_for(self._in_file_order)

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (tensor.nbytes for tensor in self._in_file_order.values())
        return dict(zip(self._in_file_order, accumulate(sizes, initial=len(self.header))))

    def as_written(self, folder: Path) -> dict[str, LazyTensor]:
        """Its tensors in the file, each of which can be read as soon as it is written."""
        file = GrowingFile(Path(os.path.abspath(folder / self.name)), self.size, 0)
        return {name: stored(file, self.offsets[name], t.dtype, t.shape) for name, t in self.tensors.items()}

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.header + "".join(t.digest for t in self.tensors.values()).encode()).hexdigest()


def lay_out(tensors: Mapping[str, LazyTensor], limit: int) -> tuple[list[Shard], dict[str, Any]]:
    """The shards, and their index by file name if there are several."""
    if odd := next((name for name, tensor in tensors.items() if tensor.dtype not in LABELS), None):
        raise BadInput(f"safetensors cannot hold {odd}, which is {dtype_name(tensors[odd].dtype)}. Use --drop.")
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    shards = [Shard(file, {name: tensors[name] for name in names}) for file, names in split.filename_to_tensors.items()]
    place = {name: number for number, name in enumerate(tensors)}
    shards.sort(key=lambda shard: place[next(iter(shard.tensors))])
    index = {INDEX: {"metadata": split.metadata, "weight_map": split.tensor_to_filename}}
    return shards, index if split.is_sharded else {}


def write_shard(
    shard: Shard, folder: Path, threads: int, scan: bool, trail: Trail, advance: Callable[[int], None]
) -> int:
    """Gives the file's CRC."""
    path = folder / shard.name
    path.write_bytes(b"")
    placed = [Placed(name, tensor, path, shard.offsets[name], scan) for name, tensor in shard.tensors.items()]
    crcs = fill_in(placed, threads, trail, advance)
    write_at(path, memoryview(shard.header), 0)  # last, so that an unfinished shard does not load
    crc = zlib_ng.crc32(shard.header)
    for name in shard.offsets:
        crc = zlib_ng.crc32_combine(crc, crcs[name], shard.tensors[name].nbytes)
    return crc
