"""Putting each weight in the place of its codes and scales. Whatever is left over stops the run."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache

import regex
import torch

from porting.discovery import offered_as
from porting.errors import MALFORMED, BadInput, cause_of, counted, shortened, some
from porting.quantised.kind import NotExact, Parts, Quantisation
from porting.rules.files import Config
from porting.sources.base import Rank, RawCheckpoint, Tensors
from porting.tensors import LazyTensor, dtype_name

PART = re.compile(
    r"qweight|qzeros|g_idx|SCB|(nested_)?(absmax|quant_map)|bitsandbytes__\w+|W_q|quant_weight|(\w+_)?scale_inv"
    r"|weight_(scale(_2)?|global_scale|packed|zero_point|g_idx)|\w+_proj_(blocks|scales)"
)
"""The last word in the name of a tensor that is no weight by itself."""
OF_ACTIVATIONS = re.compile(r"(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub")
STORE_CODES = ("aqlm", "auto-round", "eetq", "higgs", "hqq", "quanto", "spqr", "torchao", "vptq")
"""Not read. But plain weights under these names are plain, unlike those of a method that rounds as it runs."""
INSTEAD = "Port the unquantised weights, or dequantise with the tool that made these."


@cache
def _kinds() -> list[Quantisation]:
    return offered_as("KIND", "porting.quantised")


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _is_part(name: str, tensor: LazyTensor) -> bool:
    if PART.fullmatch(_last_word(name)):
        return True
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize == 1
    return name.endswith("weight") and tensor.ndim > 1


@dataclass
class _Dequantiser:
    label: str
    settings: Config
    is_dropped: Callable[[str], bool]
    titles: dict[str, str] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.method = shortened(self.settings.get("quant_method", ""), 40).lower()
        self.kind = next((kind for kind in _kinds() if self.method in kind.methods), None)

    @contextmanager
    def _about(self, subject: str) -> Iterator[None]:
        try:
            yield
        except NotExact as error:
            raise BadInput(f"{self.label}: it is quantised with {error}, which is not handled. {INSTEAD}") from error
        except (*MALFORMED, TimeoutError, regex.error) as error:
            raise BadInput(
                f"{self.label}: {subject} cannot be dequantised: {cause_of(error)}. "
                "Check that the checkpoint is whole and that the config is its own."
            ) from error

    def _restore(self, kind: Quantisation, tensors: Tensors) -> Tensors:
        """Each weight takes the place of its first part, which keeps the order of the names."""
        made: dict[str, Tensors] = {}
        for found in filter(None, map(re.compile(kind.sign).fullmatch, tensors)):
            if self.is_dropped(found[0]) or found[0] in made:
                continue
            parts = Parts(found[1], tensors)
            with self._about(parts.stem.rstrip(".")):
                restored = kind.restore(parts, self.settings)
            if restored is None:
                continue
            if restored.name in tensors and restored.name not in parts.taken:
                raise BadInput(f"{self.label}: it holds {restored.name}, and codes for it. Leave one out with --drop.")
            made |= {name: {} for name in parts.taken} | {found[0]: {restored.name: restored.tensor}}
            self.titles[restored.name] = restored.title
        return {new: tensor for name, own in tensors.items() for new, tensor in made.get(name, {name: own}).items()}

    def _refuse_left_over(self, tensors: Tensors) -> None:
        left = [name for name, tensor in tensors.items() if _is_part(name, tensor) and not self.is_dropped(name)]
        if not left:
            return
        listed = some((f"{name} ({dtype_name(tensors[name].dtype)})" for name in left), 3)
        if self.kind:
            raise BadInput(
                f"{self.label}: it is quantised by {self.method}, and these are codes without their scale, or scales "
                f"without their codes: {listed}. Check that the checkpoint is whole and that the config is its own."
            )
        if self.method:
            raise BadInput(f"{self.label}: it is quantised by {self.method}, which is not handled. {INSTEAD}")
        raise BadInput(
            f"{self.label}: it is quantised (see {listed}), and no config says how, so a cast would give a wrong "
            "model. Give the config.json that has its quantization_config with --config."
        )

    def of_rank(self, rank: Rank) -> Rank:
        tensors = rank.tensors
        if self.kind and any(_is_part(*item) for item in tensors.items()):
            with self._about("its quantization_config"):
                self.kind.check(self.settings)
            tensors = self._restore(self.kind, tensors)
        for kind in () if self.method else _kinds():
            tensors = tensors if kind.needs_settings else self._restore(kind, tensors)
        for name in tensors if self.kind else ():
            if OF_ACTIVATIONS.fullmatch(_last_word(name)):
                self.dropped[name] = "it quantises activations, which a plain model does not"
        tensors = {name: tensor for name, tensor in tensors.items() if name not in self.dropped}
        self._refuse_left_over(tensors)
        return Rank(rank.label, tensors)

    def note_on_plain_weights(self) -> str:
        if not (self.kind or self.method in STORE_CODES):
            raise BadInput(
                f"{self.label}: its config says that it is quantised by {self.method}, which is not handled and may "
                "change plain weights as it runs. If they are the model, remove quantization_config from the config."
            )
        with self._about("its quantization_config"):
            if self.settings.get("transform_config"):  # the weights are rotated, and the activations with them
                raise NotExact("transform_config", self.settings["transform_config"])
        return f"The config says that it is quantised by {self.method}, but its weights are plain. That was left out."


def dequantised(label: str, raw: RawCheckpoint, settings: Config, is_dropped: Callable[[str], bool]) -> RawCheckpoint:
    """Rank by rank, since a rank's scales belong to its own codes. `settings` is the quantization_config."""
    dequantiser = _Dequantiser(label, settings, is_dropped)
    ranks = [dequantiser.of_rank(rank) for rank in raw.ranks]
    titles = raw.dequantised | dequantiser.titles
    raw = replace(raw, ranks=ranks, dequantised=titles, dropped=raw.dropped | dequantiser.dropped)
    if not titles:
        return replace(raw, notes=[*raw.notes, dequantiser.note_on_plain_weights()]) if settings else raw
    kinds = ", ".join(title for title, _ in Counter(titles.values()).most_common())
    note = f"{counted(len(titles), 'tensor')} were dequantised from {kinds}. The original precision does not come back."
    return replace(raw, description=f"{raw.description}, dequantised from {kinds}", notes=[*raw.notes, note])


def rounding_dtype(raw: RawCheckpoint, config: Config) -> torch.dtype:
    """For dequantised tensors, without --dtype: the config's, or else that of the 16-bit matrices beside them."""
    stated = config.get("dtype") or config.get("torch_dtype")
    if stated in ("float32", "float16", "bfloat16"):
        return getattr(torch, stated)
    beside = {tensor.dtype for tensor in raw.ranks[0].tensors.values() if tensor.ndim > 1}
    return torch.float16 if torch.float16 in beside and torch.bfloat16 not in beside else torch.bfloat16
