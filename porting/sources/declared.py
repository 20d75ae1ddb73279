"""Files that belong to no framework, and by which a map says that its model is known."""

import re
from dataclasses import replace

from porting.containers.numpy_files import read_npy
from porting.containers.torch_file import read_torch
from porting.errors import BadInput, counted
from porting.rules import ArrayFiles, RankFiles, SettingsFile
from porting.rules.names import compiled
from porting.sources.base import Format, Rank, RawCheckpoint, Request, numbered_files, require_same
from porting.sources.plain import read_weights
from porting.sources.state import leaves, training_args, weights_in
from porting.storage import Folder

FRAMEWORK = "declared"
MODEL_KEYS = ("module", "model")


def _rank_pattern(declared: RankFiles) -> str:
    """The first group is the rank. A second number after it is a pipeline stage."""
    before, after = re.split(r"\{.*?\}", declared.template)
    return rf"{re.escape(before)}(\d+)(_\d+)?{re.escape(after)}"


def _array_pattern(declared: ArrayFiles) -> str:
    return rf"({compiled(declared.names).pattern})\.npy"


def _arrays(folder: Folder, declared: ArrayFiles) -> RawCheckpoint:
    names = folder.files_like(_array_pattern(declared))
    files = folder.files(found[0] for found in names)
    arrays = {found[1]: read_npy(file) for found, file in zip(names, files)}
    return RawCheckpoint(FRAMEWORK, f"{declared.label} as .npy files", [Rank(folder.name, arrays)], files)


def _ranks(folder: Folder, declared: RankFiles) -> RawCheckpoint | None:
    example = folder.files_like(_rank_pattern(declared))[0]
    if example[2]:
        raise BadInput(
            f"{folder}: this checkpoint uses pipeline parallelism ({example[0]}), and its files do not say how the "
            "stages fit. Save whole weights from the training code, then port those."
        )
    held = leaves(read_torch(folder.file(example[0])), example[0])
    endings = (".".join(path[depth:]) for path in held for depth in range(len(path)))
    if not any(map(compiled(declared.holds).fullmatch, endings)):
        return None
    files = numbered_files(folder, _rank_pattern(declared), declared.template.format)
    states = [read_torch(file) for file in files]
    require_same("iteration", [(file, state.get("iteration")) for file, state in zip(files, states)])
    found = []
    for file, state in zip(files, states):
        models = {key: state[key] for key in MODEL_KEYS if key in state}
        found.append(weights_in(models or state, file))
    return RawCheckpoint(
        FRAMEWORK,
        f"{declared.label}, {counted(len(files), 'rank')}",
        [Rank(file.name, weights.tensors) for file, weights in zip(files, found)],
        files,
        training_args(states[0]),
        rank_file=declared.template.format,
        nesting=found[0].nesting,
        dropped=found[0].dropped,
        shares={str(file): weights.tensors for file, weights in zip(files, found)},
    )


def _with_settings(request: Request, declared: SettingsFile) -> RawCheckpoint:
    raw = read_weights(replace(request, file=declared.weights))
    assert raw
    raw.framework, raw.description = FRAMEWORK, declared.label
    raw.took_config = bool(request.config) and not {"architectures", "model_type"} & set(request.config or ())
    raw.settings = request.config if raw.took_config else request.settings(declared.settings)
    return raw


def read(request: Request) -> RawCheckpoint | None:
    for pair in request.declared(SettingsFile):
        if request.points_at(re.escape(pair.weights)):
            return _with_settings(request, pair)
    for arrays in request.declared(ArrayFiles):
        if request.points_at(_array_pattern(arrays)):
            return _arrays(request.folder, arrays)
    for ranks in request.declared(RankFiles):
        if request.points_at(_rank_pattern(ranks)) and (raw := _ranks(request.folder, ranks)):
            return raw
    return None


def entries(request: Request) -> list[str]:
    return [*map(_rank_pattern, request.declared(RankFiles)), *map(_array_pattern, request.declared(ArrayFiles))]


FORMAT = Format("declared", "rank files and folders of .npy files that a map declares", entries, read)
