"""A fact about a checkpoint, and what it rests on."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from porting.findings import Origin, Value


class Basis(Enum):
    READ = auto()
    DERIVED = auto()
    ASSUMED = auto()
    TESTED = auto()
    """The weights' values settled it."""
    TOKENIZER_OPTION = auto()
    CONFIG_OPTION = auto()
    SET_OPTION = auto()


ORIGINS: dict[Basis, Origin] = {
    Basis.READ: "read",
    Basis.DERIVED: "derived",
    Basis.ASSUMED: "assumed",
    Basis.TESTED: "tested",
}


@dataclass(frozen=True)
class Fact:
    value: Any
    basis: Basis
    how: str = ""
    """For the reader of the report alone."""

    @property
    def is_given(self) -> bool:
        """By one of the user's options."""
        return self.basis not in ORIGINS

    def for_report(self) -> Value:
        return Value(self.value, ORIGINS.get(self.basis, "given"), self.how)
