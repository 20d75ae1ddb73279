"""Paddle: `.pdparams` files, their shards, and the safetensors folders that look like transformers' own."""

from itertools import product
from typing import Any

import torch

from porting.containers import kind_of, read_file
from porting.containers.safetensors_file import read_safetensors
from porting.errors import BadInput, counted, reading
from porting.rules import TensorNames, TensorShapes
from porting.rules.names import compiled
from porting.sources.base import AdapterForm, Format, Rank, RawCheckpoint, Request, RunLayout, Tensors, require_all
from porting.sources.plain import read_weights, written_by
from porting.sources.state import weights_in
from porting.storage import File, each
from porting.storage.text import with_numbers
from porting.tensors import Agreed

SHARD = r"model_state\.(?:tp(\d+))?_?(?:pp(\d+))?\.pdparams"
STAGE = r"pp(\d+)"
ADAPTER_SETTINGS = "lora_config.json"
ADAPTER_SHARD = r"lora_model_state\.\w+\.pdparams"
NOT_PEFTS = (
    "target_modules",
    "trainable_modules",
    "enable_lora_list",
    "scaling",
    "lora_plus_scale",
    "use_quick_lora",
    "use_intermediate_api",
)


def _is_paddles(config: dict[str, Any] | None) -> bool:
    return bool({"paddlenlp_version", "paddleformers_version"} & set(config or ()))


def _has_paddles_names(request: Request, raw: RawCheckpoint) -> bool:
    patterns = [compiled(entry.names) for entry in request.declared(TensorNames) if entry.framework == "paddle"]
    return any(pattern.fullmatch(name) for pattern in patterns for name in raw.ranks[0].tensors)


def _read(file: File) -> Any:
    return read_safetensors(file, u16=torch.bfloat16)[0] if kind_of(file) == "safetensors" else read_file(file)


def _shards(request: Request, config: dict[str, Any]) -> RawCheckpoint:
    folder = request.folder
    stages = [] if folder.files_like(SHARD) else folder.folders_like(STAGE)
    if stages:
        present = {
            f"{pp[0]}/{f[0]}": (int(f[1] or 0), int(pp[1])) for pp in stages for f in (folder / pp[0]).files_like(SHARD)
        }
        template = "pp{1}/model_state.tp{0:02d}.pdparams"
    else:
        matches = folder.files_like(SHARD)
        present = {found[0]: (int(found[1] or 0), int(found[2] or 0)) for found in matches}
        parts = [part for part, number in zip(("tp{0:02d}", "pp{1:02d}"), matches[0].groups()) if number]
        template = f"model_state.{'_'.join(parts)}.pdparams"
    ranks = max([1, *(tp + 1 for tp, _ in present.values())])
    depth = max([*(pp + 1 for _, pp in present.values()), *(int(stage[1]) + 1 for stage in stages)])
    if "tp" in template and not stages:
        ranks = max(ranks, config.get("tensor_parallel_degree") or 1)
    names = require_all(folder, (template.format(tp, pp) for pp in range(depth) for tp in range(ranks)), present)
    files = folder.files(names)
    held: list[dict[str, list[Any]]] = [{} for _ in range(ranks)]
    shares = dict(each(lambda file: (str(file), weights_in(_read(file), file).tensors), files))
    for (_, rank), name, share in zip(product(range(depth), range(ranks)), names, shares.values()):
        for key, tensor in share.items():
            held[rank].setdefault(key, []).append((f"{key} of {name}", tensor))
    joined: list[Tensors] = [{key: Agreed.among(copies) for key, copies in rank.items()} for rank in held]
    layers = config.get("num_hidden_layers")
    if "pp" in template and layers and not any(f".layers.{layers - 1}." in name for name in joined[0]):
        raise BadInput(f"{folder}: a stage is missing: {template.format(0, depth)}. Copy all stages into place.")
    return RawCheckpoint(
        "paddle",
        f"Paddle, {counted(ranks, 'rank')} in {counted(depth, 'stage')}",
        [Rank(template.format(rank, 0), tensors) for rank, tensors in enumerate(joined)],
        files,
        rank_file=lambda rank: template.format(rank, 0),
        shares=shares,
    )


def _has_paddles_shapes(request: Request, raw: RawCheckpoint) -> bool:
    shapes = {name: tensor.shape for name, tensor in raw.ranks[0].tensors.items()}
    return any(entry.framework == "paddle" and entry.fit(shapes) for entry in request.declared(TensorShapes))


def _turned_factors(tensors: Tensors) -> Tensors:
    return {name: t.transpose() if name.endswith((".lora_A", ".lora_B")) else t for name, t in tensors.items()}


def _adapter_form(own: dict[str, Any]) -> AdapterForm:
    """Its patterns for modules are not peft's, and its tensors say the same."""
    settings = {key: value for key, value in with_numbers(own).items() if key not in NOT_PEFTS}
    settings |= {"use_rslora": own.get("rslora", False), "fan_in_fan_out": True}
    for switch, method in (("pissa", "pissa"), ("loraga", "lora_ga")):
        if own.get(switch):
            settings["init_lora_weights"] = method
    return AdapterForm(settings, _turned_factors)


def _one_rank(request: Request, config: dict[str, Any] | None) -> RawCheckpoint | None:
    writer = written_by(request)
    is_unlabelled = writer in ("safetensors", "np")
    if writer not in ("paddle", "pd") and not is_unlabelled:
        return None
    raw = read_weights(request, _read)
    assert raw
    is_known = _is_paddles(config) or request.settings(ADAPTER_SETTINGS) or _has_paddles_shapes(request, raw)
    if is_unlabelled and not (is_known or (writer == "np" and _has_paddles_names(request, raw))):
        return None
    raw.framework, raw.description = "paddle", f"Paddle, {counted(len(raw.files), 'file')}"
    return raw


def read(request: Request) -> RawCheckpoint | None:
    folder = request.folder
    took_config = _is_paddles(request.config)
    config = request.config if took_config else request.settings("config.json")
    if request.points_at(ADAPTER_SHARD):
        raise BadInput(
            f"{folder}: the adapter is cut over ranks. Save it whole: LoRAModel.save_pretrained takes "
            "merge_tensor_parallel=True, and the Trainer takes unified_checkpoint."
        )
    if request.points_at(SHARD) or (request.file is None and folder.folders_like(STAGE)):
        with reading(folder, "a whole Paddle checkpoint"):
            raw: RawCheckpoint | None = _shards(request, with_numbers(config or {}))
    else:
        raw = _one_rank(request, config)
    if raw is None:
        return None
    raw.settings, raw.took_config = config, took_config
    if any(".lora_" in name for name in raw.ranks[0].tensors):
        if not (own := request.settings(ADAPTER_SETTINGS)):
            raise BadInput(f"{folder}: {ADAPTER_SETTINGS}, which has the LoRA's alpha, is missing. Put it there.")
        with reading(f"{folder}/{ADAPTER_SETTINGS}", "the settings of a LoRA"):
            raw.adapter = _adapter_form(own)
    return raw


FORMAT = Format(
    "Paddle",
    ".pdparams files, tensor and pipeline shards, and Paddle's safetensors folders",
    rf".*\.pdparams|{STAGE}",
    read,
    order=60,
    runs=RunLayout(rank_folders=STAGE),
)
