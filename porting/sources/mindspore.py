"""MindSpore: `.ckpt` and safetensors files, and rank folders with their strategy files."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from porting.containers import kind_of, read_file
from porting.containers.mindspore_file import Sharding, read_strategy
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, Damaged, counted, damaged, reading, some
from porting.sources.base import (
    NUMBER,
    Format,
    Rank,
    RawCheckpoint,
    Request,
    RunLayout,
    Tensors,
    numbers_in,
    require_all,
    require_same,
)
from porting.sources.mindformers_settings import given_run, model_settings, recorded_run, tokenizer_settings
from porting.sources.plain import read_weights, written_by
from porting.sources.steps import last_finished
from porting.storage import File, Folder
from porting.tensors import Agreed, LazyTensor, Shape, blocks, paste, raw_bytes

RANK = r"rank_(\d+)"
STEP_FILE = r"(?!ckpt_strategy).*?(?:-((?:\d+)_(\d+)))?\.(?:ckpt|safetensors)"


def _weights(tensors: Tensors, dropped: dict[str, str]) -> Tensors:
    """Optimizers keep their state as `<slot>.<parameter>`, whatever they call the slot."""
    parts = [name.partition(".") for name in tensors]
    slots = {slot for slot, _, _ in parts} - {slot for slot, _, rest in parts if rest not in tensors}
    for slot in sorted(slots):
        dropped[f"{slot}.*"] = "an average of the weights" if slot.startswith("ema") else "optimizer state"
    for name, tensor in tensors.items():
        if "." not in name and (tensor.numel <= 1 or name == "learning_rate"):
            dropped[name] = "training state"
        elif name.startswith("exp_avg_") and name.partition(".")[0] not in slots:  # CAME joins with an underscore
            dropped[name] = "optimizer state"
    return {name: t for name, t in tensors.items() if name not in dropped and name.partition(".")[0] not in slots}


def _check_crc(file: File, advance: Callable[[float], None]) -> None:
    """In safetensors, MindSpore's CRC runs over each name and its data, in the order of the names."""
    tensors, metadata = read_safetensors(file)
    crc = 0
    for number, name in enumerate(sorted(tensors)):
        advance(number / len(tensors))
        crc = zlib_ng.crc32(name.encode(), crc)
        for block in blocks(tensors[name]):
            crc = zlib_ng.crc32(raw_bytes(tensors[name].read(*block)), crc)
    if str(crc) != metadata["crc_num"]:
        raise damaged(file, "its contents do not match its CRC")


def _has_crc_in_header(file: File) -> bool:
    return kind_of(file) == "safetensors" and "crc_num" in read_safetensors(file)[1]


def _require_own_rank(file: File, rank: int) -> None:
    """The trainer puts the rank into the name of each file."""
    recorded = re.search(r"rank_(\d{1,9})\b", file.name)
    if recorded and int(recorded[1]) != rank:
        raise Damaged(f"{file}: by its name it belongs to rank {recorded[1]}. Put each rank's file into its folder.")


def _step_file(folder: Folder, tag: str | None) -> re.Match[str]:
    found = folder.files_like(STEP_FILE)
    chosen = found
    if tag:
        chosen = [match for match in found if tag in (match[0], match[1], match[2])]
    elif len(found) > 1 and "meta.json" in folder:
        chosen = [match for match in found if match[0] == folder.settings("meta.json").get("last_ckpt_file")]
    elif len({NUMBER.sub("", match[0]) for match in found}) == 1 and all(match[1] for match in found):
        chosen = [max(found, key=lambda match: numbers_in(match[0]))]
    if len(chosen) != 1:
        if not found:
            raise BadInput(f"{folder}: this rank's checkpoint file is missing. Copy it into place.")
        raise BadInput(f"{folder}: choose one of {some(m[1] or m[0] for m in found)} with --tag.")
    return chosen[0]


