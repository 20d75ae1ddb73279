"""GPTQ. It stores the transposed weight, with a scale and a zero point for each group of inputs."""

from porting.quantised.codes import WORD_BITS, Fields
from porting.quantised.kind import NotExact, Parts, Quantisation, Restored, require
from porting.quantised.scaled import Scaled
from porting.rules.files import Config

WIDTHS = (2, 4, 8)


def _format(settings: Config) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def check(settings: Config) -> None:
    require(settings, "bits", *WIDTHS)
    require(settings, "pack_dtype", "int32")
    for key in ("checkpoint_format", "format"):
        require(settings, key, "gptq", "gptq_v2")
    for key in ("is_marlin_format", "adapter", "rotation"):
        require(settings, key, False)


def restore(parts: Parts, settings: Config) -> Restored:
    words, zero_words, scales = (parts.take(ending) for ending in ("qweight", "qzeros", "scales"))
    groups = parts.take("g_idx") if settings.get("desc_act") else parts.optional("g_idx")
    bits = zero_words.shape[1] * WORD_BITS // words.shape[1] if settings.get("dynamic") else settings["bits"]
    if bits not in WIDTHS:
        raise NotExact(f"the bits of {parts.stem}qweight", bits)
    codes = Fields.of(words, bits, axis=0)
    # The first format took a one off each zero point, and did so on whole words.
    ones = sum(1 << shift for shift in range(0, WORD_BITS, bits)) if _format(settings) == "gptq" else 0
    zeros = Fields.of(zero_words, bits, axis=1, word_addend=ones)
    size = settings.get("group_size", 128)
    weight = Scaled.of(codes, scales, (codes.shape[0] if size == -1 else size, 1), zeros, groups)
    return Restored(parts.stem + "weight", weight.transpose(), f"GPTQ int{bits}")


KIND = Quantisation(("gptq",), r"(.+\.)qweight", restore, check)
