"""Accounting for every tensor: each of the source's is used or dropped, and each of the model's is filled."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from porting.checkpoint import Checkpoint
from porting.errors import some
from porting.modeling.meta_model import MetaModel
from porting.modeling.relatives import label_count, left_from_pretraining, relatives
from porting.modeling.symbolic import Symbolic
from porting.plan.plan import Planned, usual_dtype
from porting.plan.renaming import Renamed
from porting.rules import Facts
from porting.rules.names import compiled, folded
from porting.tensors import LazyTensor

MOST_HEAD_TENSORS = 16


@dataclass(frozen=True)
class Placement:
    tensors: Mapping[str, Planned] = field(default_factory=dict)
    dropped: Mapping[str, str] = field(default_factory=dict)
    doubtful_ties: Mapping[str, str] = field(default_factory=dict)
    """Aliases that the source also stores. Their values decide whether they are tied."""
    unused: Mapping[str, LazyTensor] = field(default_factory=dict)
    unfilled: Mapping[str, LazyTensor] = field(default_factory=dict)
    prefix: str = ""
    notes: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()


def by_layer(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Names and shapes, with the layers and experts of one kind on one line."""
    counts: Counter[str] = Counter()
    example = {}
    for name, tensor in tensors.items():
        kind = f"{folded(name)} {list(tensor.shape)}"
        counts[kind] += 1
        example[kind] = f"{name} {list(tensor.shape)}"
    return [f"{kind} x{count}" if count > 1 else example[kind] for kind, count in counts.items()]


def _lies_as_on_disk(name: str, tensor: Symbolic, model: MetaModel) -> bool:
    """A few tensors have one name in memory and on disk, and two layouts. Any other misfit is reported later."""
    if name not in model.disk:
        return False
    has_shape_in_memory = name in model.memory and tensor.shape == model.memory[name].shape
    return tensor.lazy.shape == model.disk[name].shape or not has_shape_in_memory


