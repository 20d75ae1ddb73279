"""Folders laid out as transformers does it, and single files."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from porting.containers import kind_of, read_file
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, counted, reading, some
from porting.rules import Projector
from porting.sources.base import Format, Rank, RawCheckpoint, Request, RunLayout, Tensors
from porting.sources.state import training_args, weights_in
from porting.sources.steps import has_tag, last_finished, latest_first
from porting.storage import File, Folder, each

FRAMEWORK = "plain"
MODELS = ["model.safetensors", "pytorch_model.bin", "model_state.pdparams", "pytorch_model_fsdp.bin"]
ADAPTERS = ["adapter_model.safetensors", "adapter_model.bin", "lora_model_state.pdparams", "peft_model.safetensors"]
LAST_FILE = "last.ckpt"
"""Lightning's copy of its latest step."""
NOT_WEIGHTS = r"(?!training_args|optim|scheduler|scaler|rng_state|random_states|master_weights|ckpt_strategy)"
WEIGHT_FILE = NOT_WEIGHTS + r".*\.(safetensors|bin|pt|pth|ckpt|pdparams)"
SHARD = re.compile(r"(.+)-\d{5}-of-\d{5,6}(\.\w+)")


def _usual_entry(request: Request) -> str | None:
    folder = request.folder
    companions = [companion for dialect in request.dialects for companion in dialect.companions]
    adapters = ADAPTERS + [companion.file for companion in companions if isinstance(companion, Projector)]
    for usual in adapters + MODELS if request.wants_adapter else MODELS + adapters:
        index = usual + ".index.json"
        if index in folder:
            if usual in folder and usual not in folder.settings(index).get("weight_map", {}).values():
                raise BadInput(f"{folder}: of {usual} and {index}, one is stale. Give the right one as the source.")
            return index
        if usual in folder:
            return usual
    return None


def _only_entry(folder: Folder) -> str | None:
    indexes = folder.files_like(r".*\.index\.json|param_name_map\.json")
    names = [found[0] for found in indexes or folder.files_like(WEIGHT_FILE)]
    if len(names) > 1 and not all(map(SHARD.fullmatch, names)):
        raise BadInput(f"{folder}: it holds several checkpoints: {some(names)}. Give one of them as the source.")
    return names[0] if names else None


def entry_file(request: Request) -> str | None:
    """The one weight file or the index. A glob would also find stale and unrelated files."""
    folder = request.folder
    name = request.file or _usual_entry(request) or _only_entry(folder)
    shard = SHARD.fullmatch(name or "")
    if not shard or "-00001-of-00001." in shard[0]:
        return name
    index = f"{shard[1]}{shard[2]}.index.json"
    if index not in folder:
        raise BadInput(f"{folder}: {index}, which lists the shards, is missing. Copy it beside them.")
    return index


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


def read_weights(request: Request, parse: Callable[[File], Any] = read_file) -> RawCheckpoint | None:
    folder, name = request.folder, entry_file(request)
    if name is None:
        return None
    if not name.endswith(".json"):
        file = folder.file(name)
        saved = parse(file)
        with reading(file, "a state dict"):
            weights = weights_in(saved, file)
        return RawCheckpoint(
            FRAMEWORK,
            f"one {kind_of(file)} file",
            [Rank(name, weights.tensors)],
            [file],
            training_args(saved),
            dropped=weights.dropped,
            nesting=weights.nesting,
        )

    listed: dict[str, set[str]] = {}
    for tensor, home in _index(request, name).items():
        listed.setdefault(home, set()).add(tensor)
    files = folder.files(map(folder.confined, sorted(listed)))
    tensors: Tensors = {}
    for home, file, saved in zip(sorted(listed), files, each(parse, files)):
        with reading(file, "a state dict"):
            held = weights_in(saved, file).tensors
        if different := listed[home] ^ held.keys():
            raise BadInput(
                f"{file}: it disagrees with {name} about {some(sorted(different), 3)}. "
                "They come from different saves: use the index that was written with the shards."
            )
        tensors |= held
    return RawCheckpoint(FRAMEWORK, counted(len(files), f"{kind_of(files[0])} shard"), [Rank(name, tensors)], files)


def _step_files(request: Request) -> list[str]:
    """The latest first, in a run that saves each step as one file."""
    if request.file or _usual_entry(request):
        return []
    names = [found[0] for found in request.folder.files_like(WEIGHT_FILE)]
    steps = latest_first(name for name in names if name != LAST_FILE)
    return [LAST_FILE, *steps] if steps and LAST_FILE in names else steps


def _read_module_state(request: Request) -> RawCheckpoint | None:
    raw = read_weights(request)
    if raw:
        raw.is_module_state = True
    return raw


def read(request: Request) -> RawCheckpoint | None:
    steps = _step_files(request)

    def read_step(name: str) -> RawCheckpoint:
        raw = _read_module_state(replace(request, file=name))
        assert raw
        raw.description += f" ({name})"
        raw.other_files = dict.fromkeys(steps, "another step")
        return raw

    if request.tag:
        tagged = [name for name in steps if has_tag(name, request.tag)]
        return read_step(tagged[0]) if tagged else None
    return last_finished(request.folder, steps, read_step) if steps else _read_module_state(request)


FORMAT = Format(
    "transformers",
    "folders and single files: safetensors, .bin, .pt, .pth, indexes, PEFT adapters",
    WEIGHT_FILE,
    read,
    order=100,
    takes_tag=True,
    runs=RunLayout(
        step_names=("checkpoint-{}",),
        settings_files=("config.json", "adapter_config.json"),
        written_last=("trainer_state.json",),
    ),
)
