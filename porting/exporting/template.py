"""The frames of a checkpoint's own files, without its optimizer. Each slot starts out with the template's values."""

import copy
import os
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch

from porting.containers import kind_of, read_file
from porting.containers.numpy_files import read_npy
from porting.containers.safetensors_file import LABELS, header_for, read_safetensors
from porting.errors import BadInput, reading, some
from porting.exporting.harmless import unknown_names
from porting.files.kinds import may_hold_weights
from porting.inputs import Inputs
from porting.sources.fsdp import open_distributed
from porting.sources.megatron import OPTIMIZER_KEY
from porting.sources.state import OPTIMIZER
from porting.storage import File, Folder
from porting.tensors import LazyTensor, Stored, walk
from porting.writer.dcp import DistributedFrames
from porting.writer.frames import Frame, Slot
from porting.writer.mindspore_file import mindspore_frame
from porting.writer.numpy_files import npy_frame, paddle_frame
from porting.writer.torch_file import torch_frame

OF_THE_OPTIMIZER = re.compile(rf"{OPTIMIZER.pattern}|opt_param_scheduler|lr_scheduler")
NEEDED_TO_LOAD = r"(latest_)?train_state\.pt|io\.json|meta\.json"
"""We do not read these, and their frameworks do."""
FRAMEWORKS = ("meta", "megatron", "mindspore", "paddle", "declared", "plain")


def _without_optimizer(saved: Any) -> Any:
    """Each tensor gets a slot of its own, since those that shared their data may differ now."""
    if isinstance(saved, dict):
        return {
            key: _without_optimizer(value) for key, value in saved.items() if not OF_THE_OPTIMIZER.fullmatch(str(key))
        }
    return copy.copy(saved) if isinstance(saved, LazyTensor) else saved


@dataclass
class Template:
    inputs: Inputs
    is_trusted: bool

    def __post_init__(self) -> None:
        base = self.inputs.base
        if not base.dialect or base.dialect.companions or base.raw.framework not in FRAMEWORKS or base.raw.dequantised:
            raise BadInput(
                f"--like {base.label}: this is {base.raw.description}, and a template must be a whole, unquantised "
                "checkpoint of Meta, Megatron, MindSpore or Paddle. For a transformers folder, use "
                "`port-model SOURCE OUTPUT`."
            )
        self.location = self.inputs.locations["source"]
        self._paths = set(filter(self._is_its_own, self.inputs.used_files))
        top = PurePath(os.path.commonpath([self.location.folder.path, *self._paths]))
        self.root = self.location.folder
        while self.root.path != top:
            self.root = self.root.parent

    def _is_its_own(self, path: PurePath) -> bool:
        """Other steps may have been looked at, and a list of checksums would be wrong."""
        raw = self.inputs.base.raw
        if any(path == file.path for file in raw.files) or path.name == "common.pt":
            return path.is_relative_to(raw.chain[0].path)
        return not (may_hold_weights(path.name) or path.suffix in (".chk", ".distcp"))

    def name_of(self, path: PurePath) -> str:
        return path.relative_to(self.root.path).as_posix()

    def _weights_alone(self, tensors: dict[str, LazyTensor], places: set[tuple[File, int]]) -> dict[str, LazyTensor]:
        def is_weight(tensor: LazyTensor) -> bool:
            return any(isinstance(leaf, Stored) and (leaf.file, leaf.offset) in places for leaf in walk([tensor]))

        return {name: tensor for name, tensor in tensors.items() if is_weight(tensor)}

    def _pickled_again(self, saved: Any, file: File, stem: str = "archive") -> Frame:
        """A plain copy could hold calls that leave no trace in what was read."""
        if not self.is_trusted and (names := sorted(set(unknown_names(saved)))):
            raise BadInput(
                f"{file}: loading it would run {some(names, 3)}, and so would loading the export. Use --to, or "
                "--trust-remote-code if you trust the template."
            )
        return torch_frame(saved, stem)

    def _distributed_frames(self, folder: Folder) -> dict[str, Frame]:
        checkpoint, saved = open_distributed(folder), DistributedFrames()
        for key in checkpoint.paths:
            if OPTIMIZER_KEY.match(key):
                continue
            if key not in checkpoint.shapes:
                extent = checkpoint.extent(key)
                saved.add_value(extent.name, key, self._pickled_again(read_file(extent), extent))
                continue
            for corner, chunk in checkpoint.pieces(key):
                saved.add_chunk(chunk.file.name, key, checkpoint.shapes[key], corner, chunk)
        return saved.frames()

    def _frame(self, file: File, places: set[tuple[File, int]]) -> Frame:
        if file.path.suffix == ".npy":
            return npy_frame(file.path.stem, read_npy(file))
        match kind_of(file):
            case "torch":
                return self._pickled_again(_without_optimizer(read_file(file)), file, file.path.stem)
            case "paddle":
                return paddle_frame(read_file(file))
            case "mindspore":
                return mindspore_frame(self._weights_alone(read_file(file), places))
        tensors, metadata = read_safetensors(file)
        labels = LABELS
        if any(tensor.dtype == torch.uint16 for tensor in tensors.values()):  # Paddle's word for bfloat16
            tensors, labels = read_safetensors(file, torch.bfloat16)[0], LABELS | {torch.bfloat16: "U16"}
        tensors = self._weights_alone(tensors, places)
        return [header_for(tensors, metadata.get("format"), labels), *(Slot(*item) for item in tensors.items())]

    def frames(self) -> dict[str, Frame]:
        raw = self.inputs.base.raw
        frames: dict[str, Frame] = {}
        weight_files = {file.path for file in raw.files}
        leaves = walk(tensor for rank in raw.ranks for tensor in rank.tensors.values())
        places = {(leaf.file, leaf.offset) for leaf in leaves if isinstance(leaf, Stored)}
        for home in sorted({path.parent for path in self._paths}):
            folder = self.root / self.name_of(home)
            names = {path.name for path in self._paths if path.parent == home and path.suffix != ".distcp"}
            own: dict[str, Frame] = {}
            with reading(folder, "a checkpoint that can be copied"):
                for file in folder.files(sorted(names | {found[0] for found in folder.files_like(NEEDED_TO_LOAD)})):
                    if file.name == ".metadata":
                        own |= self._distributed_frames(folder)
                    elif file.path in weight_files or file.name == "common.pt":
                        own[file.name] = self._frame(file, places)
                    elif file.path.suffix == ".pt":
                        own[file.name] = self._pickled_again(read_file(file), file, file.path.stem)
                    else:
                        own[file.name] = [file.content()]
            frames |= {self.name_of(home / name): frame for name, frame in own.items()}
        return frames
