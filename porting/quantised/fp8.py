"""FP8 with a scale for each tile, each row or the whole tensor."""

import torch

from porting.quantised.codes import Bytes, LookedUp, Widened
from porting.quantised.kind import NotExact, Parts, Quantisation, Restored
from porting.quantised.scaled import Scaled, stacked
from porting.rules.files import Config
from porting.tensors import InMemory, LazyTensor, dtype_name

USUAL_TILE = (128, 128)
SCALES = ("weight_scale_inv", "weight_scale", "scale")
"""All are factors, whatever their names say."""


def is_fp8(tensor: LazyTensor) -> bool:
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1


def powers_of_two(exponents: LazyTensor) -> LazyTensor:
    """Each byte stands for 2^(byte - 127)."""
    table = Widened.of(InMemory((256,), torch.float8_e8m0fnu, bytes(range(256))))
    return LookedUp.of(Bytes.of(exponents), table).reshape(exponents.shape)


def _matrix(codes: LazyTensor, scales: LazyTensor, settings: Config) -> LazyTensor:
    """The ratio of the shapes does not give a tile's size, since the last one may be short."""
    tile = settings.get("weight_block_size")
    if scales.numel == 1 and not tile:
        tile = codes.shape
    elif scales.shape in ((codes.shape[0],), (codes.shape[0], 1)) and not tile:
        tile = (1, codes.shape[1])
    return Scaled.of(Widened.of(codes), scales, tile or USUAL_TILE)


def restore(parts: Parts, settings: Config) -> Restored | None:
    is_stack = not parts.stem.endswith(".")  # fused experts have no `.weight`
    codes = parts.optional("" if is_stack else "weight")
    if codes is None or (codes.dtype.is_floating_point and not is_fp8(codes)):
        return None
    if not is_fp8(codes):
        raise NotExact(f"the dtype of {parts.taken[0]}", dtype_name(codes.dtype))
    scales = parts.take("_scale_inv") if is_stack else parts.take(*SCALES)
    if scales.dtype == torch.uint8:
        scales = powers_of_two(scales)
    if codes.ndim != 3:
        return Restored(parts.taken[0], _matrix(codes, scales, settings), "FP8")
    if scales.shape[:1] != codes.shape[:1]:
        raise NotExact(f"the shape of {parts.taken[1]}", list(scales.shape))
    experts = [_matrix(codes.select(n), scales.select(n), settings) for n in range(codes.shape[0])]
    return Restored(parts.taken[0], stacked(experts), "FP8")


KIND = Quantisation(("fp8", "fbgemm_fp8"), r"(.+\.(?=weight$)|.+_proj$)(?:weight)?", restore)
