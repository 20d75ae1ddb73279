"""Saying where two forward passes part, and what usually causes that."""

import torch

from porting.forward import Trace

LAYER_TOLERANCE = 1e-4
SMALL_ERROR = 0.05
POSITIONAL = (
    "Position 0 is exact and later ones are not, which points to q, k or RoPE (row order, rope_theta, scaling)."
)


def errors_by_layer(ours: Trace, theirs: Trace) -> dict[str, torch.Tensor]:
    """Each token's relative error, for the sublayers that both sides noted."""
    errors = {}
    for label, reference in theirs.layers.items():
        mine = ours.layers.get(label)
        if mine is not None and mine.shape == reference.shape:
            relative = (mine - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-20)
            errors[label] = relative.nan_to_num(1e30, 1e30)
    return errors


def diagnosis(by_layer: dict[str, torch.Tensor], exact_at_start: bool) -> str:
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
    elif label.startswith("layer 0,") and errors.max() < SMALL_ERROR:
        cause = "The error is small and at every position, as from a wrong norm epsilon."
    elif "attention" in label:
        cause = "Position 0 is wrong too, which points to v, the output projection or the norm before them."
    else:
        cause = "Check the order of gate and up, the down projection, the router and the norm before them."
    return f"They first diverge at {label}. {cause}"