def _json_strategy(values: dict[str, Any]) -> dict[str, Sharding]:
    return {
        name: Sharding(
            item["dev_matrix"],
            item["tensor_map"],
            item["opt_weight_shard_step"],
            item["opt_weight_shard_size"],
            not item.get("param_split_shape") and not item.get("field"),
        )
        for name, item in values["parallel_layout_item"].items()
    }


def _strategies(request: Request) -> dict[int, dict[str, Sharding]]:
    """Each pipeline stage's placements, from files of one rank each or from a merged file."""
    pattern = r".*strategy.*?(?:rank_(\d+))?\.(ckpt|json)"
    folders = [place for folder in request.side_folders for place in (folder / "strategy", folder)]
    folder = next((folder for folder in folders if folder.files_like(pattern)), None)
    stages: dict[int, dict[str, Sharding]] = {}
    for found in folder.files_like(pattern) if folder else ():
        assert folder
        is_json = found[2] == "json"
        placements = _json_strategy(folder.settings(found[0])) if is_json else read_strategy(folder.file(found[0]))
        for name, placement in placements.items():
            merged = re.fullmatch(r"(\d+)-(.+)", name)
            stage = int(merged[1]) if merged else int(found[1] or 0) // math.prod(placement.devices)
            stages.setdefault(stage, {})[merged[2] if merged else name] = placement
    return stages


def _position(placement: Sharding | None, rank: int, axes: int) -> tuple[Shape, Shape]:
    """Along each axis of a parameter: which piece this rank holds, and how many there are."""
    if placement is None or not axes:
        return (0,) * axes, (1,) * axes
    devices = placement.devices
    coordinate = np.unravel_index(rank % math.prod(devices), devices)
    index = [int(coordinate[-1 - axis]) if axis >= 0 else 0 for axis in placement.device_axes]
    count = [devices[-1 - axis] if axis >= 0 else 1 for axis in placement.device_axes]
    if placement.shard_size:  # the parallel optimizer cuts the rows again; -1 means among all copies
        shards = placement.shard_size if placement.shard_size > 0 else math.prod(devices) // math.prod(count)
        index[0] = index[0] * shards + rank % math.prod(devices) // placement.shard_step % shards
        count[0] *= shards
    return tuple(index), tuple(count)


