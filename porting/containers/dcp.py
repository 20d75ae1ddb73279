"""PyTorch distributed checkpoints: a `.metadata` pickle that points into runs of `torch.save` zips."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from porting import limits
from porting.containers.pickles import Unpickler
from porting.containers.torch_file import DTYPES, read_torch
from porting.errors import BadInput, damaged, reading
from porting.storage import File
from porting.storage.parts import Part
from porting.tensors import Constant, LazyTensor, Shape, paste


@dataclass(frozen=True, eq=False, repr=False)
class Chunk(LazyTensor):
    """A piece whose zip is opened only when its values are wanted."""

    file: File
    is_its_operand = True

    @cached_property
    def _inside(self) -> LazyTensor:
        found = read_torch(self.file)
        if not isinstance(found, LazyTensor) or (found.numel, found.dtype) != (self.numel, self.dtype):
            raise damaged(self.file, "a chunk is not what .metadata says, so they come from different saves")
        return found.reshape(self.shape)

    def operands(self) -> Iterator[LazyTensor]:
        yield self._inside

    def fill(self, start: Shape, out: torch.Tensor) -> None:
        self._inside.fill(start, out)


class DistributedCheckpoint:
    """`locate` turns a name from the metadata into a file of the checkpoint."""

    def __init__(self, metadata: File, locate: Callable[[str], File]) -> None:
        self._path, self._locate = str(metadata), locate
        self.files: dict[str, File] = {}
        self.chunks: dict[str, dict[str, LazyTensor]] = {}
        """What each file holds of the tensors that were asked for."""
        with reading(self._path, "a distributed checkpoint's metadata"), metadata.stream(1 << 20) as stream:
            if metadata.size > limits.DCP_METADATA_BYTES:
                raise ValueError(f"it is over the limit of {limits.DCP_METADATA_BYTES:,} bytes")
            allowance = max(limits.PICKLE_BYTES, limits.DCP_METADATA_GROWTH * metadata.size)
            saved = Unpickler(stream, metadata.size, allowance=allowance).load().attributes
            self._entries = {str(key): entry.attributes for key, entry in saved["state_dict_metadata"].items()}
            self._places = {
                (index.attributes["fqn"], index.attributes.get("offset")): place.attributes
                for index, place in saved["storage_data"].items()
            }
            nesting = saved.get("planner_data") or {}
            self.paths = {key: tuple(map(str, nesting.get(key, (key,)))) for key in self._entries}
            self.shapes: dict[str, Shape] = {
                key: tuple(map(int, entry["size"])) for key, entry in self._entries.items() if "size" in entry
            }

    def extent(self, key: str, corner: Shape | None = None) -> File:
        place = self._places[key, corner]
        name = place["relative_path"]
        if place.get("transform_descriptors") or name.endswith(".safetensors"):
            raise BadInput(f"{self._path}: its chunks are compressed or safetensors. Save with the default writer.")
        if name not in self.files:
            self.files[name] = self._locate(name)
        start, stop = int(place["offset"]), int(place["offset"]) + int(place["length"])
        if not 0 <= start < stop <= self.files[name].size:
            raise damaged(self.files[name], "the file is truncated: .metadata points past its end")
        return Part.of(self.files[name], start, stop - start)

    def _dtype(self, key: str) -> torch.dtype:
        properties = self._entries[key]["properties"]
        return DTYPES[(properties.attributes.get("dtype") or properties.state[0]).name]

    def pieces(self, key: str) -> Iterator[tuple[Shape, Chunk]]:
        """Each with its corner."""
        for chunk in self._entries[key]["chunks"]:
            corner, size = (tuple(map(int, chunk.attributes[field])) for field in ("offsets", "sizes"))
            if min(size, default=1) > 0:
                yield corner, Chunk(size, self._dtype(key), self.extent(key, corner))

    def tensor(self, key: str) -> LazyTensor:
        with reading(f"{self._path} ({key})", "a whole tensor"):
            if 0 in self.shapes[key]:
                return Constant(self.shapes[key], self._dtype(key))
            pieces = list(self.pieces(key))
            for _, piece in pieces:
                self.chunks.setdefault(str(piece.file), {})[key] = piece
            return paste(self.shapes[key], pieces)

    def value(self, key: str) -> Any:
        """An entry that is not a tensor."""
        with reading(self._path, "a distributed checkpoint's metadata"):
            return read_torch(self.extent(key))
