"""The failures that users are told about, each with its exit status."""

import difflib
import struct
import traceback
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


class MapError(BadInput):
    """A map's own code raised, or breaks a rule of the vocabulary. The message gives its file and line."""


class ShapeError(ValueError):
    """A tensor's shape does not allow what is asked of it. Whoever knows the tensor's name reports it."""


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
    if isinstance(error, KeyError):
        return shortened(f"{error} is absent", 400)
    return shortened(str(error) or type(error).__name__, 400)


def shortened(value: object, most: int = 200) -> str:
    """On one line, and cut between words if it is long."""
    text = " ".join(str(value).split())
    if len(text) <= most:
        return text
    word_end = text.find(" ", most, 2 * most)
    if word_end < 0 and len(text) <= 2 * most:
        return text
    whole_words = text[:word_end] if word_end >= 0 else text[:most].rpartition(" ")[0]
    return f"{whole_words or text[:most]} ..."


def place_of(error: BaseException, outside: Iterable[str] = ()) -> str:
    """The file and line that raised. The last line whose file begins with none of `outside` is preferred."""
    frames = traceback.extract_tb(error.__traceback__)
    frames_outside = [frame for frame in frames if not frame.filename.startswith(tuple(outside))]
    frame = (frames_outside or frames)[-1]
    return f"{frame.filename}, line {frame.lineno}"


@contextmanager
def reading(what: object, kind: str) -> Iterator[None]:
    """Blame `what` for data that does not have the structure which the code inside expects."""
    try:
        yield
    except MALFORMED as error:
        raise damaged(what, f"damaged, or not {kind} ({cause_of(error)})") from error


def some(names: Iterable[object], most: int = 6) -> str:
    listed = [str(name) for name in names]
    shown = ", ".join(listed[:most])
    if len(listed) > most:
        return f"{shown} and {len(listed) - most} more"
    return shown


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
