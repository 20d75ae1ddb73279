"""From a source's names to transformers': by a map's rules, or by removing a wrapper's prefix."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from porting.checkpoint import Checkpoint, without_wrappers
from porting.errors import BadInput, MapError, ShapeError
from porting.modeling.meta_model import MetaModel
from porting.modeling.symbolic import Symbolic
from porting.rules import Beside, Dialect, Drop, Facts
from porting.rules.names import folded
from porting.tensors import LazyTensor, join

WRAPPER_DEPTH = 5


@dataclass
class Renamed:
    tensors: dict[str, Symbolic] = field(default_factory=dict)
    """Under transformers' names, each with the source's names that it comes from."""
    unused: dict[str, LazyTensor] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    parts: dict[str, dict[Beside, Symbolic]] = field(default_factory=dict)
    """Of the targets that several rules give."""
    trained_but_dropped: int = 0
    prefix: str = ""
    problems: list[str] = field(default_factory=list)


def best_prefix(names: Collection[str], model: MetaModel) -> tuple[str, int]:
    """The prefix of a wrapper module, such as Lightning's `model.`, and how many names fit without it."""
    expected = {*model.disk, *model.memory}
    inner = model.module.base_model_prefix + "."
    fitting: Counter[str] = Counter({"": 0})
    for name in names:
        parts = name.split(".")
        for depth in range(min(WRAPPER_DEPTH, len(parts))):
            rest = ".".join(parts[depth:])
            if rest in expected or inner + rest in expected:
                fitting[name.removesuffix(rest)] += 1
    prefix = max(fitting, key=lambda prefix: (fitting[prefix], -len(prefix)))
    return prefix, fitting[prefix]


def without_prefix(checkpoint: Checkpoint, prefix: str) -> Renamed:
    renamed = Renamed(prefix=prefix)
    for name, tensor in checkpoint.tensors.items():
        bare = without_wrappers(name)
        short = bare.removeprefix(prefix)
        if bare.startswith(prefix) and short not in renamed.tensors:
            renamed.tensors[short] = Symbolic(tensor, (name,))
        else:
            renamed.unused[name] = tensor
    return renamed


def by_rules(checkpoint: Checkpoint, dialect: Dialect, facts: Facts) -> Renamed:
    renamed = Renamed()
    problems: dict[str, str] = {}  # one for each kind of tensor, not one for each layer
    for name, tensor in checkpoint.tensors.items():
        try:
            _apply_rule(renamed, name, tensor, dialect, facts)
        except MapError:
            raise
        except BadInput as error:
            problems[str(error)] = str(error)
        except ShapeError as error:
            problems.setdefault(folded(name), f"{name} {list(tensor.shape)} does not fit its rule: {error}.")
    for target, parts in renamed.parts.items():
        try:
            renamed.tensors[target] = _side_by_side(parts)
        except ShapeError as error:
            problems.setdefault(folded(target), f"The parts of {target} do not fit together: {error}.")
    renamed.problems = list(problems.values())
    return renamed


def _side_by_side(parts: dict[Beside, Symbolic]) -> Symbolic:
    places = sorted(parts, key=lambda beside: beside.place)
    sources = tuple(name for place in places for name in parts[place].sources)
    return Symbolic(join([parts[place].lazy for place in places], places[0].axis), sources)


def _apply_rule(renamed: Renamed, name: str, tensor: LazyTensor, dialect: Dialect, facts: Facts) -> None:
    matched = dialect.rule_for(without_wrappers(name), facts)
    if matched is None:
        renamed.unused[name] = tensor
        return
    rule, found = matched
    if isinstance(rule, Drop):
        renamed.dropped[name] = rule.reason
        if rule.trained:
            renamed.trained_but_dropped += 1
        return
    for target, part in rule.apply(found, tensor, facts).items():
        if target in renamed.tensors:
            raise ShapeError(f"{renamed.tensors[target].sources[0]} already gives {target}")
        if rule.beside:
            renamed.parts.setdefault(target, {})[rule.beside] = Symbolic(part, (name,))
        else:
            renamed.tensors[target] = Symbolic(part, (name,))
