"""The failures that users are told about, each with its exit status."""

from __future__ import annotations

import difflib
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from porting.findings import Findings


class PortError(Exception):
    """A failure whose message names the cause and the next step."""

    exit_status = 2
    report: Findings | None = None


class CheckFailed(PortError):
    """The model was read, and it is not right."""

    exit_status = 1


class BadInput(PortError):
    """The files or the options cannot be converted exactly."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)


class Damaged(BadInput):
    """The files are not as they were saved, so nothing that was written from them may be kept."""


class EnvironmentFailure(PortError):
    """The disk, the network or a permission stood in the way."""

    exit_status = 3


MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    NotImplementedError,
    RecursionError,
    StopIteration,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
)


def damaged(what: object, cause: str) -> Damaged:
    return Damaged(f"{what}: {cause}. Copy or download it again.")


def cause_of(error: BaseException) -> str:
    text = f"{error} is absent" if isinstance(error, KeyError) else str(error) or type(error).__name__
    return " ".join(text.split())[:400]


@contextmanager
def reading(what: object, kind: str) -> Iterator[None]:
    """Blame `what` for data that does not have the structure which the code inside expects."""
    try:
        yield
    except MALFORMED as error:
        raise damaged(what, f"damaged, or not {kind} ({cause_of(error)})") from error


def some(names: Iterable[object], most: int = 6) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
