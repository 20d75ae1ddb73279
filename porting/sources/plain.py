"""Folders laid out as transformers does it, and single files."""

import re
from collections.abc import Callable
from typing import Any

from porting.containers import kind_of, read_file
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, reading, some
from porting.sources.base import Format, Rank, RawCheckpoint, Request, Tensors, counted
from porting.sources.state import training_args, weights_in
from porting.storage import File, each

MODELS = ["model.safetensors", "pytorch_model.bin", "model_state.pdparams", "pytorch_model_fsdp.bin"]
ADAPTERS = ["adapter_model.safetensors", "adapter_model.bin", "mm_projector.bin"]
NOT_WEIGHTS = r"(?!training_args|optim|scheduler|scaler|rng_state|random_states|master_weights|ckpt_strategy)"
WEIGHT_FILE = NOT_WEIGHTS + r".*\.(safetensors|bin|pt|pth|ckpt|pdparams)"
SHARD = re.compile(r"(.+)-\d{5}-of-\d{5,6}(\.\w+)")


def entry_file(request: Request) -> str | None:
    """The one weight file or the index. A glob would also find stale and unrelated files."""
    folder, name = request.folder, request.file
    if name is None:
        for usual in ADAPTERS + MODELS if request.wants_adapter else MODELS + ADAPTERS:
            index = usual + ".index.json"
            if (
                usual in folder
                and index in folder
                and usual not in folder.settings(index).get("weight_map", {}).values()
            ):
                raise BadInput(f"{folder}: of {usual} and {index}, one is stale. Give the right one as the source.")
            if found := next((entry for entry in (index, usual) if entry in folder), None):
                return found
        names = [found[0] for found in folder.files_like(r".*\.index\.json|param_name_map\.json")]
        names = names or [found[0] for found in folder.files_like(WEIGHT_FILE)]
        if len(names) > 1 and not all(map(SHARD.fullmatch, names)):
            raise BadInput(f"{folder}: it holds several checkpoints: {some(names)}. Give one of them as the source.")
        name = next(iter(names), None)
    if name and (shard := SHARD.fullmatch(name)):
        index = f"{shard[1]}{shard[2]}.index.json"
        if index not in folder:
            raise BadInput(f"{folder}: {index}, which lists the shards, is missing. Copy it beside them.")
        return index
    return name


def _index(request: Request, name: str) -> dict[str, str]:
    index = request.folder.settings(name)
    homes = index.get("weight_map", index)
    if not (isinstance(homes, dict) and homes and all(isinstance(home, str) for home in homes.values())):
        raise BadInput(f"{request.folder}/{name}: this is no index of weight files. Give the folder or a weight file.")
    return homes


def written_by(request: Request) -> str | None:
    """The kind of the weight files; for safetensors, the `format` in their metadata, which tells frameworks apart."""
    try:
        name = entry_file(request)
    except BadInput:
        return None  # the files may be another source's ranks or steps
    if name and name.endswith(".json"):
        name = request.folder.confined(min(_index(request, name).values()))
    if not name:
        return None
    kind = kind_of(file := request.folder.file(name))
    return read_safetensors(file)[1].get("format", kind) if kind == "safetensors" else kind


def read_weights(request: Request, read: Callable[[File], Any] = read_file) -> RawCheckpoint | None:
    folder, name = request.folder, entry_file(request)
    if name is None:
        return None
    if not name.endswith(".json"):
        file = folder.file(name)
        raw = read(file)
        with reading(file, "a state dict"):
            weights, nesting, dropped = weights_in(raw, file)
        description = f"one {kind_of(file)} file"
        return RawCheckpoint(
            "plain", description, [Rank(name, weights)], [file], training_args(raw), dropped=dropped, nesting=nesting
        )

    listed: dict[str, set[str]] = {}
    for tensor, home in _index(request, name).items():
        listed.setdefault(home, set()).add(tensor)
    files = folder.files(map(folder.confined, sorted(listed)))
    tensors: Tensors = {}
    for home, file, raw in zip(sorted(listed), files, each(read, files)):
        with reading(file, "a state dict"):
            held = weights_in(raw, file)[0]
        if different := listed[home] ^ held.keys():
            raise BadInput(
                f"{file}: it disagrees with {name} about {some(sorted(different), 3)}. "
                "They come from different saves: use the index that was written with the shards."
            )
        tensors |= held
    return RawCheckpoint("plain", counted(len(files), f"{kind_of(files[0])} shard"), [Rank(name, tensors)], files)


FORMAT = Format(
    "transformers",
    "folders and single files: safetensors, .bin, .pt, .pth, indexes, PEFT adapters",
    WEIGHT_FILE,
    read_weights,
    order=100,
)
