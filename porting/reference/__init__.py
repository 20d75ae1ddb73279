"""The kit in which a map writes its reference: the model's forward pass, as its own framework runs it.

A reference gets the source's tensors and settings, and nothing that the map's rules or tables made of them.
"""

from porting.forward import Batch
from porting.reference.layers import activation, attention, layer_norm, rms_norm, split_fused, split_heads, swiglu
from porting.reference.params import Params
from porting.reference.rope import Rope, banded_frequencies, plain_frequencies, yarn_frequencies, yarn_gain
from porting.reference.weights import Weights

__all__ = [
    "Batch",
    "Params",
    "Rope",
    "Weights",
    "activation",
    "attention",
    "banded_frequencies",
    "layer_norm",
    "plain_frequencies",
    "rms_norm",
    "split_fused",
    "split_heads",
    "swiglu",
    "yarn_frequencies",
    "yarn_gain",
]
