"""torchtune's checkpoints in transformers' or Meta's layout. After LoRA training, they have the adapter merged in."""

import re
from dataclasses import replace

from porting.errors import BadInput, counted, some
from porting.sources import meta, plain
from porting.sources.base import Format, RawCheckpoint, Request, RunLayout, require_all
from porting.sources.steps import has_tag, last_finished
from porting.storage import Folder

EPOCH_FILE = r"(?:hf_model_(\d+)|meta_model|model-(\d+)-of-\d+)_(\d+)\.(?:pt|safetensors)"
"""Through 0.4, all epochs lie in one folder."""
ONE_SHARD = r"(ft-)?model-00001-of-00001\.bin"
OWN_ADAPTER = r"adapter_(\d+|model)\.pt"
ADAPTERS = rf"{OWN_ADAPTER}|adapter_model\.(safetensors|bin)"


def _epochs(folder: Folder) -> dict[str, dict[int, str]]:
    """Each one's files by their numbers. The latest comes first."""
    epochs: dict[str, dict[int, str]] = {}
    for found in sorted(folder.files_like(EPOCH_FILE), key=lambda found: -int(found[3])):
        epochs.setdefault(f"epoch {found[3]}", {})[int(found[1] or found[2] or 1)] = found[0]
    return epochs


def _joined(request: Request, names: list[str]) -> RawCheckpoint:
    shards = [plain.read_weights(replace(request, file=name)) for name in names]
    raw, *others = filter(None, shards)
    tensors = raw.ranks[0].tensors
    for other in others:
        if twice := tensors.keys() & other.ranks[0].tensors.keys():
            raise BadInput(
                f"{other.files[0]}: another shard has {some(sorted(twice), 3)} too. Use the files of one save."
            )
        tensors |= other.ranks[0].tensors
        raw.files += other.files
    raw.is_module_state = "tok_embeddings.weight" not in tensors
    if not raw.is_module_state:
        meta.add_params(raw, request)
    return raw


def _by_epoch(request: Request) -> RawCheckpoint | None:
    epochs = _epochs(request.folder)
    shards = max(number for files in epochs.values() for number in files)

    def read_epoch(epoch: str) -> RawCheckpoint:
        files = epochs[epoch]
        wanted = (files.get(number, f"shard {number} of {epoch}") for number in range(1, shards + 1))
        raw = _joined(request, require_all(request.folder, wanted, list(files.values())))
        raw.description = f"torchtune, {epoch}, {counted(shards, 'file')}"
        raw.other_files = {name: "another epoch" for held in epochs.values() for name in held.values()}
        return raw

    if request.file:
        return read_epoch(next(epoch for epoch, files in epochs.items() if request.file in files.values()))
    if request.tag:
        return next((read_epoch(epoch) for epoch in epochs if has_tag(epoch.replace(" ", "_"), request.tag)), None)
    return last_finished(request.folder, list(epochs), read_epoch)


def _found(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    has_usual_model = any(name in folder or f"{name}.index.json" in folder for name in plain.MODELS)
    has_other_model = has_usual_model or folder.files_like(meta.RANK)  # it may be the base, so the user must choose
    if request.points_at(EPOCH_FILE) and (request.file or not has_other_model):
        return _by_epoch(request)
    if request.tag:
        return None
    if request.points_at(ONE_SHARD) and not has_usual_model:
        return _joined(request, [folder.files_like(ONE_SHARD)[0][0]])
    is_epoch_folder = re.fullmatch(r"(epoch|step)_\d+", folder.name) and folder.files_like(OWN_ADAPTER)
    return plain.read(request) if is_epoch_folder else None


def read(request: Request) -> RawCheckpoint | None:
    raw = None if request.wants_adapter and request.folder.files_like(ADAPTERS) else _found(request)
    if raw:
        raw.other_files |= {found[0]: "merged into the model already" for found in request.folder.files_like(ADAPTERS)}
    return raw


FORMAT = Format(
    "torchtune",
    "hf_model and meta_model files, and epoch folders",
    EPOCH_FILE,
    read,
    order=-10,
    takes_tag=True,
    runs=RunLayout(step_names=("epoch_{}",)),
)
