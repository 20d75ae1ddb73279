"""A checkpoint: whole tensors under the source's own names, with what the source recorded."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

import torch

from porting import maps
from porting.errors import BadInput, cause_of, some
from porting.findings import Value
from porting.rope import in_old_spelling
from porting.rules import Dialect, Facts
from porting.sources.base import RawCheckpoint, Tensors
from porting.storage import first_with
from porting.tensors import dtype_name

LIVE_MODULE = ("plain", "deepspeed", "fsdp")
"""These frameworks save a torch module's tensors as they are, so transformers' names mean transformers' layouts."""
QUANTISED = {
    "GPTQ or AWQ": r"qweight|qzeros|g_idx",
    "bitsandbytes int8 or 4-bit": r"SCB|absmax|quant_map|bitsandbytes__\w+",
    "FP8 or int8 with scales": r"weight_scale(_inv|_2)?|weight_packed|quant_weight|scale_inv",
    "MXFP4": r"\w+_proj_(blocks|scales)",
}
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")


@dataclass(frozen=True)
class Given:
    """What the user says about a source."""

    config: dict[str, Any] | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    dialect: Dialect | None = None
    drop: Sequence[str] = ()


@dataclass(frozen=True)
class Checkpoint:
    label: str
    raw: RawCheckpoint
    tensors: Tensors
    given: Given
    config: dict[str, Any] | None
    """The config.json that lies with it."""
    recorded: dict[str, Any] | None
    dropped: dict[str, str]
    dialect: Dialect | None = None
    round_to: Mapping[str, torch.dtype] = field(default_factory=dict)
    """Overlays give float32, and name here the dtype that the result is stored in."""
    changed_by: Mapping[str, str] = field(default_factory=dict)

    def settings_for(self, dialect: Dialect) -> dict[str, Any] | None:
        own = [config for config in (self.given.config, self.config) if config and dialect.own_config(config)]
        return {**(self.recorded or {}), **own[0]} if own else self.recorded

    def origin_of(self, *names: str) -> str:
        return f"{some(names, 2)} {self.changed_by.get(names[0], '')}".strip()

    def recognised(self) -> Checkpoint:
        shapes = {without_wrappers(name): tensor.shape for name, tensor in self.tensors.items()}
        fitting = (
            dialect
            for dialect in maps.installed()
            if dialect.recognises(Facts({}, shapes, self.settings_for(dialect), framework=self.raw.framework))
        )
        return replace(self, dialect=self.given.dialect or next(fitting, None))

    def stated(self) -> dict[str, Value]:
        """The values in transformers' terms that go before a dialect's own, the strongest last."""
        dialect = self.dialect
        assert dialect
        configs: list[tuple[Any, dict[str, Any]]] = []
        if self.config and (self.raw.framework in LIVE_MODULE or self.recorded is None):
            other = isinstance(dialect.architecture, str) and self.config.get("architectures") != [dialect.architecture]
            configs += [] if other else [("read", self.config)]
        if self.given.config and not self.raw.took_config:
            configs.append(("given", self.given.config))
        values = {
            key: Value(value, origin, "--config" if origin == "given" else "config.json")
            for origin, config in configs
            if not dialect.own_config(config)
            for key, value in in_old_spelling(config, self.given.set).items()
        }
        values |= {key: Value(value, "given", "--set") for key, value in in_old_spelling(self.given.set).items()}
        if (named := values.pop("architectures", None)) and named.value:
            values["architecture"] = replace(
                named, value=named.value[0] if isinstance(named.value, list) else named.value
            )
        return values

    def facts(self, settled: Mapping[str, Value] | None = None, vocabulary: Mapping[str, int] | None = None) -> Facts:
        assert self.dialect
        return Facts(
            self.dialect.table,
            {without_wrappers(name): tensor.shape for name, tensor in self.tensors.items()},
            self.settings_for(self.dialect),
            {**(settled or {}), **self.stated()},
            self.raw.framework,
            vocabulary or {},
            dtypes={without_wrappers(name): dtype_name(tensor.dtype) for name, tensor in self.tensors.items()},
            config=self.config or {},
            text=self._side_file_text,
        )

    def _side_file_text(self, name: str) -> str:
        folder = first_with(self.raw.side_folders, name)
        return folder.text(folder.confined(name)) if folder else ""


