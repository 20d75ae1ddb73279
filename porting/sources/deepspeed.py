"""DeepSpeed ZeRO stages 0 to 3, and universal checkpoints."""

import math
from typing import Any

from porting.containers.torch_file import read_torch
from porting.errors import BadInput, counted, reading
from porting.sources import deepspeed_autotp as autotp
from porting.sources.base import Format, Rank, RawCheckpoint, Request, RunLayout, Tensors, numbered_files, require_same
from porting.sources.mmengine import model_settings
from porting.sources.state import leaves, ordinary_tensor
from porting.storage import File, Folder, each
from porting.tensors import LazyTensor, Master, Shape, join

STATES = r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt"
OPTIMIZER = r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_?optim_states\.pt"
PIPELINE_FILES = r"layer_\d+-model_.*states\.pt"
NOT_PLAIN_ZERO = {
    PIPELINE_FILES: "pipeline parallelism",
    r".*expert_\d+.*_model_states\.pt|expp_rank_.*": "DeepSpeed-MoE expert parallelism",
    r".*mp_rank_(?!00)\d+.*states\.pt": "tensor parallelism",
    r"offloaded_tensors": "NVMe offload",
}


def _refuse(folder: Folder, layout: str, evidence: str) -> BadInput:
    return BadInput(
        f"{folder}: this checkpoint uses {layout} ({evidence}), so it is not plain ZeRO and its files do not say how "
        "the pieces fit. Save whole weights from the training code, then port those."
    )


def read(request: Request) -> RawCheckpoint | None:
    if not request.points_at(f"{STATES}|{OPTIMIZER}"):
        return None
    folder = request.folder
    with reading(folder, "a whole DeepSpeed checkpoint"):
        if raw := _tensor_ranks(folder, request.verify):
            return raw
    for pattern, layout in NOT_PLAIN_ZERO.items():
        if found := folder.files_like(pattern) + folder.folders_like(pattern):
            raise _refuse(folder, layout, found[0][0])
    per_rank = "mp_rank_00_model_states.pt" not in folder and folder.files_like(STATES)
    first = folder.file("zero_pp_rank_0_mp_rank_00_model_states.pt" if per_rank else "mp_rank_00_model_states.pt")
    with reading(folder, "a whole DeepSpeed checkpoint"):
        state = read_torch(first)
        if (state.get("mp_world_size") or 1) > 1:
            raise _refuse(folder, "tensor parallelism", "mp_world_size")
        return _assemble(folder, first, state, bool(per_rank), request.verify)


def _tensor_ranks(folder: Folder, verify: bool) -> RawCheckpoint | None:
    """Under AutoTP, each tensor rank is a ZeRO checkpoint of its own."""
    name = "mp_rank_{:02d}_model_states.pt".format
    if name(0) not in folder or folder.files_like(PIPELINE_FILES) or "zero" in folder:
        return None
    state = read_torch(folder.file(name(0)))
    record, count = state.get("universal_checkpoint_info"), state.get("mp_world_size") or 1
    if count == 1 or not (record and state["ds_config"].get("tensor_parallel", {}).get("autotp_size")):
        return None
    files = numbered_files(folder, r"mp_rank_(\d+)_model_states\.pt", name, count)
    states = each(read_torch, files)
    require_same("step", [(file, held.get("global_steps")) for file, held in zip(files, states)])
    raw, *others = (
        _assemble(folder, file, held, False, verify, rank) for rank, (file, held) in enumerate(zip(files, states))
    )
    ranks = [part.ranks[0] for part in (raw, *others)]
    raw.ranks = [Rank(files[0].name, autotp.joined(str(folder), ranks, record, state.get("buffer_names") or ()))]
    raw.description += f" on each of {count} AutoTP ranks"
    for other in others:
        raw.files += other.files
        raw.shares |= other.shares
    return raw


def _optimizer_files(tensor_rank: int) -> str:
    return OPTIMIZER.replace("mp_rank_00", f"mp_rank_{tensor_rank:02d}")


