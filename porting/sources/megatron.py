"""Megatron-LM and Megatron-Core, in the formats `torch` and `torch_dist`.

Both come out with global layer and expert numbers, and one tensor for each expert.
"""

import re
from collections.abc import Iterator
from typing import Any

from porting import limits
from porting.containers.torch_file import read_torch
from porting.errors import BadInput, Damaged, counted, reading, shortened
from porting.sources.base import (
    Format,
    NoWeights,
    Rank,
    RawCheckpoint,
    Request,
    RunLayout,
    Tensors,
    numbers_in,
    require_all,
    require_same,
)
from porting.sources.fsdp import open_distributed
from porting.sources.megatron_adapters import adapter_form
from porting.sources.megatron_settings import BRIDGES_FILE, recorded_settings
from porting.sources.state import leaves, ordinary_tensor, training_args
from porting.storage import File, Folder, each
from porting.tensors import Agreed, LazyTensor, join

RANK = r"mp_rank_\d+(_\d+){0,2}"
FILE = "model_optim_rng.pt"
LAYER = re.compile(r"((?:decoder|language_model\.encoder)\.layers\.)(\d+)(\..+)")
EXPERT = re.compile(r"(.+\.local_experts\.)(\d+)(\..+)")
FINAL_NORM = re.compile(r"(decoder|language_model\.encoder)\.final_")
WRAPPER = re.compile(r"^(module\.)+")
OPTIMIZER_KEY = re.compile(r"(chained_\d+\.)?optimizer\.")
OTHER_STATE = re.compile(r"rng_state|.*_extra_state")
OTHER_CUTS = (
    "tp_2d", "use_nd_matmul", "unaligned_linear", "moe_extended_tp", "moe_tp_extend_ep", "schedules_method",
    "noop_layers", "gtp_weight_remat_size", "expert_gtp_weight_remat_size",
)  # fmt: skip
Place = tuple[int, int, int]
"""The tensor, pipeline and expert rank."""


def rank_folder(place: Place, stages: int, expert_ranks: int) -> str:
    tensor_rank, stage, expert_rank = place
    name = f"mp_rank_{tensor_rank:02d}"
    if stages > 1:
        name += f"_{stage:03d}"
    if expert_ranks > 1:
        name += f"_{expert_rank:03d}"
    return name


def _by_expert(name: str, tensor: LazyTensor, args: dict[str, Any]) -> Iterator[tuple[str, LazyTensor]]:
    """Take apart the ways in which a rank's experts are grouped."""
    if engine := re.fullmatch(r"(.+\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)", name):
        yield f"{engine[1]}.local_experts.{engine[3]}.{engine[2]}", tensor
    elif grouped := re.fullmatch(r"(.+\.experts)\.weight([12])", name):
        count, hidden = args["num_experts"] // (args.get("expert_model_parallel_size") or 1), args["hidden_size"]
        stack = tensor.reshape((count, hidden, -1) if grouped[2] == "1" else (count, -1, hidden))
        for expert in range(count):
            yield f"{grouped[1]}.local_experts.{expert}.linear_fc{grouped[2]}.weight", stack.select(expert).transpose()
    else:
        yield name, tensor


def _chunks(state: dict[str, Any], args: dict[str, Any], file: object) -> list[Tensors]:
    keys = ["model"] if "model" in state else [f"model{n}" for n in range(len(state)) if f"model{n}" in state]
    named = [{".".join(path): t for path, t in leaves(state[key], file).items()} for key in keys]
    return [
        dict(pair for name, t in chunk.items() for pair in _by_expert(name, ordinary_tensor(t, name, file), args))
        for chunk in named
    ]


def _renumbered(name: str, pattern: re.Pattern[str], first: int) -> str:
    found = pattern.fullmatch(name)
    return f"{found[1]}{int(found[2]) + first}{found[3]}" if found else name


def _require_recorded_order(places: dict[str, Place], recorded: list[Any], folder: Folder, tp: int) -> None:
    """Training records each writer's global rank. Converters write one and the same number into every file."""
    if not all(isinstance(rank, int) for rank in recorded) or len(set(recorded)) < len(recorded):
        return
    ranks = dict(zip(places.values(), recorded))
    for label, (t, p, e) in places.items():
        rank = ranks[t, p, e]
        # The exact numbering depends on the release, but always grows with the stage and the expert rank.
        earlier = [ranks[place] for place in ((t, p - 1, e), (t, p, e - 1)) if place in ranks]
        if rank % tp != t or rank < max(earlier, default=0):
            raise Damaged(
                f"{folder}/{label}: its file was written by rank {rank}, which does not belong there, so ranks were "
                "swapped. Copy each rank's folder again under its own name."
            )


