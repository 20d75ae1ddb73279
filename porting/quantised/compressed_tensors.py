"""compressed-tensors, as llm-compressor writes it: FP8, int8, and whole numbers that are packed into words."""

import regex
import torch

from porting.errors import ShapeError
from porting.quantised.codes import Fields, Widened
from porting.quantised.fp8 import is_fp8
from porting.quantised.kind import NotExact, Parts, Quantisation, Restored, require
from porting.quantised.scaled import Scaled
from porting.rules.files import Config
from porting.tensors import LazyTensor, Shape, dtype_name

FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
PATTERN_SECONDS = 1


def _groups(settings: Config) -> list[Config]:
    return [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]


def check(settings: Config) -> None:
    require(settings, "format", *FORMATS, "mixed-precision", "dense")
    # Early releases say "frozen" of codes too. A weight that is not in codes leaves its scale over, which is refused.
    require(settings, "quantization_status", "compressed", "frozen")
    for key in ("sparsity_config", "transform_config", "moe_sparsity_config"):
        require(settings, key)
    for group in _groups(settings):
        require(group, "format", *FORMATS, "dense")
        require(group["weights"], "strategy", "tensor", "channel", "group", "block")
        require(group["weights"], "num_bits", *((8,) if group["weights"].get("type") == "float" else (2, 4, 8)))
        require(group["weights"], "sub_block_structure")


def _closeness(target: str, module: str) -> int:
    """A name goes before a pattern, and that before a class."""
    if target.startswith("re:"):
        return 2 if regex.match(target[3:], module, timeout=PATTERN_SECONDS) else 0
    if target == module:
        return 3
    return 1 if target == ("Embedding" if "embed" in module else "Linear") else 0


def _scheme(module: str, settings: Config) -> Config:
    groups = _groups(settings)
    if len(groups) == 1:
        return groups[0]["weights"]
    closeness = [max(_closeness(target, module) for target in group["targets"]) for group in groups]
    best = [group["weights"] for group, close in zip(groups, closeness) if close and close == max(closeness)]
    if not best or any(scheme != best[0] for scheme in best):
        raise NotExact(f"the number of config_groups that fit {module}", len(best))
    return best[0]


def _tile(scheme: Config, shape: Shape) -> Shape:
    match scheme.get("strategy") or ("group" if scheme.get("group_size") else "tensor"):
        case "block":
            sides = scheme["block_structure"]
            return tuple(map(int, sides.split("x") if isinstance(sides, str) else sides))
        case "group" if scheme["group_size"] != -1:
            return 1, scheme["group_size"]
        case "tensor":
            return shape
    return 1, shape[1]


def _unpacked(words: LazyTensor, bits: int, axis: int) -> LazyTensor:
    """A field is its number plus an offset, and not a two's complement."""
    return Fields.of(words, bits, axis, offset=1 << (bits - 1))


def _packed_codes(parts: Parts, words: LazyTensor, scales: LazyTensor, scheme: Config) -> LazyTensor:
    codes, recorded = _unpacked(words, scheme["num_bits"], axis=1), parts.take("weight_shape")
    if codes.shape[1] == scales.shape[-1] * (scheme.get("group_size") or 0):
        return codes  # no padding, which spares `inspect` a request for each tensor
    inputs = int(recorded.read((1,), (1,)))
    if not 0 <= codes.shape[1] - inputs < codes.shape[1] // words.shape[1]:
        raise ShapeError(f"{codes.shape[1]} codes in a row do not fit {inputs} inputs")
    return codes.narrow(1, 0, inputs)


def _zeros(parts: Parts, scales: LazyTensor, scheme: Config) -> LazyTensor | None:
    zeros = parts.optional("weight_zero_point") if scheme.get("symmetric", True) else parts.take("weight_zero_point")
    if zeros is None:
        return None
    if zeros.dtype == torch.int32 and zeros.ndim == 2:
        return _unpacked(zeros, scheme["num_bits"], axis=0).narrow(0, 0, scales.shape[0])
    return Widened.of(zeros)


def restore(parts: Parts, settings: Config) -> Restored:
    scheme, scales = _scheme(parts.stem.rstrip("."), settings), parts.take("weight_scale")
    codes = parts.take("weight_packed", "weight")
    title = "compressed-tensors FP8" if is_fp8(codes) else f"compressed-tensors int{scheme['num_bits']}"
    if parts.taken[-1].endswith("weight_packed"):
        codes = _packed_codes(parts, codes, scales, scheme)
    elif is_fp8(codes) or codes.dtype == torch.int8:
        codes = Widened.of(codes)
    else:
        status = f"{dtype_name(codes.dtype)} (quantization_status: {settings.get('quantization_status')})"
        raise NotExact(f"the dtype of {parts.stem}weight", status)
    tile, zeros = _tile(scheme, codes.shape), _zeros(parts, scales, scheme)
    groups = parts.take("weight_g_idx") if scheme.get("actorder") in ("group", True) else parts.optional("weight_g_idx")
    if groups is None:
        return Restored(parts.stem + "weight", Scaled.of(codes, scales, tile, zeros), title)
    zeros = None if zeros is None else zeros.transpose()
    turned = Scaled.of(codes.transpose(), scales.transpose(), tile[::-1], zeros, groups)
    return Restored(parts.stem + "weight", turned.transpose(), title)


KIND = Quantisation(("compressed-tensors",), r"(.+\.)weight_scale", restore, check)
