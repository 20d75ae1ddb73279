"""Patterns for tensor names. `{n}`, any one letter, is a number; `{word}` is one part; `{rest}` is anything."""

import itertools
import re
from functools import cache

PLACEHOLDER = re.compile(r"\{(\w+)([+-]\d+)?\}")
"""A target may shift a number, as in `{n-1}`."""
LETTERS = "neijklmopq"
NUMBER_BETWEEN_DOTS = re.compile(r"(?<![^.])\d+(?![^.])")
SUFFIX = r"(?P<_suffix>\.weight|\.bias)?"


def _expression_for(word: str) -> str:
    if len(word) == 1:
        return rf"(?P<{word}>\d+)"
    if word == "rest":
        return "(?P<rest>.+)"
    return f"(?P<{word}>[^.]+)"


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    expression, position = "", 0
    for placeholder in PLACEHOLDER.finditer(pattern):
        expression += re.escape(pattern[position : placeholder.start()]) + _expression_for(placeholder[1])
        position = placeholder.end()
    return re.compile(expression + re.escape(pattern[position:]) + SUFFIX)


def placeholders(pattern: str) -> set[str]:
    return {word for word, _ in PLACEHOLDER.findall(pattern)}


def filled(pattern: str, found: re.Match[str]) -> str:
    def value(placeholder: re.Match[str]) -> str:
        word, shift = placeholder.groups()
        return str(int(found[word]) + int(shift)) if shift else found[word]

    return PLACEHOLDER.sub(value, pattern) + (found["_suffix"] or "")


def folded(name: str) -> str:
    """The name with each number between dots replaced by a placeholder."""
    letters = itertools.cycle(LETTERS)
    return NUMBER_BETWEEN_DOTS.sub(lambda _: f"{{{next(letters)}}}", name)
