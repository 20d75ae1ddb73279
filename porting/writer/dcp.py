"""The frames of a PyTorch distributed checkpoint. Its `.metadata` is made of torch's own classes."""

import io
import pickle
from collections import defaultdict
from typing import Any

import torch

from porting.tensors import LazyTensor, Shape
from porting.writer.frames import Frame, length_of
from porting.writer.torch_file import torch_frame

PROPERTIES_OF_OLDER_TORCH = 5


class _MetadataPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Recent torch adds a tensor's strides to its properties, which the older torch of a training stack refuses."""
        if type(value).__name__ != "TensorProperties":
            return NotImplemented
        make, arguments, state = value.__reduce_ex__(2)[:3]
        return make, arguments, state[:PROPERTIES_OF_OLDER_TORCH]


def pickled_metadata(metadata: Any) -> bytes:
    stream = io.BytesIO()
    _MetadataPickler(stream, protocol=4).dump(metadata)
    return stream.getvalue()


class DistributedFrames:
    def __init__(self) -> None:
        from torch.distributed.checkpoint import filesystem, metadata  # slow to import

        self._classes: Any = metadata
        self._place_class: Any = filesystem._StorageInfo
        self._frames: dict[str, Frame] = defaultdict(list)
        self._lengths: dict[str, int] = defaultdict(int)
        self._entries: dict[str, Any] = {}
        self._places: dict[Any, Any] = {}

    def _append(self, file: str, index: Any, frame: Frame) -> None:
        length = length_of(frame)
        self._places[index] = self._place_class(file, self._lengths[file], length)
        self._frames[file] += frame
        self._lengths[file] += length

    def add_chunk(self, file: str, key: str, shape: Shape, corner: Shape, chunk: LazyTensor) -> None:
        """`shape` is that of the whole tensor."""
        classes = self._classes
        if key not in self._entries:
            properties = classes.TensorProperties(chunk.dtype)
            self._entries[key] = classes.TensorStorageMetadata(properties, torch.Size(shape), [])
        chunks = self._entries[key].chunks
        chunks.append(classes.ChunkStorageMetadata(torch.Size(corner), torch.Size(chunk.shape)))
        self._append(file, classes.MetadataIndex(key, corner, len(chunks) - 1), torch_frame(chunk, name=key))

    def add_value(self, file: str, key: str, saved: Frame) -> None:
        self._entries[key] = self._classes.BytesStorageMetadata()
        self._append(file, self._classes.MetadataIndex(key), saved)

    def frames(self) -> dict[str, Frame]:
        metadata = self._classes.Metadata(self._entries, planner_data={}, storage_data=self._places)
        return {**self._frames, ".metadata": [pickled_metadata(metadata)]}
