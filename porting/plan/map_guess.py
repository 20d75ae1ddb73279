"""A first map for a model that has none, guessed from names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import combinations

from porting.checkpoint import without_wrappers
from porting.errors import BadInput, some
from porting.plan.draft import Draft
from porting.rules.names import LETTERS
from porting.tensors import LazyTensor, Shape

Leaves = dict[str, Shape]
"""A module's tensors, by the ends of their names, such as `.weight`."""
LEAF = re.compile(r"(.*?)(\.(?:weight|bias|gamma|beta|running_mean|running_var|num_batches_tracked)|)", re.DOTALL)
NUMBER = re.compile(r"(0|[1-9]\d{0,5})(?![^.])")
MOST_NUMBERS = 5
HAS_HIDDEN_ORDER = re.compile(r"q_proj|k_proj|query|key|qkv|c_attn|gate_up")


@dataclass(frozen=True, eq=False)
class Family:
    """Modules whose names differ only in some numbers."""

    texts: tuple[str, ...]
    """The parts of the name around those numbers."""
    members: Mapping[tuple[int, ...], str]
    modules: Mapping[str, Leaves]

    @cached_property
    def first_numbers(self) -> tuple[int, ...]:
        return tuple(min(numbers) for numbers in zip(*self.members))

    @cached_property
    def outline(self) -> frozenset[object]:
        """Equal for two families that pair off, whatever their first numbers and whichever way their matrices lie."""
        outline = set()
        for numbers, name in self.members.items():
            from_zero = tuple(number - first for number, first in zip(numbers, self.first_numbers))
            shapes = [tuple(sorted(shape)) if len(shape) == 2 else shape for shape in self.modules[name].values()]
            outline.add((from_zero, tuple(sorted(filter(None, shapes)))))
        return frozenset(outline)

    @property
    def leaves(self) -> Leaves:
        return self.modules[self.members[min(self.members)]]

    @property
    def main_shapes(self) -> list[Shape]:
        return [max(self.modules[self.members[numbers]].values(), key=len) for numbers in sorted(self.members)]

    def pattern(self, source: Family | None = None) -> str:
        """With a `source`, as the target of its rule."""
        pattern = self.texts[0]
        for at, text in enumerate(self.texts[1:]):
            shift = self.first_numbers[at] - source.first_numbers[at] if source else 0
            pattern += f"{{{LETTERS[at]}{shift:+}}}" if shift else f"{{{LETTERS[at]}}}"
            pattern += text
        return pattern


def _modules(tensors: Mapping[str, LazyTensor]) -> dict[str, Leaves]:
    modules: dict[str, Leaves] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = LEAF.fullmatch(without_wrappers(name))
        assert found
        modules[found[1]][found[2]] = tensor.shape
    return modules


def _foldings(name: str) -> Iterator[tuple[tuple[str, ...], tuple[int, ...]]]:
    """Each way to leave some of a name's numbers open: the texts around them, and the numbers."""
    numbers = list(NUMBER.finditer(name))[:MOST_NUMBERS]
    for count in range(len(numbers) + 1):
        for chosen in combinations(numbers, count):
            starts = [0, *(number.end() for number in chosen)]
            stops = [*(number.start() for number in chosen), len(name)]
            yield tuple(name[start:stop] for start, stop in zip(starts, stops)), tuple(int(n[0]) for n in chosen)


def _families(modules: Mapping[str, Leaves]) -> list[Family]:
    """A module is in several. A number that is the same in all members stays as it is."""
    members: dict[tuple[str, ...], dict[tuple[int, ...], str]] = defaultdict(dict)
    for name in modules:
        for texts, numbers in _foldings(name):
            members[texts][numbers] = name
    return [
        Family(texts, held, modules)
        for texts, held in members.items()
        if all(len(set(numbers)) > 1 for numbers in zip(*held))
    ]


@dataclass(frozen=True)
class Pairing:
    source: Family
    target: Family
    rivals: list[str]


def _is_free(family: Family, taken: set[str]) -> bool:
    return taken.isdisjoint(family.members.values())


