"""Patterns for tensor names. `{n}`, any one letter, is a number; `{word}` is one part; `{rest}` is anything."""

import re
from functools import cache

PLACEHOLDER = re.compile(r"\{(\w+)\}")


@cache
def compiled(pattern: str) -> re.Pattern[str]:
    parts = PLACEHOLDER.split(pattern)
    for at in range(len(parts)):
        word = parts[at]
        kind = r"\d+" if len(word) == 1 else ".+" if word == "rest" else "[^.]+"
        parts[at] = f"(?P<{word}>{kind})" if at % 2 else re.escape(word)
    return re.compile("".join(parts) + r"(?P<_suffix>\.weight|\.bias)?")


def filled(pattern: str, found: re.Match[str]) -> str:
    return pattern.format_map(found.groupdict()) + (found["_suffix"] or "")


def folded(name: str) -> str:
    """The name with each number between dots replaced by a placeholder."""
    letters = iter("neijklmopq" * len(name))
    return re.sub(r"(?<![^.])\d+(?![^.])", lambda _: f"{{{next(letters)}}}", name)
