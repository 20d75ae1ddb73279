"""MXFP4: stacks of experts in 4-bit floats, with a power of two for every 32 inputs."""

import struct

import torch

from porting.errors import ShapeError
from porting.quantised.codes import LookedUp
from porting.quantised.fp8 import powers_of_two
from porting.quantised.kind import Parts, Quantisation, Restored
from porting.quantised.scaled import Scaled, stacked
from porting.rules.files import Config
from porting.tensors import InMemory

SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
VALUES = InMemory((16,), torch.float32, struct.pack("<16f", *SIZES, *(-size for size in SIZES)))
GROUP = 32


def restore(parts: Parts, settings: Config) -> Restored:
    blocks, exponents = parts.take("_blocks"), parts.take("_scales")
    if blocks.shape != (*exponents.shape, GROUP // 2) or blocks.ndim != 4 or exponents.dtype.itemsize != 1:
        raise ShapeError(f"blocks of shape {list(blocks.shape)} do not fit scales of shape {list(exponents.shape)}")
    experts, outputs = blocks.shape[:2]
    codes = LookedUp.of(blocks.reshape((experts * outputs, -1)), VALUES)
    rows = Scaled.of(codes, powers_of_two(exponents.reshape((experts * outputs, -1))), (1, GROUP))
    # The plain stack is [expert, in, out].
    return Restored(parts.stem, stacked([expert.transpose() for expert in rows.split([outputs] * experts)]), "MXFP4")


KIND = Quantisation(("mxfp4",), r"(.+_proj)_blocks", restore, needs_settings=False)