def _assemble(
    folder: Folder, first: File, state: dict[str, Any], per_rank: bool, verify: bool, tensor_rank: int = 0
) -> RawCheckpoint:
    if key := next((key for key in state if "autoep" in str(key).lower() and state[key]), None):
        raise _refuse(folder, "AutoEP expert parallelism", key)
    module = {".".join(path): ordinary_tensor(t, path[-1], first) for path, t in leaves(state["module"], first).items()}
    raw = RawCheckpoint("deepspeed", "DeepSpeed stage 0", [], [first], is_module_state=True)
    raw.settings = model_settings(state) or None
    raw.other_files = {found[0]: "another rank's copy of the states" for found in folder.files_like(STATES)}
    masters: Tensors = {}
    if "zero" in folder:
        raw.description = "DeepSpeed universal checkpoint"
        masters = _universal(folder / "zero", _groups(state["param_shapes"]), raw)
    elif folder.files_like(_optimizer_files(tensor_rank)):
        masters = _partitioned(folder, _optimizer_files(tensor_rank), state, raw)
        if verify:
            masters = _with_rounded_copies(masters, module, first)
    elif per_rank or state.get("param_shapes"):
        raise BadInput(
            f"{folder}: the files zero_pp_rank_*_optim_states.pt, which hold the trained weights, are missing. "
            "Copy those of all ranks into place."
        )

    tensors = module | _frozen(folder, state, per_rank, raw) | masters
    # Older releases record no ties, but tied names share their storage in `module`.
    owners = {module[name].digest: name for name in masters if name in module and module[name].numel}
    ties = {name: owners[t.digest] for name, t in module.items() if name not in masters and t.digest in owners}
    ties |= dict(state.get("shared_params") or {})
    tensors |= {alias: tensors[owner] for alias, owner in ties.items() if owner in tensors}
    trained = {*masters, *(state.get("buffer_names") or ())}
    untrained = [name for name in tensors if masters and name not in trained and ties.get(name) not in trained]
    raw.frozen = set(untrained)
    raw.unsaved = [name for name in untrained if not tensors[name].numel]
    raw.ranks = [Rank(first.name, {name: t for name, t in tensors.items() if name not in raw.unsaved})]
    return raw


def _groups(shapes: Any) -> list[dict[str, Shape]]:
    groups = shapes if isinstance(shapes, list) else [shapes]
    return [{str(name): tuple(map(int, shape)) for name, shape in group.items()} for group in groups]


def _universal(folder: Folder, groups: list[dict[str, Shape]], raw: RawCheckpoint) -> Tensors:
    shapes = {name: shape for group in groups for name, shape in group.items()}
    files = folder.files(folder.confined(f"{name}/fp32.pt") for name in shapes)
    raw.files += files
    masters = {}
    for (name, shape), file in zip(shapes.items(), files):
        with reading(file, "a parameter of this checkpoint"):
            held = read_torch(file)
            masters[name] = (held["param"] if isinstance(held, dict) else held).reshape(shape)
    return masters


