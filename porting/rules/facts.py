"""The values that a map works out about a checkpoint, each with where it came from."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from porting.errors import BadInput, did_you_mean, shortened, some
from porting.rules.blame import MapMistake, map_code
from porting.rules.names import compiled
from porting.rules.provenance import Basis, Fact

Condition = Callable[["Facts"], Any]


class Unsupported(BadInput):
    """Raised by a map for a setting that transformers cannot express."""

    def __init__(self, key: str, value: object, why: str = "has no counterpart in transformers") -> None:
        shown = shortened(repr(value))
        super().__init__(f"The source sets {key} to {shown}, which {why}, so it cannot be converted exactly.")


class Unknown(BadInput):
    def __init__(self, key: str, why: str) -> None:
        super().__init__(f"{key} is unknown: {why}. Give it with --set {key}=VALUE, or give --config.")


class NotRecorded(BadInput, KeyError):
    def __init__(self, name: str) -> None:
        super().__init__(f"The source does not record {name}, which the map needs. Put it into the source's settings.")
        self.name = name

    def __str__(self) -> str:
        return self.problems[0]


class Recorded(Mapping[str, Any]):
    """A source's settings. It keeps the names that were asked for, so that a failure can show their values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.asked: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise NotRecorded(name)
        self.asked.pop(name, None)
        self.asked[name] = self._values[name]
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class OpenChoice:
    """A `Choice` that the files do not settle."""

    candidates: list[Any]
    about: str
    first_is_default: bool

    def ask(self, key: str) -> str:
        options = " or ".join(f"--set {key}={candidate}" for candidate in self.candidates[:12])
        return f"{key} is open ({self.about}). Settle it with {options}."


@dataclass(frozen=True)
class Entry:
    """A row of a config table. With `when`, it applies only to some checkpoints."""

    _: KW_ONLY
    when: Condition | None = None

    def resolve(self, key: str, facts: Facts) -> Fact:
        raise NotImplementedError


@dataclass
class Facts:
    """`facts[key]` is what the user gave, or else what the map's tables make of the settings and the shapes."""

    table: Mapping[str, Any]
    shapes: Mapping[str, tuple[int, ...]]
    """Under the source's names. While ranks are being joined, these are the shapes on one rank."""
    recorded: Mapping[str, Any] | None = None
    given: Mapping[str, Fact] = field(default_factory=dict)
    framework: str = ""
    vocabulary: Mapping[str, int] = field(default_factory=dict)
    """The tokenizer's, if there is one."""
    used: dict[str, Fact] = field(default_factory=dict)
    """The facts that were asked for so far."""
    open_choices: dict[str, OpenChoice] = field(default_factory=dict)
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """By name, as in `bfloat16`."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """A config.json that lies with the source."""
    text: Callable[[str], str] = lambda name: ""
    """The text of a file that lies with the source, or nothing."""

    @cached_property
    def settings(self) -> Recorded:
        return Recorded(self.recorded or {})

    def __getitem__(self, key: str) -> Any:
        if key not in self.used:
            self.used[key] = self.given[key] if key in self.given else self.work_out(key)
        return self.used[key].value

    def work_out(self, key: str) -> Fact:
        """What the source says, whatever the user gave for this key."""
        if key not in self.table:
            hint = did_you_mean(key, self.table)
            raise MapMistake(f"the map uses the fact {key!r}, which neither its tables nor --config has.{hint}")
        entry = self.table[key]
        if not isinstance(entry, Entry):
            return Fact(entry, Basis.DERIVED, "fixed by the format")
        try:
            return self.run(f"worked out {key}", entry.resolve, key, self)
        except NotRecorded as error:
            raise Unknown(key, f"the source does not record {error.name}") from error

    def run(self, task: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of the map, so that a fault in it is reported as the map's."""
        with map_code(task, self._latest_values):
            return function(*arguments)

    def _latest_values(self) -> str:
        given = {key: fact.value for key, fact in self.used.items() if fact.is_given}
        latest_first = reversed((given | self.settings.asked).items())
        return some((f"{name} = {shortened(repr(value), 60)}" for name, value in latest_first), 4)

    def applies(self, key: str) -> bool:
        when = getattr(self.table[key], "when", None)
        return when is None or bool(self.run(f"decided whether {key} applies", when, self))

    def names(self, *patterns: str) -> list[str]:
        return [name for name in self.shapes if any(compiled(pattern).fullmatch(name) for pattern in patterns)]

    def has(self, *patterns: str) -> bool:
        return self._first(patterns) is not None

    def shape(self, *patterns: str) -> tuple[int, ...]:
        """The shape of the first tensor that matches."""
        name = self._first(patterns)
        if name is None:
            raise BadInput(f"The source has no tensor {patterns[0]}. Check that the checkpoint is whole.")
        return self.shapes[name]

    @cached_property
    def _first_matches(self) -> dict[str, str | None]:
        """Rules ask the same question for each of thousands of experts."""
        return {}

    def _first(self, patterns: tuple[str, ...]) -> str | None:
        for pattern in patterns:
            if pattern not in self._first_matches:
                self._first_matches[pattern] = next(filter(compiled(pattern).fullmatch, self.shapes), None)
            if self._first_matches[pattern] is not None:
                return self._first_matches[pattern]
        return None

    def count(self, *patterns: str) -> int:
        """One more than the highest `{n}` among the tensors that match."""
        matches = (compiled(pattern).fullmatch(name) for pattern in patterns for name in self.shapes)
        return max((int(found["n"]) + 1 for found in matches if found), default=0)


def evaluated(value: Any, facts: Facts) -> Any:
    return value(facts) if callable(value) else value