def _ranks(request: Request, folder: Folder, settings: dict[str, Any]) -> RawCheckpoint:
    present = {found[0]: int(found[1]) for found in folder.folders_like(RANK)}
    stages = _strategies(request)
    if not stages and len(present) > 1:
        raise BadInput(
            f"{folder}: the strategy files, which say how the ranks are cut, are missing. Put the run's strategy "
            "folder beside this one; if the ranks are plain copies, give one rank's file."
        )
    per_stage = math.prod(next(iter(stages[min(stages)].values())).devices) if stages else 1
    depth = max(max(stages, default=0), max(present.values()) // per_stage) + 1
    names = require_all(folder, map("rank_{}".format, range(depth * per_stage)), present)
    steps = [_step_file(folder / name, request.tag) for name in names]
    require_same("step", [(f"{folder}/{name}/{step[0]}", step[1]) for name, step in zip(names, steps)])
    files = folder.files(f"{name}/{step[0]}" for name, step in zip(names, steps))
    raw = RawCheckpoint("mindspore", f"MindSpore, {counted(len(files), 'rank')}", [], files)

    pieces: dict[str, dict[Shape, list[tuple[str, LazyTensor]]]] = {}
    counts: dict[str, Shape] = {}
    counters = []
    shares: dict[tuple[tuple[str, Shape], ...], tuple[str, Tensors]] = {}
    for rank, file in enumerate(files):
        if stages and rank // per_stage not in stages:
            raise BadInput(
                f"{folder}: the strategy file of rank_{rank} is missing. Copy those of all ranks into place."
            )
        _require_own_rank(file, rank)
        held = read_file(file)
        counters.append((file, [held[key].read().item() for key in ("epoch_num", "step_num") if key in held]))
        weights, indices = _weights(held, raw.dropped), {}
        for name, tensor in weights.items():
            placement = stages.get(rank // per_stage, {}).get(name)
            if placement and not placement.is_regular:
                raise BadInput(f"{file}: {name} is cut unevenly. Merge with mindspore.transform_checkpoints first.")
            indices[name], counts[name] = _position(placement, rank, tensor.ndim)
            pieces.setdefault(name, {}).setdefault(indices[name], []).append((f"{name} of {names[rank]}", tensor))
        shares.setdefault(tuple(indices.items()), (str(file), weights))  # ranks with the same pieces are copies
    raw.shares = dict(shares.values())
    require_same("step", counters)
    tensors = {}
    for name, by_index in pieces.items():
        with reading(f"{folder} ({name})", "what the strategy files describe"):
            size = next(iter(by_index.values()))[0][1].shape
            placed = [(_times(index, size), Agreed.among(copies)) for index, copies in by_index.items()]
            tensors[name] = paste(_times(counts[name], size), placed)
    raw.ranks = [Rank(folder.name, tensors)]
    cuts = Counter(counts[name][0] for name in counts if name.endswith("w_qkv.weight"))
    raw.settings = settings | {"ranks_cutting_qkv": max(cuts, default=1)} if settings else None
    return raw


def _times(first: Shape, second: Shape) -> Shape:
    return tuple(a * b for a, b in zip(first, second, strict=True))


def _finished_step(request: Request, steps: list[str]) -> tuple[str, list[str]]:
    """Its file, and a note on each later step that was passed over."""
    chosen = _step_file(request.folder, request.tag)[0]
    if request.tag or "meta.json" in request.folder or len(steps) == 1:
        return chosen, []

    def read_step(name: str) -> RawCheckpoint:
        raw = read_weights(replace(request, file=name))
        assert raw
        return raw

    finished = last_finished(request.folder, sorted(steps, key=numbers_in, reverse=True), read_step)
    return finished.files[0].name, finished.notes


def read(request: Request) -> RawCheckpoint | None:
    folder, raw = request.folder, None
    notes: list[str] = []
    homes = [folder, *(folder / name for name in ("checkpoint", "checkpoint_network") if name in folder)]
    home = next((home for home in homes if request.file is None and home.folders_like(RANK)), None)
    if home is None:
        trainer_files = [found for found in folder.files_like(STEP_FILE) if found[1]]
        if request.file is None and trainer_files:
            name, notes = _finished_step(request, [found[0] for found in trainer_files])
            request = replace(request, file=name)
        elif request.tag:
            return None
        if written_by(request) not in ("mindspore", "ms"):
            return None
    given = given_run(request)
    run = given or recorded_run(request)
    settings = model_settings(run)
    if home:
        with reading(home, "a whole MindSpore checkpoint"):
            raw = _ranks(request, home, settings or {})
    else:
        raw = read_weights(request)
        assert raw
        raw.framework, raw.settings = "mindspore", settings
        raw.description = f"MindSpore, {counted(len(raw.files), 'file')}"
        raw.ranks[0].tensors = _weights(raw.ranks[0].tensors, raw.dropped)
    raw.notes += notes
    raw.took_config, raw.tokenizer_settings = bool(given), tokenizer_settings(run)
    raw.other_files = {found[0]: "another step" for found in folder.files_like(STEP_FILE) if found[1]}
    raw.checksums = [partial(_check_crc, file) for file in raw.files if _has_crc_in_header(file)]
    return raw


FORMAT = Format(
    "MindSpore",
    ".ckpt and safetensors files, and rank folders with strategy files",
    rf"(?!ckpt_strategy).*\.ckpt|{RANK}",
    read,
    order=50,
    takes_tag=True,
    runs=RunLayout(inner_folders="checkpoint(_network)?", rank_folders=RANK, ranks_may_be_copies=True),
)
