"""A Llama-like forward pass on a checkpoint as its framework stored it. `conventions.py` has each framework's ways.

It shares no names, layouts or config with the maps, so that a fault in a map shows as a difference.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from porting.checks.arithmetic import Arithmetic, Trace
from porting.tensors import LazyTensor


class Decoder:
    embedding: tuple[str, ...]
    final_norm: tuple[str, ...]
    head: tuple[str, ...]
    """If there is none, the embedding serves."""
    layer: str
    """A regular expression for a layer's prefix; its group is the number."""
    attention_norm: tuple[str, ...]
    attention_output: tuple[str, ...]
    mlp_norm: tuple[str, ...]
    rotates_pairs = False
    rotated_share = 1.0
    window: int | None = None
    heads: int
    kv_heads: int
    eps: float
    theta: float
    scaling: dict[str, Any] | None = None

    def __init__(
        self,
        tensors: Mapping[str, LazyTensor],
        settings: Mapping[str, Any],
        given: Mapping[str, Any],
        arithmetic: Arithmetic,
    ) -> None:
        self.tensors, self.settings, self.given, self.arithmetic = tensors, settings, given, arithmetic
        self.configure()
        self.scaling = given.get("rope_scaling", self.scaling)
        self.window = given.get("sliding_window", self.window) if given.get("use_sliding_window", True) else None

    def configure(self) -> None:
        raise NotImplementedError

    def qkv(self, layer: str, x: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def mlp(self, layer: str, x: Tensor) -> Tensor:
        raise NotImplementedError

    def setting(self, given: str, *own: str, absent: Any = None) -> Any:
        """What the user gave under transformers' key, else what the source recorded under its own."""
        values = (self.given.get(given), *(self.settings.get(key) for key in own or (given,)))
        return next((value for value in values if value is not None), absent)

    def find(self, *names: str, at: str = "") -> str | None:
        return next((at + n + end for n in names for end in (".weight", "") if at + n + end in self.tensors), None)

    def weight(self, *names: str, at: str = "") -> LazyTensor:
        return self.tensors[self.find(*names, at=at) or at + names[0]]

    def vector(self, *names: str, at: str = "") -> Tensor:
        return self.arithmetic.whole(self.weight(*names, at=at))

    def stored_in_out(self, name: str) -> bool:
        return False

    def linear(self, x: Tensor, *names: str, at: str = "") -> Tensor:
        name = self.find(*names, at=at) or at + names[0]
        y = self.arithmetic.linear(
            x, self.tensors[name].transpose() if self.stored_in_out(name) else self.tensors[name]
        )
        bias = name.removesuffix("weight") + "bias"
        return y + self.vector(bias) if bias in self.tensors else y

    def norm(self, x: Tensor, *names: str, at: str = "") -> Tensor:
        return self.gain(self.vector(*names, at=at)) * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps))

    def gain(self, stored: Tensor) -> Tensor:
        return stored

    def split_qkv(self, fused: Tensor, groups: int) -> tuple[Tensor, ...]:
        """The output of a fused projection, in which each group has its queries, then keys, then values."""
        size = fused.shape[-1] // (self.heads + 2 * self.kv_heads)
        widths = [count * size // groups for count in (self.heads, self.kv_heads, self.kv_heads)]
        return tuple(part.flatten(1) for part in fused.unflatten(-1, (groups, -1)).split(widths, -1))

    def gated(self, fused: Tensor, groups: int = 1) -> Tensor:
        gate, up = fused.unflatten(-1, (groups, 2, -1)).unbind(-2)
        return (silu(gate) * up).flatten(1)

    def routed(self, x: Tensor, chosen: Tensor, weights: Tensor, expert: Any) -> Tensor:
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == number)
            y[tokens] += weights[tokens, slots, None] * expert(number, x[tokens])
        return y

    def frequencies(self, size: int) -> tuple[Tensor, float]:
        """Each pair's angle per position, and the gain of the rotation."""
        plain = 1.0 / (self.theta ** (torch.arange(0, size, 2).float() / size))
        scaling = self.scaling or {}
        kind, length = scaling.get("rope_type", scaling.get("type")), scaling.get("original_max_position_embeddings", 0)
        if kind in (None, "default", "dynamic"):  # dynamic scaling begins past the context length
            return plain, 1.0
        slowed = plain / scaling["factor"]
        if kind == "linear":
            return slowed, 1.0
        if kind == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((length * plain / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            return kept * plain + (1 - kept) * slowed, 1.0
        if kind != "yarn":
            raise NotImplementedError(f"RoPE scaling of the kind {kind}")
        turns = scaling.get("beta_fast", 32), scaling.get("beta_slow", 1)
        first, last = (size * math.log(length / (2 * math.pi * n)) / (2 * math.log(self.theta)) for n in turns)
        if scaling.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        kept = 1 - ((torch.arange(size // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
        growth = 0.1 * math.log(scaling["factor"])
        gain = growth + 1
        if scaling.get("mscale") and scaling.get("mscale_all_dim"):
            gain = (growth * scaling["mscale"] + 1) / (growth * scaling["mscale_all_dim"] + 1)
        return kept * plain + (1 - kept) * slowed, scaling.get("attention_factor") or gain

    def rotated(self, x: Tensor, positions: Tensor) -> Tensor:
        size = int(x.shape[-1] * self.rotated_share)
        per_position, gain = self.frequencies(size)
        angles = positions[:, None, None].float() * per_position.to(x.device)
        a, b = (x[..., 0:size:2], x[..., 1:size:2]) if self.rotates_pairs else x[..., :size].chunk(2, -1)
        cos, sin = gain * angles.cos(), gain * angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos, x[..., size:]], -1)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [token, head, size]."""
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        order = torch.arange(len(q), device=q.device)
        back = order[:, None] - order
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        scores = scores.masked_fill((back < 0) | (back >= (self.window or len(q))), -math.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)

    def attention(self, layer: str, x: Tensor, positions: Tensor) -> Tensor:
        q, k, v = self.qkv(layer, x)
        q, k, v = (part.unflatten(-1, (-1, q.shape[-1] // self.heads)) for part in (q, k, v))
        mixed = self.attend(self.rotated(q, positions), self.rotated(k, positions), v)
        return self.linear(mixed, *self.attention_output, at=layer)

    def layers(self) -> list[str]:
        found = {int(match[1]): match[0] for name in self.tensors if (match := re.match(self.layer, name))}
        return [found[number] for number in sorted(found)]

    def forward(self, ids: Tensor, positions: Tensor, trace: Trace) -> Tensor:
        x = trace.note("embedding", self.arithmetic.rows(self.weight(*self.embedding), ids))
        for number, layer in enumerate(self.layers()):
            normed = self.norm(x, *self.attention_norm, at=layer)
            x = x + trace.note(f"layer {number}, attention", self.attention(layer, normed, positions))
            x = x + trace.note(f"layer {number}, mlp", self.mlp(layer, self.norm(x, *self.mlp_norm, at=layer)))
        return self.linear(self.norm(x, *self.final_norm), *self.head, *self.embedding)