def without_wrappers(name: str) -> str:
    return WRAPPERS.sub("", name)


def join_ranks(label: str, raw: RawCheckpoint, given: Given) -> Checkpoint:
    held = dict.fromkeys(name for rank in raw.ranks for name in rank.tensors)
    unwanted = {name for name in (*held, *raw.unsaved) if any(fnmatchcase(name, glob) for glob in given.drop)}
    one_of_each = {name: t for rank in reversed(raw.ranks) for name, t in rank.tensors.items()}
    folder = first_with(raw.side_folders, "config.json")
    checkpoint = Checkpoint(
        label,
        raw,
        {name: one_of_each[name] for name in held if name not in unwanted},
        given,
        folder.settings("config.json") if folder else None,
        raw.settings,
        raw.dropped | dict.fromkeys(sorted(unwanted), "--drop"),
    )
    _refuse_quantised(checkpoint)
    checkpoint = checkpoint.recognised()
    if checkpoint.dialect is None:
        if len(raw.ranks) > 1:
            raise BadInput(f"{label}: no map says how its {len(raw.ranks)} ranks are joined. Give one with --map.")
        return checkpoint
    facts = checkpoint.facts()
    _check_rank_count(checkpoint, facts)
    return replace(checkpoint, tensors=_joined(checkpoint, facts)) if len(raw.ranks) > 1 else checkpoint


def _refuse_quantised(checkpoint: Checkpoint) -> None:
    for name, tensor in checkpoint.tensors.items():
        kind = next((kind for kind, ending in QUANTISED.items() if re.fullmatch(ending, name.rpartition(".")[2])), None)
        is_matrix = name.endswith("weight") and tensor.ndim > 1
        if not kind and (tensor.dtype.itemsize == 1 if tensor.dtype.is_floating_point else is_matrix):
            kind = "FP8" if tensor.dtype.is_floating_point else dtype_name(tensor.dtype)
        if kind:
            raise BadInput(
                f"{checkpoint.label}: it is quantised ({kind}; see {name}), and a cast would give a wrong model. "
                "Port the unquantised weights, or dequantise with the tool that made these."
            )


def _check_rank_count(checkpoint: Checkpoint, facts: Facts) -> None:
    """A lost last rank leaves no gap in the numbers, but one rank's shapes tell how many there were."""
    assert checkpoint.dialect
    raw, count = checkpoint.raw, checkpoint.dialect.rank_count
    try:
        expected = count(facts) if count else None
    except (BadInput, ArithmeticError, LookupError, TypeError):
        return  # the join or the plan names the fact that is lacking
    if expected and expected > len(raw.ranks):
        missing = some(map(raw.rank_file, range(len(raw.ranks), min(expected, 4096))))
        raise BadInput(
            f"{checkpoint.label}: its shapes are those of {expected} ranks, and it has {len(raw.ranks)}. "
            f"Missing: {missing}. Copy the files of all ranks into place."
        )


def _joined(checkpoint: Checkpoint, facts: Facts) -> Tensors:
    assert checkpoint.dialect
    ranks, tensors = checkpoint.raw.ranks, {}
    problems: dict[str, None] = {}
    unknown = []
    for name in checkpoint.tensors:
        pieces = [(f"{name} of {rank.label}", rank.tensors[name]) for rank in ranks if name in rank.tensors]
        try:
            if not (matched := checkpoint.dialect.rule_for(without_wrappers(name), facts)):
                unknown.append(name)
            elif len(pieces) < len(ranks) and not matched[0].ranks.some_ranks:
                raise ValueError(f"{some(rank.label for rank in ranks if name not in rank.tensors)} lacks it")
            else:
                tensors[name] = matched[0].ranks.joined(pieces, facts)
        except BadInput as error:
            problems |= dict.fromkeys(error.problems)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            if len(problems) < 8:
                problems[
                    f"{checkpoint.label}: {name} cannot be joined: {cause_of(error)}. Use the files of one save."
                ] = None
    problems |= {f"{checkpoint.label}: {choice.ask(key)}": None for key, choice in facts.open.items()}
    if unknown:
        problems[
            f"{checkpoint.label}: the map {checkpoint.dialect.name} does not know how these are spread over the ranks: "
            f"{some(unknown, 20)}. Leave them out with --drop if the model does not need them, or give a --map."
        ] = None
    if problems:
        raise BadInput(*problems)
    return tensors