def _require_ends_in_place(places: dict[str, Place], chunks: list[list[Tensors]], folder: Folder, pp: int) -> None:
    """Layer numbers restart in every stage, so only the embedding and the last norm show the order of the stages."""
    for (label, (_, stage, _)), held in zip(places.items(), chunks):
        if stage == 0 and not any("embedding.word_embeddings" in name for name in held[0]):
            fault = "it is the first stage, and has no embedding"
        elif stage < pp - 1 and any(FINAL_NORM.match(name) for name in held[-1]):
            fault = "it has the final norm, and is not the last stage"
        else:
            continue
        raise Damaged(f"{folder}/{label}: {fault}, so stages were swapped or doubled. Copy each again under its name.")


def _shares(
    places: dict[str, Place], files: list[File], chunks: list[list[Tensors]], experts_differ: bool
) -> dict[str, Tensors]:
    """Expert ranks are equal in a stage without experts, and in a model that was just upcycled from a dense one."""
    shares = {}
    for (_, _, expert_rank), file, held in zip(places.values(), files, chunks):
        if expert_rank == 0 or (experts_differ and any(map(EXPERT.fullmatch, held[0]))):
            shares[str(file)] = held[0]
    return shares


def _sizes_from_files(folder: Folder, present: list[str]) -> dict[str, Any]:
    """Without settings. Of two numbers in a folder's name, the second is an expert rank if all have the embedding."""
    counts = [max(numbers) + 1 for numbers in zip(*map(numbers_in, present))]
    last = leaves(read_torch((folder / present[-1]).file(FILE)), folder)
    names = [".".join(path[1:]) for path in last]
    if len(counts) == 2 and any("embedding.word_embeddings" in name for name in names):
        counts.insert(1, 1)
    sizes = dict(zip((f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")), counts))
    routers = [tensor.shape[0] for path, tensor in last.items() if path[-1].endswith("mlp.router.weight")]
    return sizes | {"num_experts": max(routers, default=None)}


def _rank_folders(request: Request) -> RawCheckpoint:
    folder = request.folder
    present = [found[0] for found in folder.folders_like(RANK)]
    example = (folder / present[0]).file(FILE)
    recorded = recorded_settings(request, read_torch(example), example)
    args = recorded or _sizes_from_files(folder, present)
    for name in OTHER_CUTS:
        if args.get(name) and not (name.endswith("_size") and args[name] == 1):
            raise BadInput(
                f"{example}: with {name} = {shortened(args[name], 80)}, its ranks are cut or numbered in a way "
                "that the files do not describe. Save it again without that setting."
            )
    tp, pp, ep = (args.get(f"{kind}_model_parallel_size") or 1 for kind in ("tensor", "pipeline", "expert"))
    etp = (args.get("expert_tensor_parallel_size") or tp) if args.get("num_experts") else tp
    if tp % etp or tp * pp * ep > limits.RANKS:
        raise BadInput(f"{folder}: its rank folders cannot hold these parallel sizes. Save in the torch_dist format.")
    # Expert ranks are laid over the same processes as tensor ranks, so not every pair of the two exists.
    pairs = sorted({(n % tp, n // etp % ep) for n in range(max(tp, etp * ep))})
    places = {rank_folder((t, p, e), pp, ep): (t, p, e) for p in range(pp) for t, e in pairs}
    files = folder.files(f"{name}/{FILE}" for name in require_all(folder, places, present))
    states = each(read_torch, files)
    require_same("iteration", [(file, state.get("iteration")) for file, state in zip(files, states)])
    own_args = [training_args(state) or {} for state in states]
    require_same("seed", [(file, own.get("seed")) for file, own in zip(files, own_args)])
    chunks = [_chunks(state, args, file) for file, state in zip(files, states)]
    require_same("number of model chunks", [(file, len(held)) for file, held in zip(files, chunks)])

    if any(".lora_A." in name or ".adapter." in name for name in chunks[0][0]):
        raise BadInput(f"{folder}: it holds an adapter in rank files. Save it in the torch_dist format.")
    if pp > 1:
        _require_ends_in_place(places, chunks, folder, pp)
    _require_recorded_order(places, [own.get("rank") for own in own_args], folder, tp)

    copies: list[dict[str, list[tuple[str, LazyTensor]]]] = [{} for _ in range(tp)]
    first_layer = 0
    for virtual in range(len(chunks[0])):
        for stage in range(pp):
            layers = set()
            for (label, (t, p, e)), held in zip(places.items(), chunks):
                for local, tensor in held[virtual].items() if p == stage else ():
                    if layer := LAYER.fullmatch(local):
                        layers.add(layer[2])
                    name = _renumbered(local, LAYER, first_layer)
                    name = _renumbered(name, EXPERT, e * (args.get("num_experts") or 0) // ep)
                    rank = t % etp if EXPERT.fullmatch(name) else t
                    copies[rank].setdefault(name, []).append((f"{name} of {label}", tensor))
            first_layer += len(layers)
    ranks = [Rank(f"mp_rank_{t:02d}", {n: Agreed.among(c) for n, c in held.items()}) for t, held in enumerate(copies)]
    description = f"Megatron torch format, {counted(len(files), 'rank')}"
    is_trained = states[0].get("iteration") not in (0, "release", None)
    shares = _shares(places, files, chunks, experts_differ=is_trained and not args.get("moe_use_upcycling"))
    settings = recorded and recorded | {"ckpt_format": "torch"}
    return RawCheckpoint("megatron", description, ranks, files, settings, shares=shares)


def _unstacked(name: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    if layers := re.fullmatch(r"(decoder\.layers)\.(\D.*)", name):
        parts = [(f"{layers[1]}.{n}.{layers[2]}", tensor.select(n)) for n in range(_count(tensor))]
    elif experts := re.fullmatch(r"(.+\.experts)\.experts\.(\D.*)", name):
        parts = [(f"{experts[1]}.local_experts.{n}.{experts[2]}", tensor.select(n)) for n in range(_count(tensor))]
    else:
        yield re.sub(r"\.experts(\.experts)?\.(?=\d)", ".experts.local_experts.", name), tensor
        return
    for part in parts:
        yield from _unstacked(*part)


def _count(stack: LazyTensor) -> int:
    if stack.shape[0] > limits.LAYERS:
        raise ValueError(f"a tensor stacks more than the limit of {limits.LAYERS:,} layers or experts")
    return stack.shape[0]


def _distributed(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    backend = folder.settings("metadata.json").get("sharded_backend")
    if backend is None:
        return None
    if backend != "torch_dist":
        raise BadInput(f"{folder}: the format {backend} cannot be read. Save it as torch_dist.")
    checkpoint = open_distributed(folder)
    if "common_state/shard_0_1" in checkpoint.paths:
        common = checkpoint.value("common_state/shard_0_1")[0]
    else:
        common = read_torch(folder.file("common.pt"))
    state = [key for key in checkpoint.shapes if OPTIMIZER_KEY.match(key) or OTHER_STATE.match(key)]
    weights = checkpoint.shapes.keys() - set(state)
    stacks = {WRAPPER.sub("", key): checkpoint.tensor(key) for key in checkpoint.shapes if key in weights}
    tensors = dict(pair for name, stack in stacks.items() for pair in _unstacked(name, stack))
    for gate in [name for name in tensors if name.endswith("linear_fc1.weight_w")]:
        tensors[gate.removesuffix("_w")] = join([tensors.pop(gate), tensors.pop(gate.removesuffix("_w") + "_v")])
    files = list(checkpoint.files.values())
    dropped = {f"({len(state)} optimizer tensors)": "optimizer state"} if state else {}
    description = f"Megatron torch_dist format, {counted(len(files), 'file')}"
    if not tensors:
        raise NoWeights(f"{folder}: it holds no weights. Give the folder that has them.")
    adapter = adapter_form(tensors, training_args(common), request.settings(BRIDGES_FILE))
    recorded = recorded_settings(request, common, folder)
    homes = [folder / "tokenizer", folder.parent / "context" / "nemo_tokenizer"]
    return RawCheckpoint(
        "megatron",
        description,
        [Rank(folder.name, tensors)],
        files,
        recorded and recorded | {"ckpt_format": "torch_dist"},
        side_folders=[home for home in homes if home.name in home.parent],
        dropped=dropped,
        shares=checkpoint.chunks,
        adapter=adapter,
    )


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    if request.file not in (None, ".metadata", "metadata.json", "common.pt"):
        return None
    with reading(folder, "a whole Megatron checkpoint"):
        if folder.folders_like(RANK):
            return _rank_folders(request)
        if [found[0] for found in folder.files_like(".*")] == ["common.pt"]:
            raise NoWeights(f"{folder}: it holds common.pt and no weights. Copy all files of the step into place.")
        return _distributed(request) if "metadata.json" in folder else None


FORMAT = Format(
    "Megatron",
    "the torch and torch_dist formats, with tensor, pipeline and expert parallelism",
    rf"{RANK}|common\.pt",
    read,
    order=20,
    runs=RunLayout(
        markers=("latest_checkpointed_iteration.txt",),
        step_names=("iter_{:0>7}",),
        inner_folders=r"iter_\d+|release|dist_ckpt|weights",
        model_folders=("dist_ckpt",),  # verl may save an export beside it
        rank_folders=RANK,
    ),
)
