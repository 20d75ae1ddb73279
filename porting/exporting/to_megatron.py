"""Megatron's two formats. The step is `release`, for which Megatron looks for no optimizer."""

import argparse
import re
from itertools import product
from pathlib import PurePath
from typing import Any

from porting.exporting.blueprint import Blueprint, Form
from porting.sources.megatron import EXPERT, FILE, LAYER, rank_folder
from porting.tensors import Constant, Shape
from porting.writer.dcp import DistributedFrames
from porting.writer.frames import Frame, json_frame
from porting.writer.torch_file import torch_frame

STEP = "release"
MARKER: dict[str, Frame] = {"latest_checkpointed_iteration.txt": [STEP.encode()]}
LINEAR = re.compile(r"(.*\.linear_\w+)\.weight")
"""Each such module also loads an `_extra_state`, which is empty."""
BACKENDS = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
BACKENDS |= {"common_backend": "torch", "common_backend_version": 1}
CHUNKS = "__0_0.distcp"


def _common(blueprint: Blueprint) -> dict[str, Any]:
    return {"args": argparse.Namespace(**blueprint.settings), "checkpoint_version": 3.0, "iteration": 0}


def _local_name(name: str, pattern: re.Pattern[str], first: int, count: int) -> str | None:
    """Numbers restart on each rank. None for what another rank holds."""
    found = pattern.fullmatch(name)
    if not found:
        return name
    number = int(found[2]) - first
    return f"{found[1]}{number}{found[3]}" if 0 <= number < count else None


def _model(blueprint: Blueprint, stage: int, expert_rank: int) -> dict[str, Any]:
    order, args = blueprint.order, blueprint.settings
    layers, experts = args["num_layers"] // order.stages, (args["num_experts"] or 0) // order.expert_ranks
    model: dict[str, Any] = {}
    for name, tensor in blueprint.share(stage).items():
        in_stage = _local_name(name, LAYER, stage * layers, layers)
        if local := in_stage and _local_name(in_stage, EXPERT, expert_rank * experts, experts):
            model[local] = tensor
            model |= {f"{linear[1]}._extra_state": None} if (linear := LINEAR.fullmatch(local)) else {}
    return model | {"output_layer._extra_state": None} if stage == order.stages - 1 else model


def rank_frames(blueprint: Blueprint) -> dict[str, Frame]:
    order, files = blueprint.order, dict(MARKER)
    for rank, stage, expert_rank in product(*map(range, (order.tensor_ranks, order.stages, order.expert_ranks))):
        state = _common(blueprint) | {"model": _model(blueprint, stage, expert_rank)}
        folder = rank_folder((rank, stage, expert_rank), order.stages, order.expert_ranks)
        files[f"{STEP}/{folder}/{FILE}"] = torch_frame(state, PurePath(FILE).stem)
    return files


def _in_stacks(name: str, args: dict[str, Any]) -> tuple[str, Shape, Shape]:
    """The key of a tensor's stack, its place there, and the stack's counts. Layers that differ are not stacked."""
    place: Shape = ()
    counts: Shape = ()
    if (layer := LAYER.fullmatch(name)) and args["moe_layer_freq"] == 1:
        name, place, counts = layer[1] + layer[3][1:], (int(layer[2]),), (args["num_layers"],)
    if expert := EXPERT.fullmatch(name):
        name = expert[1].replace("local_experts", "experts") + expert[3][1:]
        place, counts = (*place, int(expert[2])), (*counts, args["num_experts"])
    return name, place, counts


def distributed_frames(blueprint: Blueprint) -> dict[str, Frame]:
    """Any ranks can load these. So each tensor is one chunk, and the counts of ranks only pad the vocabulary."""
    saved = DistributedFrames()
    for name, held in blueprint.tensors.items():
        key, place, counts = _in_stacks(name, blueprint.settings)
        chunk = Constant((1,) * len(place) + held.whole, held.dtype)
        saved.add_chunk(CHUNKS, key, counts + held.whole, place + (0,) * len(held.whole), chunk)
        if linear := LINEAR.fullmatch(key):
            shard = "_".join(".".join(map(str, numbers)) for numbers in (place or (0,), counts or (1,)))
            saved.add_value(CHUNKS, f"{linear[1]}._extra_state/shard_{shard}", torch_frame([None]))
    content = {"content_metadata": {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}}
    files = saved.frames() | {"metadata.json": json_frame(BACKENDS)}
    files["common.pt"] = torch_frame(_common(blueprint) | content, "common")
    return MARKER | {f"{STEP}/{name}": frame for name, frame in files.items()}


FORMS = (
    Form("megatron", rank_frames, has_expert_ranks=True),
    Form("megatron-dist", distributed_frames, has_expert_ranks=True),
)