def _pairings(sources: list[Family], targets: list[Family]) -> list[Pairing]:
    """The largest families pair off first, and among equals those that are spelled most alike."""
    by_outline: dict[frozenset[object], tuple[list[Family], list[Family]]] = defaultdict(lambda: ([], []))
    for side, families in enumerate((sources, targets)):
        for family in families:
            by_outline[family.outline][side].append(family)
    pairings = []
    taken_sources: set[str] = set()
    taken_targets: set[str] = set()
    for outline in sorted(by_outline, key=len, reverse=True):
        ours = [family for family in by_outline[outline][0] if _is_free(family, taken_sources)]
        theirs = [family for family in by_outline[outline][1] if _is_free(family, taken_targets)]
        pairs = [(source, target) for source in ours for target in theirs]
        pairs.sort(key=lambda pair: -SequenceMatcher(None, pair[0].pattern(), pair[1].pattern()).ratio())
        for source, target in pairs:
            if _is_free(source, taken_sources) and _is_free(target, taken_targets):
                rivals = [other.pattern() for other in (*theirs, *ours) if other not in (source, target)]
                pairings.append(Pairing(source, target, rivals))
                taken_sources.update(source.members.values())
                taken_targets.update(target.members.values())
    return pairings


def _doubts(pairing: Pairing) -> list[str]:
    source, target = pairing.source, pairing.target
    doubts = []
    if pairing.rivals and source.pattern() != target.pattern():
        doubts.append(f"{some(pairing.rivals, 3)} would fit too")
    if all(len(shape) == 2 and shape[0] == shape[1] for shape in source.main_shapes):
        doubts.append("it is square, so it may be transposed")
    if HAS_HIDDEN_ORDER.search(target.pattern()):
        doubts.append("shapes do not show the order of its rows (RoPE, fused parts)")
    return doubts


def _endings(ours: Leaves, theirs: Leaves) -> list[tuple[str, str]]:
    """What follows the module's name in each rule. One rule serves `.weight` and `.bias`."""
    if ours.keys() <= theirs.keys():
        return [("", "")] if ours.keys() <= {"", ".weight", ".bias"} else [(".{part}", ".{part}")]
    usual = {".gamma": ".weight", ".beta": ".bias", "": ".weight", ".weight": ""}
    return [(leaf, leaf if leaf in theirs else usual.get(leaf, leaf)) for leaf in ours]


def _rules(pairing: Pairing) -> Iterator[str]:
    source, target = pairing.source, pairing.target
    options = []
    if source.main_shapes != target.main_shapes:
        options.append("layout=Transposed()")
    if doubts := _doubts(pairing):
        options.append(f"doubt={'; '.join(doubts)!r}")
    for ours, theirs in _endings(source.leaves, target.leaves):
        names = [repr(source.pattern() + ours), repr(target.pattern(source) + theirs)]
        yield f"Rule({', '.join(names + options)}),"


def _left_over(modules: Mapping[str, Leaves], paired: list[Family]) -> Iterator[Family]:
    """Each module that has no partner, once, in the largest family whose members have one shape."""
    taken = {name for family in paired for name in family.members.values()}
    rest = {name: leaves for name, leaves in modules.items() if name not in taken}
    for family in sorted(_families(rest), key=lambda family: -len(family.members)):
        if _is_free(family, taken) and len(set(family.main_shapes)) == 1:
            taken.update(family.members.values())
            yield family


def guessed_map(draft: Draft) -> str:
    model = draft.configuration.model
    if model is None:
        raise BadInput("A map is drafted against a model: give that model's transformers config with --config.")
    sources, targets = _modules(draft.checkpoint.tensors), _modules(model.disk)
    pairings = _pairings(_families(sources), _families(targets))
    place_in_model = {name: number for number, name in enumerate(targets)}
    pairings.sort(key=lambda pairing: min(place_in_model[name] for name in pairing.target.members.values()))
    lines = [rule for pairing in pairings for rule in _rules(pairing)]
    for family in _left_over(sources, [pairing.source for pairing in pairings]):
        doubt = f"nothing has the shape {list(family.main_shapes[0])}: is it fused, or to be dropped?"
        lines.append(f"Rule({family.pattern()!r}, (), doubt={doubt!r}),")
    needed = {name: leaves for name, leaves in targets.items() if f"{name}.weight" not in model.ties}
    for family in _left_over(needed, [pairing.target for pairing in pairings]):
        lines.append(f"# Nothing fills {family.pattern()!r} {list(family.main_shapes[0])}.")
    body = "".join(f"    {line}\n" for line in ['"drafted",', *lines, f"architecture={model.name!r},"])
    return (
        '"""A drafted map. Check each rule that has a `doubt`, then remove that argument; see docs/maps.md."""\n\n'
        "from porting.rules import Dialect, Rule, Transposed\n\n"
        f"MAP = Dialect(\n{body})\n"
    )
