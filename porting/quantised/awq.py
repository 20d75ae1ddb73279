"""AWQ in its GEMM layout. It stores the transposed weight, with eight outputs in a word."""

from porting.quantised.codes import Fields
from porting.quantised.kind import Parts, Quantisation, Restored, require
from porting.quantised.scaled import Scaled
from porting.rules.files import Config

PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def check(settings: Config) -> None:
    for key in ("bits", "w_bit"):
        require(settings, key, 4)
    for key in ("version", "checkpoint_format", "format"):
        require(settings, key, "gemm")
    require(settings, "zero_point", True)
    require(settings, "pack_dtype", "int32")
    require(settings, "adapter", False)
    if settings.get("backend") == "llm-awq":
        require(settings, "backend")


def restore(parts: Parts, settings: Config) -> Restored:
    codes, zeros = (Fields.of(parts.take(ending), 4, axis=1, places=PLACES) for ending in ("qweight", "qzeros"))
    size = settings.get("group_size", settings.get("q_group_size", 128))
    weight = Scaled.of(codes, parts.take("scales"), (codes.shape[0] if size == -1 else size, 1), zeros)
    return Restored(parts.stem + "weight", weight.transpose(), "AWQ int4")


KIND = Quantisation(("awq",), r"(.+\.)qweight", restore, check)
