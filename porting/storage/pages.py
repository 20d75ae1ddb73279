"""Advice to the system on its cache of a local file's pages. Where it takes none, nothing happens."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

Ranges = Iterable[tuple[int, int]]


def _advise(path: PurePath, ranges: Ranges, advice: str) -> None:
    if not hasattr(os, "posix_fadvise"):
        return
    with open(path, "rb") as file:
        for start, stop in ranges:
            os.posix_fadvise(file.fileno(), start, stop - start, getattr(os, advice))


def free_pages(path: PurePath, ranges: Ranges) -> None:
    """Those that have not reached the disk yet stay, and are sent on their way."""
    _advise(path, ranges, "POSIX_FADV_DONTNEED")


def fetch_pages(path: PurePath, ranges: Ranges) -> None:
    """These alone, and none around them."""
    _advise(path, ranges, "POSIX_FADV_WILLNEED")


def cache_room() -> float:
    """The bytes that the system could keep cached, where it says so."""
    info = Path("/proc/meminfo")
    available = re.search(r"MemAvailable: +(\d+) kB", info.read_text()) if info.exists() else None
    return int(available[1]) * 1024 if available else math.inf
