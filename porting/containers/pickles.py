"""The one pickle reader. It imports nothing: a global is only a name, and calling one gives an inert record."""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from porting import limits

Builders = Mapping[str, Callable[..., Any]]
LONG_TEXT = 4096
STEP_BYTES, OBJECT_BYTES = 64, 512
"""About the most memory that one instruction takes, and that a call takes for what it makes."""


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(eq=False, repr=False)
class Opaque:
    """What a pickle wanted to build, with the arguments and the state that it gave."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)
    is_instance: bool = False
    """Made by its class's `__new__`, and not by a call."""

    def __repr__(self) -> str:
        plain = [repr(arg) for arg in self.args[:3] if isinstance(arg, int | float | str)]
        return f"{self.name}({', '.join(plain)})"

    @property
    def attributes(self) -> dict[str, Any]:
        """The state of an object with a `__dict__`, slots or both."""
        states = self.state[:2] if isinstance(self.state, tuple) else (self.state,)
        parts = [part for part in states if isinstance(part, dict)]
        if len(parts) == 2:
            self.state = parts[0] | parts[1]  # once, however often the pickle refers to this object
            return self.state
        return parts[0] if parts else {}


@dataclass(frozen=True)
class Unread:
    """Bytes or long text that were stepped over, and where they lie."""

    start: int
    stop: int
    is_text: bool


def _ordered_dict(pairs: Any = ()) -> dict[Any, Any]:
    return dict(pairs) if isinstance(pairs, list) else {}


