"""The NeoX trainer's files: one for each layer and tensor rank, or without a pipeline, one for each tensor rank."""

from typing import Any

from porting import limits
from porting.containers.torch_file import read_torch
from porting.errors import counted, reading
from porting.sources.base import (
    Format,
    Rank,
    RawCheckpoint,
    Request,
    Tensors,
    numbered_files,
    require_all,
    require_same,
)
from porting.sources.state import weights_in
from porting.storage import Folder, each

LAYER_FILE = r"layer_(\d+)-model_(\d+)-model_states\.pt"
STATES = r"mp_rank_(\d+)_model_states\.pt"
states_file = "mp_rank_{:02d}_model_states.pt".format


def _underscored(settings: dict[str, Any]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): value for key, value in settings.items()}


def _settings(folder: Folder) -> dict[str, Any]:
    """They hold only what the user set."""
    configs = folder / "configs"
    files = [configs.settings(found[0]) for found in configs.files_like(r".*\.(ya?ml|json)")]
    return {key: value for file in files for key, value in _underscored(file).items()}


def _from_layer_files(folder: Folder, count: int) -> RawCheckpoint:
    present = folder.files_like(LAYER_FILE)
    places = [(layer, rank) for layer in sorted({int(found[1]) for found in present}) for rank in range(count)]
    wanted = (f"layer_{layer:02d}-model_{rank:02d}-model_states.pt" for layer, rank in places)
    files = folder.files(require_all(folder, wanted, [found[0] for found in present]))
    ranks: list[Tensors] = [{} for _ in range(count)]
    for (layer, rank), file, state in zip(places, files, each(read_torch, files)):
        held = weights_in(state, file).tensors if state else {}
        ranks[rank] |= {f"sequential.{layer}.{name}": tensor for name, tensor in held.items()}
    labelled = [Rank(f"model_{number:02d}", tensors) for number, tensors in enumerate(ranks)]
    return RawCheckpoint(
        "neox", "", labelled, files, shares={f"{folder}/*-{rank.label}-*": rank.tensors for rank in labelled}
    )


def _from_states(folder: Folder, count: int) -> RawCheckpoint:
    files = numbered_files(folder, STATES, states_file, count)
    states = each(read_torch, files)
    require_same("iteration", [(file, state.get("iteration")) for file, state in zip(files, states)])
    ranks = [Rank(file.name, weights_in(state["module"], file).tensors) for file, state in zip(files, states)]
    return RawCheckpoint("neox", "", ranks, files, shares={str(file): rank.tensors for file, rank in zip(files, ranks)})


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    if not (request.points_at(f"{LAYER_FILE}|{STATES}") and states_file(0) in folder):
        return None
    with reading(folder, "a whole NeoX checkpoint"):
        args = read_torch(folder.file(states_file(0))).get("args")
        if not (isinstance(args, dict) and {"padded_vocab_size", "model_parallel_size"} <= args.keys()):
            return None
        count = min(args["model_parallel_size"], limits.RANKS)
        raw = _from_layer_files(folder, count) if folder.files_like(LAYER_FILE) else _from_states(folder, count)
    given = _underscored(request.config or {})
    raw.took_config = "num_layers" in given
    settings = given if raw.took_config else _settings(folder)
    raw.settings = {**args, **settings} if settings else None
    raw.description = f"NeoX, {counted(count, 'rank')}"
    raw.other_files = {found[0]: "a pipeline stage's counters" for found in folder.files_like(STATES)}
    return raw


FORMAT = Format("NeoX", "the files of each layer, with tensor and pipeline parallelism", LAYER_FILE, read, order=5)