class Placer:
    """Puts each tensor under its name on disk, and keeps account of what is left on both sides."""

    def __init__(self, checkpoint: Checkpoint, renamed: Renamed, dtype: torch.dtype | None) -> None:
        self.checkpoint = checkpoint
        self.renamed = renamed
        self.dtype = dtype
        self.tensors: dict[str, Planned] = {}
        self.dropped = {**checkpoint.dropped, **renamed.dropped}
        self.trained_but_dropped = renamed.trained_but_dropped
        self.doubtful_ties: dict[str, str] = {}
        self.unused = dict(renamed.unused)
        self.unfilled: dict[str, LazyTensor] = {}
        self.misfits: dict[str, str] = {}
        self.left_to_transformers: list[str] = []
        self.advice = ""
        """The options that would give the unused tensors a place, if any are known."""

    def place(self, model: MetaModel, facts: Facts | None) -> None:
        placed, left_over = self._under_disk_names(model)
        for name in left_over:
            self._account_for_left_over(name, model)
        if self.checkpoint.dialect is None:
            self._ask_relatives(model, [name for name in left_over if self._source_of(name) in self.unused])
        self._sort_out_ties(placed, model)
        for name, expected in model.disk.items():
            if name in placed:
                self._plan(name, placed[name], expected)
            elif self.checkpoint.dialect is None and name not in model.ties and model.may_lack(name):
                self.left_to_transformers.append(name)
            elif name not in model.ties:
                self.unfilled[name] = expected
        if facts:
            self._fill(facts)
        self.tensors = {name: self.tensors[name] for name in model.disk if name in self.tensors}

    def _under_disk_names(self, model: MetaModel) -> tuple[dict[str, Symbolic], list[str]]:
        """Any other name may be one in memory, or an old one. Loading and saving it shows."""
        renamed = self.renamed.tensors
        placed = {name: tensor for name, tensor in renamed.items() if _lies_as_on_disk(name, tensor, model)}
        others = {name: tensor.lazy for name, tensor in renamed.items() if name not in placed}
        loaded = {
            name: tensor
            for name, tensor in model.to_memory(others).items()
            if name in model.memory and tensor.shape == model.memory[name].shape
        }
        for name, tensor in model.to_disk(loaded).items():
            if name in placed:
                continue
            sources = tuple(source for used in tensor.sources for source in renamed[used].sources)
            placed[name] = Symbolic(tensor.lazy, sources)
            for used in tensor.sources:
                others.pop(used, None)
        return placed, list(others)

    def _source_of(self, name: str) -> str:
        return self.renamed.tensors[name].sources[0]

    def _ask_relatives(self, model: MetaModel, unused: list[str]) -> None:
        for name, reason in left_from_pretraining(model, unused).items():
            self.dropped[self._source_of(name)] = reason
            self.trained_but_dropped += 1
            del self.unused[self._source_of(name)]
        shapes = {
            name: self.renamed.tensors[name].lazy.shape for name in unused if self._source_of(name) in self.unused
        }
        ways = []
        for relative in relatives(model) if 0 < len(shapes) <= MOST_HEAD_TENSORS else ():
            if all(map(relative.has_place_for, shapes)):
                labels = label_count(relative, shapes)
                ways.append(f"--set architectures={relative.name}" + (f" --set num_labels={labels}" if labels else ""))
        self.advice = " or ".join(ways)

    def _account_for_left_over(self, name: str, model: MetaModel) -> None:
        source = self._source_of(name)
        if model.computes(name):
            self.dropped[source] = "computed from the config"
        elif self.checkpoint.dialect is None and model.ignores(name):
            self.dropped[source] = f"{model.name} ignores it"
            self.trained_but_dropped += 1
        elif self._is_idle_bias(source):
            self.dropped[source] = "a bias of zeros, which the quantiser added"
        else:
            self.unused[source] = self.checkpoint.tensors[source]

    def _is_idle_bias(self, source: str) -> bool:
        """Early GPTQ tools gave every layer one."""
        is_of_quantised = source.removesuffix("bias") + "weight" in self.checkpoint.raw.dequantised
        return is_of_quantised and not self.checkpoint.tensors[source].read().any()

    def _sort_out_ties(self, placed: dict[str, Symbolic], model: MetaModel) -> None:
        for alias, owner in model.ties.items():
            if alias not in placed:
                continue
            if owner not in placed:
                placed[owner] = placed.pop(alias)
            elif placed[alias].lazy.digest == placed[owner].lazy.digest:
                self.dropped[placed.pop(alias).sources[0]] = f"tied to {owner}"
            else:
                self.doubtful_ties[alias] = owner

    def _plan(self, name: str, tensor: Symbolic, expected: LazyTensor) -> None:
        source = tensor.sources[0]
        overlay_dtype = self.checkpoint.round_to.get(source)
        stored = overlay_dtype or tensor.dtype
        if self.dtype and stored.is_floating_point:
            stored = expected.dtype if expected.dtype.is_floating_point else self.dtype
        origin = self.checkpoint.origin_of(*tensor.sources)
        self.tensors[name] = Planned(tensor.lazy, stored, origin, overlay_dtype, tensor.sources)
        if tensor.lazy.shape != expected.shape:
            misfit = f"{source} gives {list(tensor.shape)} where {name} needs {list(expected.shape)}"
            self.misfits.setdefault(folded(name), misfit)

    def _fill(self, facts: Facts) -> None:
        assert self.checkpoint.dialect
        usual = usual_dtype(self.tensors.values())
        for fill in self.checkpoint.dialect.fills:
            names = [name for name in self.unfilled if compiled(fill.target).fullmatch(name)]
            if not (names and facts.run(f"decided whether to fill {fill.target}", fill.when, facts)):
                continue
            for name in names:
                expected = self.unfilled.pop(name)
                stored = expected.dtype if self.dtype else usual
                self.tensors[name] = Planned(fill.make(expected.shape, stored), stored, fill.reason)

    def _problems(self, model_name: str) -> list[str]:
        label = self.checkpoint.label
        problems = list(self.renamed.problems)
        if self.misfits:
            problems.append(
                f"The config does not fit the weights: {some(self.misfits.values(), 4)}. Check --config and --set."
            )
        if self.unused:
            advice = (
                f"They are the head of another class: pass {self.advice}"
                if self.advice
                else "Check --config, or write a --map"
            )
            problems.append(
                f"{label}: {model_name} has no place for {some(by_layer(self.unused), 8)}. {advice}. "
                "To leave them out instead, use --drop GLOB."
            )
        if self.unfilled:
            problem = f"{label}: {model_name} needs {some(by_layer(self.unfilled), 8)}, which the source lacks."
            if self.checkpoint.raw.unsaved:
                problem += " The checkpoint names parameters whose values it did not save."
            problems.append(f"{problem} Check that the checkpoint is whole and that the config is its own.")
        return problems

    def _notes(self) -> list[str]:
        notes = []
        if self.renamed.prefix:
            notes.append(f"The prefix {self.renamed.prefix!r} was removed from the tensors' names.")
        if count := self.trained_but_dropped:
            notes.append(
                f"{count} tensors that transformers does not run were left out; `port-model merge` keeps them."
            )
        if names := self.left_to_transformers:
            notes.append(
                f"The source lacks {some(names)}, which its class allows. transformers fills that in as it loads."
            )
        return notes

    def result(self, model_name: str) -> Placement:
        return Placement(
            self.tensors,
            self.dropped,
            self.doubtful_ties,
            self.unused,
            self.unfilled,
            self.renamed.prefix,
            tuple(self._notes()),
            tuple(self._problems(model_name)),
        )
