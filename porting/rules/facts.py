"""The values that a map works out about a checkpoint, each with where it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from porting.errors import MALFORMED, BadInput, cause_of, some
from porting.findings import Origin, Value
from porting.rules.names import compiled

Condition = Callable[["Facts"], Any]
NOTHING: Any = object()


class Unsupported(BadInput):
    """Raised by a map for a setting that transformers cannot express."""

    def __init__(self, key: str, value: object, why: str = "has no counterpart in transformers") -> None:
        super().__init__(f"The source sets {key} to {value!r:.80}, which {why}, so it cannot be converted exactly.")


class Unknown(BadInput):
    def __init__(self, key: str, why: str) -> None:
        super().__init__(f"{key} is unknown: {why}. Give it with --set {key}=VALUE, or give --config.")


@dataclass(frozen=True)
class OpenChoice:
    """A choice that is still open."""

    candidates: list[Any]
    about: str
    first_is_default: bool

    def ask(self, key: str) -> str:
        options = " or ".join(f"--set {key}={candidate}" for candidate in self.candidates[:12])
        return f"{key} is open ({self.about}). Settle it with {options}."


@dataclass
class Facts:
    """`facts[key]` is what the user gave, or else what the map's tables make of the settings and the shapes."""

    table: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]
    """Under the source's names. While ranks are being joined, these are the shapes on one rank."""
    recorded: Mapping[str, Any] | None = None
    given: Mapping[str, Value] = field(default_factory=dict)
    framework: str = ""
    vocabulary: Mapping[str, int] = field(default_factory=dict)
    """The tokenizer's, if there is one."""
    values: dict[str, Value] = field(default_factory=dict)
    open: dict[str, OpenChoice] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """By name, as in `bfloat16`."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """A config.json that lies with the source."""
    text: Callable[[str], str] = lambda name: ""
    """The text of a file that lies with the source, or nothing."""

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.recorded or {}

    def __getitem__(self, key: str) -> Any:
        if key not in self.values:
            self.values[key] = self.given[key] if key in self.given else self.work_out(key)
        return self.values[key].value

    def work_out(self, key: str) -> Value:
        """What the source says, whatever the user gave for this key."""
        if key not in self.table:
            raise Unknown(key, "the map does not derive it")
        entry = self.table[key]
        try:
            return (
                entry.resolve(key, self) if isinstance(entry, Entry) else Value(entry, "derived", "fixed by the format")
            )
        except MALFORMED as error:
            raise Unknown(key, f"the settings and shapes do not give it ({cause_of(error)})") from error

    def applies(self, key: str) -> bool:
        when = getattr(self.table[key], "when", None)
        return when is None or bool(when(self))

    def names(self, *patterns: str) -> list[str]:
        return [name for name in self.shapes if any(compiled(pattern).fullmatch(name) for pattern in patterns)]

    def has(self, *patterns: str) -> bool:
        return any(compiled(pattern).fullmatch(name) for pattern in patterns for name in self.shapes)

    def shape(self, *patterns: str) -> tuple[int, ...]:
        """The shape of the first tensor that matches."""
        for pattern in patterns:
            if name := next(filter(compiled(pattern).fullmatch, self.shapes), None):
                return self.shapes[name]
        raise BadInput(f"The source has no tensor {patterns[0]}. Check that the checkpoint is whole.")

    def count(self, *patterns: str) -> int:
        """One more than the highest `{n}` among the tensors that match."""
        matches = (compiled(pattern).fullmatch(name) for pattern in patterns for name in self.shapes)
        return max((int(found["n"]) + 1 for found in matches if found), default=0)


def evaluated(value: Any, facts: Facts) -> Any:
    return value(facts) if callable(value) else value


@dataclass(frozen=True)
class Entry:
    """A row of a config table. With `when`, it applies only to some checkpoints."""

    _: KW_ONLY
    when: Condition | None = None

    def resolve(self, key: str, facts: Facts) -> Value:
        raise NotImplementedError

    def _answer(self, answer: Any, key: str, facts: Facts, origin: Origin, how: str) -> Value:
        """A function may answer with another entry, such as `Assumed` where it has to guess."""
        return answer.resolve(key, facts) if isinstance(answer, Entry) else Value(answer, origin, how)


@dataclass(frozen=True)
class Read(Entry):
    """A recorded setting: by default the one with the row's own key.

    `absent` is the source framework's default, which holds only if the source has settings at all; or another entry.
    """

    keys: str | tuple[str, ...] = ()
    absent: Any = NOTHING
    convert: Callable[[Any], Any] = lambda value: value

    def spellings(self, key: str) -> tuple[str, ...]:
        return (self.keys,) if isinstance(self.keys, str) else self.keys or (key,)

    def resolve(self, key: str, facts: Facts) -> Value:
        keys = self.spellings(key)
        for spelling in keys:
            if facts.settings.get(spelling) is not None:
                return Value(self.convert(facts.settings[spelling]), "read", spelling)
        if isinstance(self.absent, Entry):
            return self.absent.resolve(key, facts)
        if facts.recorded is None and self.absent is not None:
            raise Unknown(key, "no file with the model's settings was found")
        if self.absent is NOTHING:
            raise Unknown(key, f"the source does not record {some(keys)}")
        how = f"what the source means when {keys[0]} is absent"
        return self._answer(evaluated(self.absent, facts), key, facts, "derived", how)


@dataclass(frozen=True)
class Derived(Entry):
    """A function of the facts."""

    value: Any
    how: str = ""
    origin: Origin = "derived"

    def resolve(self, key: str, facts: Facts) -> Value:
        return self._answer(evaluated(self.value, facts), key, facts, self.origin, self.how)


@dataclass(frozen=True)
class Assumed(Derived):
    """A value that the files cannot tell. The summary shows it."""

    origin: Origin = "assumed"


@dataclass(frozen=True)
class Rows(Entry):
    """The length of an axis of a source tensor."""

    name: str
    axis: int = 0

    def resolve(self, key: str, facts: Facts) -> Value:
        return Value(facts.shape(self.name)[self.axis], "derived", f"the shape of {self.name}")


@dataclass(frozen=True)
class Choice(Entry):
    """A point that only the weights' values can settle, unless `known` gives an answer other than None."""

    candidates: Sequence[Any] | Callable[[Facts], Sequence[Any]]
    about: str
    known: Condition = lambda facts: None
    first_is_default: bool = False

    def resolve(self, key: str, facts: Facts) -> Value:
        if (known := self.known(facts)) is not None:
            return self._answer(known, key, facts, "derived", self.about)
        candidates = list(evaluated(self.candidates, facts))
        facts.open[key] = OpenChoice(candidates, self.about, self.first_is_default)
        return Value(candidates[0], "assumed", self.about)
