"""FSDP: PyTorch distributed checkpoints, and files of DTensors saved by each rank."""

from typing import Any

from porting.containers.dcp import DistributedCheckpoint
from porting.containers.pickles import Opaque
from porting.containers.torch_file import read_torch
from porting.errors import BadInput, counted, reading, some
from porting.sources.base import Format, Rank, RawCheckpoint, Request, RunLayout, numbered_files, require_same
from porting.sources.state import leaves, ordinary_tensor, pick_weights
from porting.storage import File, Folder, each
from porting.tensors import Agreed, LazyTensor, join

DISTRIBUTED = r".*\.metadata|.*\.distcp"
VERL = r"model_world_size_(\d+)_rank_\d+\.pt"
ACCELERATE = r"pytorch_model_fsdp_0_rank(\d+)\.bin"
FLAT = r"pytorch_model_fsdp_rank\d+\.bin"


def open_distributed(folder: Folder) -> DistributedCheckpoint:
    if ".metadata" not in folder:
        if folder.files_like(r"__\d+\.metadata"):
            raise BadInput(f"{folder}: each rank wrote its own metadata. Save again with use_collectives=True.")
        raise BadInput(f"{folder}: the hidden file .metadata is missing; `cp *` leaves it behind. Copy it into place.")
    return DistributedCheckpoint(folder.file(".metadata"), lambda name: folder.file(folder.confined(name)))


def _distributed(folder: Folder) -> RawCheckpoint:
    checkpoint = open_distributed(folder)
    keys = {checkpoint.paths[key]: key for key in checkpoint.shapes}
    names, dropped = pick_weights({path: len(checkpoint.shapes[key]) for path, key in keys.items()})
    if not names:
        raise BadInput(f"{folder}: it holds optimizer state and no weights. Give the folder of the model.")
    tensors = {name: checkpoint.tensor(keys[path]) for name, path in names.items()}
    files = list(checkpoint.files.values())
    description = f"PyTorch distributed checkpoint, {counted(len(files), 'file')}"
    return RawCheckpoint(
        "fsdp",
        description,
        [Rank(folder.name, tensors)],
        files,
        dropped=dropped,
        nesting=names,
        shares=checkpoint.chunks,
        is_module_state=True,
    )


def _mesh_axis(name: str, placements: tuple[Opaque, ...], pieces: list[tuple[Any, str, LazyTensor]]) -> LazyTensor:
    """Undo the placement on one axis of the device mesh after another."""
    if not placements:
        return Agreed.among([(f"{name} of {holder}", tensor) for _, holder, tensor in pieces])
    groups: dict[int, list[tuple[Any, str, LazyTensor]]] = {}
    for coordinate, holder, tensor in pieces:
        groups.setdefault(coordinate[0], []).append((coordinate[1:], holder, tensor))
    parts = []
    for at in range(len(groups)):
        files = some(holder for _, holder, _ in groups[at])
        parts.append((f"{name} of {files}", _mesh_axis(name, placements[1:], groups[at])))
    kind = placements[0].name.rpartition(".")[2]
    if kind == "Replicate":
        return Agreed.among(parts)
    if kind == "Shard":
        return join([part for _, part in parts if part.numel] or [parts[0][1]], placements[0].attributes["dim"])
    raise BadInput(
        f"{name} is placed as {kind}, which cannot be undone from rank files. Save a distributed checkpoint."
    )


def _whole(name: str, values: list[Any], files: list[File]) -> LazyTensor:
    holders = [file.name for file in files]
    if not (isinstance(values[0], Opaque) and values[0].name.endswith("DTensor")):
        return Agreed.among(
            [(f"{name} of {holder}", ordinary_tensor(value, name, holder)) for holder, value in zip(holders, values)]
        )
    specs = [value.attributes["_spec"].attributes for value in values]
    coordinates = [tuple(spec["mesh"].attributes["_coordinate_on_dim"]) for spec in specs]
    pieces = [(at, holder, v.attributes["_local_tensor"]) for at, holder, v in zip(coordinates, holders, values)]
    whole = _mesh_axis(name, tuple(specs[0]["placements"]), pieces)
    if whole.shape != tuple(values[0].args[2]):
        raise ValueError(f"the ranks' parts of {name} give {list(whole.shape)}, not {list(values[0].args[2])}")
    return whole


def _per_rank(files: list[File]) -> RawCheckpoint:
    states = each(lambda file: leaves(read_torch(file), file), files)
    require_same("list of tensors", [(file, list(state)) for file, state in zip(files, states)])
    names, dropped = pick_weights(dict.fromkeys(states[0], 2))
    tensors = {name: _whole(name, [state[path] for state in states], files) for name, path in names.items()}
    description = f"FSDP, {counted(len(files), 'rank')}"
    return RawCheckpoint(
        "fsdp", description, [Rank(files[0].name, tensors)], files, dropped=dropped, is_module_state=True
    )


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    with reading(folder, "a whole FSDP checkpoint"):
        if request.file is None and "pytorch_model_fsdp_0" in folder:
            return _distributed(folder / "pytorch_model_fsdp_0")
        if request.points_at(DISTRIBUTED):
            return _distributed(folder)
        if request.points_at(VERL):
            world = int(folder.files_like(VERL)[0][1])
            name = f"model_world_size_{world}_rank_{{}}.pt".format
            return _per_rank(numbered_files(folder, r"model_world_size_\d+_rank_(\d+)\.pt", name, world))
        if request.points_at(ACCELERATE):
            return _per_rank(numbered_files(folder, ACCELERATE, "pytorch_model_fsdp_0_rank{}.bin".format))
    if request.points_at(FLAT):
        raise BadInput(
            f"{folder}: these are FSDP1 local state dicts, whose flat parameters record no names or shapes. "
            "Load them with the training code and save a sharded or full state dict."
        )
    return None


FORMAT = Format(
    "FSDP",
    "distributed checkpoints, accelerate's and Trainer's folders, verl's DTensor files",
    f"{DISTRIBUTED}|{VERL}|{ACCELERATE}|{FLAT}|pytorch_model_fsdp_0",
    read,
    order=30,
    runs=RunLayout(
        step_names=("global_step_{}",),
        inner_folders=r"global_step_\d+.*|actor|pytorch_model_fsdp_0|step.?\d+",
        side_folders=("huggingface", "lora_adapter"),
        model_folders=("actor",),  # verl saves the critic beside it
    ),
)
