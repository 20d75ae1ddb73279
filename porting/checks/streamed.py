"""Running a transformers model whose weights stay on the disk until an operation wants them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from porting.checks.arithmetic import Arithmetic, Inputs, Trace
from porting.modeling.meta_model import MetaModel
from porting.tensors import LazyTensor

SUBLAYERS = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "output", "fc2"),
}


class Streamed(torch.Tensor):
    """A weight of which a product reads blocks, an embedding reads rows, and an expert reads its own matrices."""

    lazy: LazyTensor
    arithmetic: Arithmetic

    @staticmethod
    def __new__(cls, lazy: LazyTensor, arithmetic: Arithmetic) -> Streamed:
        dtype = torch.float32 if lazy.dtype.is_floating_point else lazy.dtype
        weight = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=dtype, device=arithmetic.device)
        weight.lazy, weight.arithmetic = lazy, arithmetic
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        padded: tuple[Any, ...] = (*args, None, None, None)
        first, second, third = padded[:3]
        if function is torch.nn.functional.linear and isinstance(second, Streamed) and second.lazy.ndim == 2:
            outputs, bias = second.arithmetic.linear(first, second.lazy), kwargs.get("bias", third)
            return outputs if bias is None else outputs + bias
        if function is torch.addmm and isinstance(third, Streamed) and not kwargs:
            return first + third.arithmetic.linear(second, third.lazy.transpose())
        if function is torch.nn.functional.embedding and isinstance(second, Streamed) and not kwargs.get("max_norm"):
            return second.arithmetic.rows(second.lazy, first + 0)
        if function is torch.Tensor.__getitem__ and isinstance(first, Streamed) and first.lazy.ndim == 3:
            is_one_expert = isinstance(second, int) or (isinstance(second, torch.Tensor) and not second.ndim)
            if is_one_expert:
                return Streamed(first.lazy.select(int(second)), first.arithmetic)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Streamed, lambda w: w.arithmetic.whole(w.lazy), (args, kwargs or {}))
        return function(*args, **kwargs)


def in_memory_names(target: MetaModel, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The tensors as `from_pretrained` would arrange and tie them."""
    named = {name: traced.lazy for name, traced in target.to_memory(tensors).items()}
    for alias, owner in target.model.all_tied_weights_keys.items():
        if held := named.get(owner) or named.get(alias):
            named = {alias: held, owner: held} | named
    return named


def attach(target: MetaModel, weights: Mapping[str, LazyTensor], arithmetic: Arithmetic) -> Any:
    """The model, ready to run on weights under their names in memory."""
    model = target.model
    for name in target.memory:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        (module._parameters if leaf in module._parameters else module._buffers)[leaf] = Streamed(
            weights[name], arithmetic
        )
    target.compute_buffers(arithmetic.device)
    if any(weights[name].ndim == 3 and "experts" in name for name in target.memory):
        model.set_experts_implementation("eager")  # the other kernels want all experts at once
    return model


@contextmanager
def traced(model: Any) -> Iterator[Trace]:
    trace = Trace()

    def note(label: str, values: Any) -> None:
        values = values[0] if isinstance(values, tuple) and values else values
        if isinstance(values, torch.Tensor) and values.is_floating_point():
            trace.note(label, values)

    with ExitStack() as hooks:
        count = 0
        for module in model.get_decoder().modules():
            children = dict(module.named_children())
            found = {kind: [children[n] for n in names if n in children] for kind, names in SUBLAYERS.items()}
            if all(found.values()):
                if not count:
                    hooks.enter_context(module.register_forward_pre_hook(lambda _, args: note("embedding", args)))
                for kind, (sublayer, *_) in found.items():
                    label = f"layer {count}, {kind}"
                    hooks.enter_context(
                        sublayer.register_forward_hook(lambda _, __, out, label=label: note(label, out))
                    )
                count += 1
        yield trace


def run_model(
    target: MetaModel,
    weights: Mapping[str, LazyTensor],
    inputs: Inputs,
    arithmetic: Arithmetic,
    stage: str,
) -> Trace:
    arithmetic.begin(stage, sum(weight.nbytes for weight in weights.values()))
    model = attach(target, weights, arithmetic)
    arguments: dict[str, Any] = {name: value.to(arithmetic.device) for name, value in inputs.items()}
    if "use_cache" in inspect.signature(model.forward).parameters:
        arguments["use_cache"] = False
    if (token := getattr(model.config, "image_token_id", None)) is not None and "input_ids" in inputs:
        ids = arguments["input_ids"]
        arguments["input_ids"] = ids.masked_fill(ids < 0, token)  # LLaVA's own code marks an image with -200
    with traced(model) as trace:
        trace.has_experts = any("experts" in name for name in weights)
        trace.logits = model(**arguments, return_dict=True)[0].float().cpu()
    return trace
