"""Running a transformers model whose weights stay on the disk until an operation wants them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from porting.forward import Batch, ForwardPass, Trace
from porting.modeling.meta_model import MetaModel
from porting.tensors import LazyTensor

SUBLAYERS = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "output", "fc2"),
}


class Streamed(torch.Tensor):
    """A weight of which a product reads blocks, an embedding reads rows, and an expert reads its own matrices."""

    lazy: LazyTensor
    label: str
    forward_pass: ForwardPass

    @staticmethod
    def __new__(cls, lazy: LazyTensor, label: str, forward_pass: ForwardPass) -> Streamed:
        dtype = torch.float32 if lazy.dtype.is_floating_point else lazy.dtype
        weight = torch.Tensor._make_wrapper_subclass(cls, lazy.shape, dtype=dtype, device=forward_pass.device)
        weight.lazy = lazy
        weight.label = label
        weight.forward_pass = forward_pass
        return weight

    def reached(self) -> LazyTensor:
        self.forward_pass.reach(self.label)
        return self.lazy

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        padded: tuple[Any, ...] = (*args, None, None, None)
        first, second, third = padded[:3]
        if function is torch.nn.functional.linear and _is_matrix(second):
            outputs, bias = second.forward_pass.linear(first, second.reached()), kwargs.get("bias", third)
            return outputs if bias is None else outputs + bias
        if function in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__) and _is_matrix(second):
            return second.forward_pass.linear(first, second.reached().transpose())
        if function is torch.addmm and _is_matrix(third) and not kwargs:
            return first + third.forward_pass.linear(second, third.reached().transpose())
        if function is torch.bmm and isinstance(second, Streamed):
            stack = second.reached()
            return torch.stack(
                [second.forward_pass.linear(x, stack.select(n).transpose()) for n, x in enumerate(first)]
            )
        if function is torch.nn.functional.embedding and _is_matrix(second) and not kwargs.get("max_norm"):
            return second.forward_pass.lookup_in_rows([second.reached()], first + 0)
        if function is torch.Tensor.__getitem__ and isinstance(first, Streamed) and first.lazy.ndim == 3:
            is_one_expert = isinstance(second, int) or (isinstance(second, torch.Tensor) and not second.ndim)
            if is_one_expert:
                return Streamed(first.lazy.select(int(second)), first.label, first.forward_pass)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Streamed, lambda w: w.forward_pass.whole(w.reached()), (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_matrix(value: Any) -> bool:
    return isinstance(value, Streamed) and value.lazy.ndim == 2


def _expert_stacks(model: MetaModel) -> list[Any]:
    """The modules that hold all of a layer's experts."""
    paths = {name.rpartition(".")[0] for name, tensor in model.memory.items() if tensor.ndim == 3}
    return [model.module.get_submodule(path) for path in sorted(paths) if path.endswith("experts")]


def attach(model: MetaModel, weights: Mapping[str, LazyTensor], forward_pass: ForwardPass) -> Any:
    """The module, ready to run on weights under their names in memory."""
    model.compute_buffers(forward_pass.device)
    for name in model.memory:
        path, _, leaf = name.rpartition(".")
        holder = model.module.get_submodule(path)
        slots = holder._parameters if leaf in holder._parameters else holder._buffers
        slots[leaf] = Streamed(weights[name], name, forward_pass)
    if _expert_stacks(model):
        model.module.set_experts_implementation("eager")  # the other kernels want all experts at once
    return model.module


def _note(trace: Trace, label: str, module: Any, args: Any, output: Any = None) -> None:
    """A forward hook, or a hook before the forward pass, which has no output and notes the input."""
    values = args if output is None else output
    if isinstance(values, tuple) and values:
        values = values[0]
    if isinstance(values, torch.Tensor) and values.is_floating_point() and values.ndim:
        trace.note(label, values)


def _try_idle_experts(forward_pass: ForwardPass, stack: Any, args: Any, output: Any) -> None:
    if len(args) != 3 or args[1].is_floating_point() or args[1].shape != args[2].shape:
        return  # not transformers' usual (states, chosen, shares)
    states, chosen, _ = args

    def expert(number: int, vectors: torch.Tensor) -> torch.Tensor:
        only_this = chosen.new_full((len(vectors), 1), number)
        return stack.forward(vectors, only_this, torch.ones_like(only_this, dtype=torch.float32))

    count = len(next(stack.parameters()))
    forward_pass.try_idle_experts(chosen, count, states.shape[-1], expert)


@contextmanager
def _hooked(model: MetaModel, forward_pass: ForwardPass) -> Iterator[None]:
    trace, number = forward_pass.trace, 0
    with ExitStack() as hooks:
        for layer in model.module.get_decoder().modules():
            children = dict(layer.named_children())
            found = {kind: [children[n] for n in names if n in children] for kind, names in SUBLAYERS.items()}
            if not all(found.values()):
                continue
            if number == 0:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_note, trace, "embedding")))
            for kind, (sublayer, *_) in found.items():
                hooks.enter_context(sublayer.register_forward_hook(partial(_note, trace, f"layer {number}, {kind}")))
            number += 1
        for stack in _expert_stacks(model):
            hooks.enter_context(stack.register_forward_hook(partial(_try_idle_experts, forward_pass)))
        yield


def inputs_of(module: Any) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def _main_output(outputs: Any) -> torch.Tensor:
    """The logits, or for a model without any, the first values that it gives."""
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
    if isinstance(logits, torch.Tensor):
        return logits
    values = [value for name, value in outputs.items() if name != "loss"] if isinstance(outputs, Mapping) else outputs
    return next(leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point())


def run_model(model: MetaModel, weights: Mapping[str, LazyTensor], batch: Batch, forward_pass: ForwardPass) -> Trace:
    module = attach(model, weights, forward_pass)
    arguments: dict[str, Any] = {name: value.to(forward_pass.device, copy=True) for name, value in batch.items()}
    if "use_cache" in inputs_of(module):
        arguments["use_cache"] = False
    image_token = getattr(module.config, "image_token_id", None)
    if image_token is not None and "input_ids" in batch:
        ids = arguments["input_ids"]
        arguments["input_ids"] = ids.masked_fill(ids < 0, image_token)  # some code marks an image with a negative id
    with _hooked(model, forward_pass):
        forward_pass.trace.logits = _main_output(module(**arguments, return_dict=True)).float().cpu()
    return forward_pass.trace
