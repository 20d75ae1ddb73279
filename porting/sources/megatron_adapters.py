"""LoRA adapters in Megatron's names, as ms-swift and Megatron-Bridge save them."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from porting import limits
from porting.errors import BadInput, shortened
from porting.sources.base import AdapterForm, Tensors
from porting.tensors import Constant, LazyTensor, join

BRIDGES_FACTOR = re.compile(r"(.+)\.adapter\.(?:adapter_(\w+)\.)?linear_(in|out)\.weight")
BRIDGES_METHODS = ("LoRA", "VLMLoRA", "CanonicalLoRA")
FUSED = {"linear_qkv": 3, "linear_fc1": 2}
PARTS = {"q": 0, "k": 1, "v": 2, "gate": 0, "up": 1}
"""Their order in the fused matrix."""


def _swifts_factors(tensor_ranks: int, tensors: Tensors) -> Tensors:
    """It stores the rows of a dense MLP's `lora_B` rank by rank, where the weight has all the gate's rows first."""
    respelt = dict(tensors)
    for name, factor in tensors.items():
        if ".linear_fc1.lora_B." in name and ".local_experts." not in name:
            halves = factor.split([factor.shape[0] // (2 * tensor_ranks)] * (2 * tensor_ranks))
            respelt[name] = join(halves[0::2] + halves[1::2])
    return respelt


def _swifts_form(args: Mapping[str, Any]) -> AdapterForm:
    base = args.get("mcore_model") or args.get("load") or args.get("model")
    settings = {"r": args["lora_rank"], "lora_alpha": args["lora_alpha"], "use_rslora": args.get("use_rslora", False)}
    tensor_ranks = args.get("tensor_model_parallel_size") or 1
    return AdapterForm(settings | {"base_model_name_or_path": base}, partial(_swifts_factors, tensor_ranks))


def _as_one_pair(parts: Mapping[str, Tensors], model: Mapping[str, Any]) -> tuple[LazyTensor, LazyTensor]:
    """A pair of factors for each part of a fused matrix, as one pair whose `lora_B` is zero outside each part."""
    ordered = [parts[part] for part in sorted(parts, key=PARTS.__getitem__)]
    groups = (model.get("num_query_groups") or model["num_attention_heads"]) if "q" in parts else 1
    grouped = []
    for own in ordered:
        blocks = [
            own["out"] if other is own else Constant((own["out"].shape[0], other["in"].shape[0]), own["out"].dtype)
            for other in ordered
        ]
        rows = join(blocks, 1)
        grouped.append(rows.split([rows.shape[0] // groups] * groups))
    return join([own["in"] for own in ordered]), join([rows for group in zip(*grouped) for rows in group])


def _tensor_ranks(module: str, model: Mapping[str, Any]) -> int:
    of_experts = model.get("expert_tensor_parallel_size") if ".experts." in module else None
    return of_experts or model.get("tensor_model_parallel_size") or 1


def _rank_by_rank(factor: LazyTensor, ranks: int) -> LazyTensor:
    """Bridge stores any such factor as it does gate and up: the first halves of all ranks' rows, then the second."""
    halves = factor.split([factor.shape[0] // (2 * ranks)] * (2 * ranks))
    return join([half for rank in range(ranks) for half in halves[rank::ranks]])


def _bridges_factors(model: Mapping[str, Any], tensors: Tensors) -> Tensors:
    respelt: Tensors = {}
    modules: dict[str, dict[str, Tensors]] = {}
    for name, tensor in tensors.items():
        found = BRIDGES_FACTOR.fullmatch(name)
        if found is None:
            respelt[name] = tensor
            continue
        module, part, side = found.groups(default="")
        has_gate_and_up = model.get("gated_linear_unit") and not part
        if module.endswith("linear_fc1") and side == "out" and not has_gate_and_up:
            tensor = _rank_by_rank(tensor, _tensor_ranks(module, model))
        modules.setdefault(module, {}).setdefault(part, {})[side] = tensor
    for module, parts in modules.items():
        down, up = (parts[""]["in"], parts[""]["out"]) if "" in parts else _as_one_pair(parts, model)
        for name in _each_expert(module, model):
            respelt |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    return respelt


def _each_expert(module: str, model: Mapping[str, Any]) -> list[str]:
    """Grouped experts share one adapter."""
    shared = re.fullmatch(r"(.+\.experts)\.(linear_fc[12])", module)
    if not shared:
        return [module]
    return [
        f"{shared[1]}.local_experts.{number}.{shared[2]}"
        for number in range(min(model["num_moe_experts"], limits.LAYERS))
    ]


def _bridges_form(run: Mapping[str, Any]) -> AdapterForm:
    peft = run["peft"]
    method = peft["_target_"].rpartition(".")[2]
    if method not in BRIDGES_METHODS or peft.get("normalize_moe_lora"):
        raise BadInput(
            f"The adapter is of the kind {shortened(peft['_target_'])}, which is no plain LoRA. "
            "Merge it with Megatron-Bridge first."
        )
    base = (run.get("checkpoint") or {}).get("pretrained_checkpoint")
    settings = {"r": peft["dim"], "lora_alpha": peft["alpha"], "base_model_name_or_path": base}
    if method == "CanonicalLoRA":
        settings["rank_pattern"] = {module: parts * peft["dim"] for module, parts in FUSED.items()}
        settings["alpha_pattern"] = {module: parts * peft["alpha"] for module, parts in FUSED.items()}
    return AdapterForm(settings, partial(_bridges_factors, run["model"]))


def adapter_form(tensors: Tensors, args: Mapping[str, Any] | None, run: Mapping[str, Any] | None) -> AdapterForm | None:
    """`run` is the content of Bridge's run_config.yaml."""
    if any(map(BRIDGES_FACTOR.fullmatch, tensors)):
        if not (run and run.get("peft")):
            raise BadInput(
                "The adapter's alpha is in the `peft` section of run_config.yaml, which is missing. Put it there."
            )
        return _bridges_form(run)
    if args and any(".lora_A." in name for name in tensors):
        return _swifts_form(args)
    return None
