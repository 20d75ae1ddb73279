"""bitsandbytes: NF4 and FP4, with or without double quantisation, and LLM.int8."""

import json
import math

import torch

from porting.errors import ShapeError
from porting.quantised.codes import Bytes, LookedUp, Widened
from porting.quantised.kind import NotExact, Parts, Quantisation, Restored
from porting.quantised.scaled import KeptRow, Scaled
from porting.rules.files import Config
from porting.tensors import Constant, LazyTensor, Sum, dtype_name

MOST_STATE_BYTES = 4096


def _scales_of_blocks(parts: Parts, state: Config) -> LazyTensor:
    scales = parts.take("weight.absmax")
    if "nested_blocksize" not in state:
        return scales
    codes = LookedUp.of(scales.reshape((1, -1)), parts.take("weight.nested_quant_map"))
    spread = Scaled.of(codes, parts.take("weight.nested_absmax"), (1, state["nested_blocksize"]))
    return KeptRow.of(Sum.of(spread, Constant(spread.shape, torch.float32, float(state["nested_offset"]))))


def _four_bits(parts: Parts) -> Restored:
    """Blocks run across the rows, so the weight is scaled as one long row."""
    record = parts.take("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
    if record.nbytes > MOST_STATE_BYTES:
        raise ShapeError("its quant_state is too long")
    state = json.loads(Bytes.of(record).read().numpy().tobytes())
    codes = LookedUp.of(Bytes.of(parts.take("weight")), parts.take("weight.quant_map"), high_first=True)
    count = math.prod(state["shape"])
    if codes.numel != count + count % 2:
        raise ShapeError(f"{codes.numel} codes do not make a weight of shape {state['shape']}")
    row = Scaled.of(codes.narrow(1, 0, count), _scales_of_blocks(parts, state), (1, state["blocksize"]))
    title = f"bitsandbytes {parts.taken[0].rpartition('__')[2].upper()}"
    return Restored(parts.stem + "weight", row.reshape(state["shape"]), title)


def _eight_bits(parts: Parts, largest: LazyTensor) -> Restored:
    codes, arrangement = parts.take("weight"), parts.optional("weight_format")
    if arrangement is not None and (arrangement.numel != 1 or arrangement.read().item()):
        raise NotExact(f"{parts.stem}weight_format", "a GPU's own tiling")
    if codes.dtype != torch.int8:
        raise ShapeError(f"its codes are {dtype_name(codes.dtype)}, not int8")
    rows = Scaled.of(Widened.of(codes), largest, (1, codes.shape[-1]))
    weight = Scaled.of(rows, Constant((1, 1), torch.float32, 1 / 127), rows.shape)
    return Restored(parts.stem + "weight", weight, "bitsandbytes int8")


def restore(parts: Parts, settings: Config) -> Restored:
    largest = parts.optional("SCB")
    return _four_bits(parts) if largest is None else _eight_bits(parts, largest)


KIND = Quantisation(("bitsandbytes",), r"(.+\.)(?:SCB|weight\.absmax)", restore, needs_settings=False)
