"""Arithmetic that most models share. Activations are [token, width], and heads are [token, head, size]."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

SCORES_AT_ONCE = 1 << 22
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def activation(name: str, x: Tensor) -> Tensor:
    """By transformers' name for it."""
    return ACTIVATIONS[name](x)


def rms_norm(x: Tensor, gain: Tensor | float, eps: float) -> Tensor:
    return gain * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps))


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor | float, eps: float) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain, None, eps) + bias


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size))


def split_fused(fused: Tensor, proportions: Sequence[int], groups: int = 1) -> list[Tensor]:
    """The outputs of a fused matrix. Each of its groups holds the parts one after another, in these proportions."""
    grouped = fused.unflatten(-1, (groups, -1))
    widths = [grouped.shape[-1] * share // sum(proportions) for share in proportions]
    return [part.flatten(-2) for part in grouped.split(widths, -1)]


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = True, window: int | None = None, scale: float | None = None
) -> Tensor:
    """Neighbouring query heads share a key/value head. The result has its heads side by side."""
    sharing = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    order = torch.arange(len(q), device=q.device)
    step = max(1, SCORES_AT_ONCE // (len(k) * k.shape[1]))
    mixed = []
    for queries, places in zip(q.split(step), order.split(step)):
        scores = torch.einsum("qhd,khd->hqk", queries, k) * (scale or q.shape[-1] ** -0.5)
        if causal:
            distance = places[:, None] - order
            scores = scores.masked_fill((distance < 0) | (distance >= (window or len(q))), -math.inf)
        mixed.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(mixed).flatten(1)
