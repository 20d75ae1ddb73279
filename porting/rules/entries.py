"""The rows of a map's config table: the ways in which a value is found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from porting.errors import some
from porting.rules.facts import Condition, Entry, Facts, OpenChoice, Unknown, evaluated
from porting.rules.provenance import Basis, Fact

NO_DEFAULT: Any = object()


def _as_fact(answer: Any, key: str, facts: Facts, basis: Basis, how: str) -> Fact:
    """A function may answer with another entry, such as `Assumed` where it has to guess."""
    if isinstance(answer, Entry):
        return answer.resolve(key, facts)
    return Fact(answer, basis, how)


@dataclass(frozen=True)
class Read(Entry):
    """A recorded setting: by default the one with the row's own key.

    `absent` is the source framework's default, which holds only if the source has settings at all; or another entry.
    """

    keys: str | tuple[str, ...] = ()
    absent: Any = NO_DEFAULT
    convert: Callable[[Any], Any] = lambda value: value

    def spellings(self, key: str) -> tuple[str, ...]:
        if isinstance(self.keys, str):
            return (self.keys,)
        return self.keys or (key,)

    def resolve(self, key: str, facts: Facts) -> Fact:
        keys = self.spellings(key)
        for spelling in keys:
            if facts.settings.get(spelling) is not None:
                return Fact(self.convert(facts.settings[spelling]), Basis.READ, spelling)
        if isinstance(self.absent, Entry):
            return self.absent.resolve(key, facts)
        if facts.recorded is None and self.absent is not None:
            raise Unknown(key, "no file with the model's settings was found")
        if self.absent is NO_DEFAULT:
            raise Unknown(key, f"the source does not record {some(keys)}")
        how = f"what the source means when {keys[0]} is absent"
        return _as_fact(evaluated(self.absent, facts), key, facts, Basis.DERIVED, how)


@dataclass(frozen=True)
class Derived(Entry):
    """A function of the facts."""

    value: Any
    how: str = ""
    basis: ClassVar[Basis] = Basis.DERIVED

    def resolve(self, key: str, facts: Facts) -> Fact:
        return _as_fact(evaluated(self.value, facts), key, facts, self.basis, self.how)


@dataclass(frozen=True)
class Assumed(Derived):
    """A value that the files cannot tell. The summary shows it."""

    basis: ClassVar[Basis] = Basis.ASSUMED


@dataclass(frozen=True)
class Rows(Entry):
    """The length of an axis of a source tensor."""

    name: str
    axis: int = 0

    def resolve(self, key: str, facts: Facts) -> Fact:
        shape = facts.shape(self.name)
        if self.axis >= len(shape):
            raise Unknown(key, f"{self.name} has the shape {list(shape)}")
        return Fact(shape[self.axis], Basis.DERIVED, f"the shape of {self.name}")


@dataclass(frozen=True)
class Choice(Entry):
    """A value that only the weights can settle, unless `known` gives an answer other than None."""

    candidates: Sequence[Any] | Callable[[Facts], Sequence[Any]]
    about: str
    known: Condition = lambda facts: None
    first_is_default: bool = False

    def resolve(self, key: str, facts: Facts) -> Fact:
        known = self.known(facts)
        if known is not None:
            return _as_fact(known, key, facts, Basis.DERIVED, self.about)
        candidates = list(evaluated(self.candidates, facts))
        facts.open_choices[key] = OpenChoice(candidates, self.about, self.first_is_default)
        return Fact(candidates[0], Basis.ASSUMED, self.about)
