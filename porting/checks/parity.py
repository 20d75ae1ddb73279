"""Judging two forward passes against each other, and saying where and why they part."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from porting.checks.arithmetic import Inputs, Run, Trace
from porting.findings import Check

TOLERANCE = 1e-4
"""Of the largest logit. Two right float32 passes differ by about 2e-6 of it."""
KL_LIMITS = {torch.bfloat16: 1e-2, torch.float16: 1e-3}
LAYER_TOLERANCE = 1e-4
NEAR_TIE = 1e-4


def measure(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[dict[str, float], torch.Tensor]:
    """Over the vocabulary that both have. Also gives each token's largest error."""
    width = min(ours.shape[-1], theirs.shape[-1])
    ours, theirs = (logits[..., :width].reshape(-1, width) for logits in (ours, theirs))
    errors, divergence, scale = [], 0.0, 0.0
    for mine, reference in zip(ours.split(8), theirs.split(8)):
        mine, reference = mine.double(), reference.double()
        errors.append(torch.where(mine == reference, 0, mine - reference).abs().amax(-1).nan_to_num(math.inf))
        scale = max(scale, reference.nan_to_num(0, 0, 0).abs().max().item())
        wanted = reference.log_softmax(-1)
        divergence += (wanted.exp() * (wanted - mine.log_softmax(-1))).nansum().item()
    by_token = torch.cat(errors)
    measures = {
        "max_error": by_token.max().item(),
        "mean_kl": max(divergence, 0) / len(by_token),
        "limit": TOLERANCE * max(scale, 1),
    }
    return {key: min(value, 1e30) for key, value in measures.items()}, by_token


def compare(name: str, ours: Trace, theirs: Trace, against: str, precision: torch.dtype = torch.float32) -> Check:
    if ours.logits.shape[:-1] != theirs.logits.shape[:-1]:
        return Check(
            name,
            "failed",
            f"the logits are {list(ours.logits.shape)}, and those of {against} {list(theirs.logits.shape)}",
        )
    measures, by_token = measure(ours.logits, theirs.logits)
    error, divergence = measures["max_error"], measures["mean_kl"]
    if precision in KL_LIMITS:
        measures["limit"] = limit = KL_LIMITS[precision]
        passed = divergence <= limit and error < 1e30
        detail = f"mean KL {divergence:.1e} from {against}, which has 16 bits (limit {limit:.0e})"
    else:
        passed = error <= measures["limit"]
        verdict = f"within {error:.1e} of" if passed else f"off by {error:.1e} from"
        detail = f"{verdict} {against} (limit {measures['limit']:.1e})"
    by_layer = {
        label: ((ours.layers[label] - sketch).norm(dim=1) / sketch.norm(dim=1).clamp(min=1e-20)).nan_to_num(1e30, 1e30)
        for label, sketch in theirs.layers.items()
        if label in ours.layers and ours.layers[label].shape == sketch.shape
    }
    if not passed:
        first_tokens = by_token.view(len(ours.logits), -1)[:, 0] if ours.logits.ndim == 3 else by_token
        detail += ". " + _diagnosis(by_layer, exact_at_start=first_tokens.max().item() <= 1e-2 * error)
    layers = {label: float(f"{errors.max().item():.2e}") for label, errors in by_layer.items()}
    return Check(name, "passed" if passed else "failed", detail, measures, layers)


POSITIONAL = (
    "Position 0 is exact and later ones are not, which points to q, k or RoPE (row order, rope_theta, scaling)."
)


def _diagnosis(by_layer: dict[str, torch.Tensor], exact_at_start: bool) -> str:
    if not by_layer:
        return POSITIONAL if exact_at_start else "It is wrong from position 0 on, so the cause is not RoPE alone."
    label = next((label for label, errors in by_layer.items() if errors.max() > LAYER_TOLERANCE), None)
    if label is None:
        return "Every layer agrees, so the fault is in the final norm or the head."
    errors = by_layer[label]
    if label == "embedding":
        cause = "Check the embedding's rows, and for an image the tower and the projector."
    elif "attention" in label and errors[0] <= LAYER_TOLERANCE / 10:
        cause = POSITIONAL
    elif label.startswith("layer 0,") and errors.max() < 0.05:
        cause = "The error is small and at every position, as from a wrong norm epsilon."
    elif "attention" in label:
        cause = "Position 0 is wrong too, which points to v, the output projection or the norm before them."
    else:
        cause = "Check the order of gate and up, the down projection, the router and the norm before them."
    return f"They first diverge at {label}. {cause}"


@dataclass
class Routing(TorchFunctionMode):
    """Records a pass's choices of experts. A later pass follows them where its own scores are all but tied."""

    choices: list[torch.Tensor] = field(default_factory=list)
    followed: int | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if self.followed is None:
            self.choices.append(result[1])
            return result
        hint = self.choices[self.followed] if self.followed < len(self.choices) else None
        self.followed += 1
        if hint is None or hint.shape != result[1].shape or hint.max() >= args[0].shape[-1]:
            return result
        last, hinted = result[0].amin(-1, True), args[0].gather(-1, hint).amin(-1, True)
        chosen = torch.where(last - hinted <= NEAR_TIE * args[0].abs().amax(-1, True), hint, result[1])
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))


def compare_runs(name: str, ours: Run, theirs: Run, inputs: Inputs, against: str, their_trace: Trace) -> Check:
    """Noise can tip a router between two experts, which looks like a fault. So a failure there is tried again."""
    check = compare(name, ours(inputs), their_trace, against)
    if check.status == "passed" or not their_trace.has_experts:
        return check
    with Routing() as routing:
        mine = ours(dict(inputs))
        routing.followed = 0
        return compare(name, mine, theirs(inputs), against)