def _size(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if len(sizes) > 64 or not all(type(size) is int for size in sizes):
        raise ValueError("a torch.Size is not a few integers")
    return tuple(sizes)


PLAIN: Builders = {"collections.OrderedDict": _ordered_dict, "torch.Size": _size}
WITH_CONTENT = {dict, list, tuple, Opaque, str, bytes}
NUMBERS = {b"K": "<B", b"M": "<H", b"J": "<i", b"G": ">d"}
CONSTANTS = {b"N": None, b"\x88": True, b"\x89": False, b")": ()}
TEXTS = {b"\x8c": "<B", b"X": "<I", b"\x8d": "<Q", b"U": "<B", b"T": "<I"}
BYTES = {b"C": "<B", b"B": "<I", b"\x8e": "<Q", b"\x96": "<Q"}
GETS = {b"h": "<B", b"j": "<I"}
PUTS = {b"q": "<B", b"r": "<I"}
TUPLES = {b"\x85": 1, b"\x86": 2, b"\x87": 3}
WIDTHS = {layout: struct.calcsize(layout) for layout in ("<B", "<H", "<i", "<I", "<Q", ">d")}


@dataclass
class Unpickler:
    """Reads protocols 2 to 5. Only `builders`, our own functions, are ever called."""

    stream: IO[bytes]
    stop: int
    builders: Builders = field(default_factory=dict)
    persistent: Callable[[Any], Any] = lambda identity: None
    leave_data_unread: bool = False
    allowance: int = limits.PICKLE_BYTES
    """The memory that loading may take."""
    _spent: int = 0
    _nested: dict[int, tuple[int, tuple[Any, ...]]] = field(default_factory=dict)

    def load(self) -> Any:
        loaded = self._run()
        self._count_shared_values(loaded)
        return loaded

    def _over_allowance(self) -> ValueError:
        return ValueError(f"the pickle builds more than the limit of {self.allowance:,} bytes")

    def _spend(self, amount: int) -> None:
        self._spent += amount
        if self._spent > self.allowance:
            raise self._over_allowance()

    def _count_shared_values(self, loaded: Any) -> None:
        """A value that is referred to many times is cheap to load, but not to whoever walks or prints the result."""
        pending, size = [loaded], STEP_BYTES
        objects: set[Opaque] = set()
        while pending:
            value = pending.pop()
            kind = type(value)
            inner: Sequence[Any] = ()
            if kind is dict:
                inner = (*value, *value.values())
            elif kind is list or kind is tuple:
                inner = value
            elif kind is Opaque and value not in objects:  # objects often refer to their parents
                objects.add(value)
                inner = (value.args, value.state, value.entries, value.items)
            elif kind is str or kind is bytes:
                size += len(value)
            size += STEP_BYTES * len(inner)
            if size > self.allowance:
                raise self._over_allowance()
            pending += [item for item in inner if type(item) in WITH_CONTENT]

    def _run(self) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        read, number, push, pop = self.stream.read, self._number, stack.append, stack.pop

        def last(count: int) -> list[Any]:
            if not 0 <= count <= len(stack):
                raise ValueError("the pickle takes more than it gave")
            items = stack[len(stack) - count :]
            del stack[len(stack) - count :]
            return items

        def marked() -> list[Any]:
            return last(len(stack) - marks.pop())

        while self._spent <= self.allowance:
            self._spent += STEP_BYTES
            if len(stack) + len(marks) > limits.PICKLE_STACK:
                raise ValueError(f"the pickle piles up more than the limit of {limits.PICKLE_STACK:,} values")
            code = read(1)
            if code in PUTS:
                memo[number(PUTS[code])] = stack[-1]
            elif code in GETS:
                push(memo[number(GETS[code])])
            elif code == b"\x94":
                memo[len(memo)] = stack[-1]
            elif code in NUMBERS:
                push(number(NUMBERS[code]))
            elif code == b"(":
                marks.append(len(stack))
            elif code in TEXTS:
                push(self._data(number(TEXTS[code]), is_text=True))
            elif code in TUPLES or code == b"t":
                push(self._tuple(last(TUPLES[code]) if code in TUPLES else marked()))
            elif code in CONSTANTS:
                push(CONSTANTS[code])
            elif code in (b"R", b"\x81", b"\x92"):  # REDUCE, NEWOBJ, NEWOBJ_EX
                called, arguments = last(3 if code == b"\x92" else 2)[:2]
                push(self.call(called, arguments, is_instance=code != b"R"))
            elif code == b"Q":
                self._spend(OBJECT_BYTES)
                push(self.persistent(pop()))
            elif code == b"}":
                push({})
            elif code in (b"]", b"\x8f"):  # a set is read as a list
                push([])
            elif code in (b"s", b"u"):
                items = last(2) if code == b"s" else marked()
                target = stack[-1].entries if isinstance(stack[-1], Opaque) else stack[-1]
                dict.update(target, zip(items[::2], items[1::2], strict=True))
            elif code in (b"a", b"e", b"\x90"):
                items = last(1) if code == b"a" else marked()
                list.extend(stack[-1].items if isinstance(stack[-1], Opaque) else stack[-1], items)
            elif code == b"b":  # BUILD
                state = pop()
                if isinstance(stack[-1], Opaque):
                    stack[-1].state = state
            elif code == b"c":
                push(Global(".".join(self.stream.readline(1000).decode().rstrip("\n") for _ in range(2))))
            elif code == b"\x93":
                push(Global(".".join(part[:1000] for part in last(2))))
                self._spend(4 * len(stack[-1].name))
            elif code in BYTES:
                push(self._data(number(BYTES[code]), is_text=False))
            elif code == b"\x8a":
                push(int.from_bytes(read(number("<B")), "little", signed=True))
            elif code == b"\x91":
                push(marked())
            elif code in (b"0", b"1"):
                last(1) if code == b"0" else marked()
            elif code in (b"\x80", b"\x95"):  # PROTO and FRAME say nothing that we need
                number("<B" if code == b"\x80" else "<Q")
            elif code == b".":
                return pop()
            else:
                raise ValueError(f"unknown pickle instruction {code!r}" if code else "the file is truncated")
        raise self._over_allowance()

    def call(self, function: Any, args: tuple[Any, ...], is_instance: bool = False) -> Any:
        if not isinstance(args, tuple):
            raise ValueError("a call's arguments are not a tuple")
        name = function.name if isinstance(function, (Global, Opaque)) else ""
        build = self.builders.get(name) or PLAIN.get(name)
        self._spend(OBJECT_BYTES)
        if build is _ordered_dict and args:
            self._spend(STEP_BYTES * len(args[0]))
        return build(*args) if build else Opaque(name, args, is_instance=is_instance)

    def _number(self, layout: str) -> Any:
        data = self.stream.read(WIDTHS[layout])
        if len(data) < WIDTHS[layout]:
            raise ValueError("the file is truncated")
        return struct.unpack(layout, data)[0]

    def _data(self, length: int, is_text: bool) -> str | bytes | Unread:
        start = self.stream.tell()
        if start + length > self.stop:
            raise ValueError("the file is truncated")
        if self.leave_data_unread and (not is_text or length > LONG_TEXT):
            self.stream.seek(start + length)
            return Unread(start, start + length, is_text)
        data = self.stream.read(length)
        return data.decode(errors="replace") if is_text else data

    def _tuple(self, items: list[Any]) -> tuple[Any, ...]:
        """Hashing a tuple walks all that it holds, with no limit of Python's own on depth or on time."""
        made = tuple(items)
        inner = sum(self._nested.get(id(item), (1,))[0] for item in items if type(item) is tuple)
        if inner > limits.NESTED_TUPLES:
            raise ValueError(f"tuples are nested beyond the limit of {limits.NESTED_TUPLES:,}")
        if inner:
            self._spend(OBJECT_BYTES // 2 + 8 * inner)
            self._nested[id(made)] = (inner + 1, made)
        return made