def _partitioned(folder: Folder, pattern: str, state: dict[str, Any], raw: RawCheckpoint) -> Tensors:
    example = folder.files_like(pattern)[0]
    count = read_torch(folder.file(example[0]))["optimizer_state_dict"]["partition_count"]
    count = max(count) if isinstance(count, list) else count
    head, tail = example[0][: example.start(1)], example[0][example.end(1) :]
    files = numbered_files(folder, pattern, lambda rank: f"{head}{rank}{tail}", count)
    raw.files += files
    tops = each(read_torch, files)
    shards = [top["optimizer_state_dict"] for top in tops]
    require_same("optimizer step", [(file, _step(shard, file)) for file, shard in zip(files, shards)])
    groups = _groups(state.get("param_shapes") or tops[0]["param_shapes"])

    if "fp32_flat_groups" in shards[0]:
        raw.description = f"DeepSpeed ZeRO-3, {counted(count, 'rank')}"
        flats = [join([flat.reshape([-1]) for flat in shard["fp32_flat_groups"]]) for shard in shards]
        require_same("number of weights", [(file, flat.numel) for file, flat in zip(files, flats)])
        raw.shares = {str(file): {"masters": flat} for file, flat in zip(files, flats)}
        return _stage_3(flats, {name: shape for group in groups for name, shape in group.items()})

    stage = shards[0].get("zero_stage", 1)
    raw.description = f"DeepSpeed ZeRO-{int(getattr(stage, 'args', [stage])[0])}, {counted(count, 'rank')}"
    by_group = list(zip(*(shard["single_partition_of_fp32_groups"] for shard in shards), strict=True))
    for rank, file in enumerate(files):
        raw.shares[str(file)] = {f"group {number}": parts[rank] for number, parts in enumerate(by_group)}
    if len(groups) == 1 < len(by_group):  # the oldest releases list all groups' parameters as one
        by_group = [tuple(part for group in by_group for part in group)]
    gaps = shards[0].get("param_alignment_paddings") or [[]] * len(groups)
    masters: Tensors = {}
    for shapes, parts, gap in zip(groups, by_group, gaps, strict=True):
        flat, position = join(parts), 0
        for (name, shape), skipped in zip(shapes.items(), gap or [0] * len(shapes), strict=True):
            masters[name] = flat.narrow(0, position, math.prod(shape)).reshape(shape)
            position += math.prod(shape) + skipped
        if flat.numel - position >= 16 * count:
            raise ValueError(f"the ranks hold {flat.numel} weights where the model states list {position}")
    return masters


def _step(shard: dict[str, Any], file: File) -> float | None:
    with reading(file, "a ZeRO optimizer file"):
        adam = shard.get("optimizer_state_dict") or shard.get("base_optimizer_state")
        if not isinstance(adam, dict):
            return None
        records = [*adam.get("state", {}).values(), *adam.get("param_groups", ())]
        step = next((record["step"] for record in records if "step" in record), None)
        return step.read().item() if isinstance(step, LazyTensor) and step.numel == 1 else step


def _stage_3(flats: list[LazyTensor], shapes: dict[str, Shape]) -> Tensors:
    masters, position = {}, 0
    for name, shape in shapes.items():
        share = -(-math.prod(shape) // len(flats))
        masters[name] = _gathered([flat.narrow(0, position, share) for flat in flats], shape)
        position += share
    if position != flats[0].numel:
        raise ValueError(f"each rank holds {flats[0].numel} weights where the model states list {position}")
    return masters


def _gathered(shares: list[LazyTensor], shape: Shape) -> LazyTensor:
    return join([share.reshape([-1]) for share in shares]).narrow(0, 0, math.prod(shape)).reshape(shape)


def _frozen(folder: Folder, state: dict[str, Any], per_rank: bool, raw: RawCheckpoint) -> Tensors:
    shapes = _groups(state.get("frozen_param_shapes") or {})[0]
    states = [state]
    if per_rank and (shapes or "zero" not in folder):
        name = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format
        count = 0 if "zero" in folder else len(raw.files) - 1
        files = numbered_files(folder, r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt", name, count)
        raw.files += files[1:]
        states += each(read_torch, files[1:])
        require_same("step", [(file, held.get("global_steps")) for file, held in zip(files, states)])
        raw.shares |= {str(file): held.get("frozen_param_fragments") or {} for file, held in zip(files, states)}
    return {n: _gathered([held["frozen_param_fragments"][n] for held in states], shape) for n, shape in shapes.items()}


def _with_rounded_copies(masters: Tensors, module: Tensors, states: File) -> Tensors:
    """Stages 1 and 2 also keep the weights rounded, which exposes a rank from another run."""
    return {
        name: Master.of(master, module[name], (f"{name} in the optimizer files", str(states)))
        if name in module
        else master
        for name, master in masters.items()
    }


FORMAT = Format(
    "DeepSpeed",
    "ZeRO stages 0 to 3, AutoTP and universal checkpoints, for any transformers architecture",
    f"{STATES}|{OPTIMIZER}",
    read,
    order=10,
    runs=RunLayout(
        markers=("latest", "latest_universal"), step_names=("global_step{}",), inner_folders=r"global_step\d+.*"
    ),
)
