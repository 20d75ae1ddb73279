"""Reports as lines of text."""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TextIO

from porting.errors import some
from porting.findings import Check
from porting.report import Report

Line = tuple[str, str]
MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
COLOURS = {"ok": 32, "FAILED": 31, "Error": 31, "skipped": 33, "Note": 33, "Assumed": 33, "Open": 33}


def write(lines: Iterable[Line], stream: TextIO | None = None) -> None:
    """Names come from strangers' files, so control characters are shown and never sent to the terminal."""
    stream = stream or sys.stdout
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    for label, text in lines:
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        shown = shown.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8")
        padded = f"\x1b[{COLOURS.get(label, 1)}m{label:<8}\x1b[0m" if coloured else f"{label:<8}"
        print(f"{padded} {shown}".rstrip(), file=stream)


def _amount(count: float, units: Iterable[str]) -> str:
    for unit in units:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count * 1000:.0f}{unit}"


def _size(report: Report) -> str:
    size = _amount(report.bytes, (" bytes", " kB", " MB", " GB", " TB"))
    return f"{_amount(report.parameters, ('', 'k', 'M', 'B', 'T'))} parameters, {size}" + f" of {report.dtype}" * bool(
        report.dtype
    )


def _found(report: Report) -> Iterator[Line]:
    for entry in report.inputs:
        if entry.format:
            yield (
                "Found",
                f"{entry.format} in {entry.name}" + f" (the {entry.role})" * (entry.role not in ("source", "model")),
            )
    if report.architecture:
        yield "Model", f"{report.architecture}, {_size(report)}" + f", by the map {report.map}" * bool(report.map)


def _checks(report: Report, in_full: bool = True) -> Iterator[Line]:
    for check in report.checks:
        yield (
            MARKS[check.status],
            f"{check.name}: {check.detail if in_full or check.status != 'failed' else 'see below'}",
        )


def _ignored(report: Report) -> Iterator[Line]:
    for name, reason in report.ignored_settings.items():
        yield "Ignored", f"the setting {name} ({reason})"


def _files(report: Report) -> Iterator[Line]:
    for label, fate in (("Carried", "carried"), ("Left", "left behind")):
        rows = []
        for entry in report.files:
            name = entry.name if entry.role == "source" else f"{entry.name} of the {entry.role}"
            if entry.fate == fate:
                rows.append(f"{name} - {entry.reason}" if entry.reason else name)
        yield from _folded(label, rows)


def summary(report: Report, loads_from: str | None = None) -> Iterator[Line]:
    yield from _found(report)
    yield from _checks(report)
    if assumed := [f"{key}={value.value}" for key, value in report.config.items() if value.origin == "assumed"]:
        yield "Assumed", f"{', '.join(assumed)} (change with --set)"
    if kept_by_merge := sum("merge" in reason for reason in report.dropped.values()):
        yield (
            "Note",
            f"{kept_by_merge} tensors that transformers does not run were left out; `port-model merge` keeps them.",
        )
    yield from _ignored(report)
    if left := [entry.name for entry in report.files if entry.fate == "left behind"]:
        yield "Left", f"{some(left, 4)} (`port-model inspect` gives the reasons)"
    yield from (("Note", note) for note in report.notes)
    if report.output:
        resumed = f" ({report.resumed_shards} shards were already done)" * bool(report.resumed_shards)
        yield (
            "Wrote",
            report.output + resumed + f": {len(report.tensors)} tensors, {_size(report)}" * (not report.architecture),
        )
    yield from _whereabouts(report, loads_from)


def pushed(report: Report, repo: str) -> Iterator[Line]:
    yield from (("Note", note) for note in report.notes)
    yield from _whereabouts(report, repo)


def _whereabouts(report: Report, loads_from: str | None) -> Iterator[Line]:
    if report.pushed_to:
        yield "Pushed", report.pushed_to
    if loads_from and report.auto_class:
        trust = ", trust_remote_code=True" * report.needs_remote_code
        yield "Load", f"{report.auto_class}.from_pretrained({loads_from!r}{trust})"


def _folded(label: str, rows: Iterable[str]) -> Iterator[Line]:
    """Layers and experts that differ only in their numbers share a line."""
    rows = list(rows)
    patterns = [re.sub(r"(?<=\.)\d+(?=[. ])", "*", row) for row in rows]
    example = dict(zip(patterns, rows))
    for number, (pattern, count) in enumerate(Counter(patterns).items()):
        yield "" if number else label, f"{pattern}  x{count}" if count > 1 else example[pattern]


def plan(report: Report) -> Iterator[Line]:
    yield from _found(report)
    values = [
        f"{key} = {value.value!s:.70}  ({value.origin}{': ' * bool(value.how)}{value.how})"
        for key, value in report.config.items()
    ]
    yield from (("" if number else "Config", row) for number, row in enumerate(values))
    rows = (
        f"{name} {t.shape} {t.dtype}" + f"  <- {t.origin} " * (t.origin != name) for name, t in report.tensors.items()
    )
    yield from _folded("Tensors", rows)
    yield from _folded("Dropped", (f"{name} - {reason}" for name, reason in report.dropped.items()))
    yield from _folded("Unused", (f"{name} {shape}" for name, shape in report.unmatched_source.items()))
    yield from _folded("Unfilled", (f"{name} {shape}" for name, shape in report.unmatched_target.items()))
    yield from _files(report)
    yield from _ignored(report)
    yield from (("Open", f"{key} is {about}") for key, about in report.open.items())
    yield from (("Note", note) for note in report.notes)
    if report.tensors:
        yield (
            "Disk",
            f"{_amount(report.bytes, (' bytes', ' kB', ' MB', ' GB', ' TB'))} for the output, and no second copy",
        )
    if report.output:
        yield "Wrote", f"{report.output}: review its doubts, then pass it to --map"


def chart(check: Check) -> Iterator[Line]:
    """Each sublayer's relative error, with three marks for each power of ten above 1e-7."""
    rows: dict[str, list[str]] = {}
    for label, error in check.layers.items():
        marks = min(24, max(0, round(3 * (math.log10(error or 1e-30) + 7))))
        rows.setdefault(label.partition(",")[0], []).append(f"{error:7.0e} {'#' * marks:<24}")
    if rows:
        yield "Layers", f"{'':<10} {'  attention':<32} {'  mlp'}"
    yield from (("", f"{layer:<10} {' '.join(bars)}") for layer, bars in rows.items())


def failure(message: str, report: Report | None) -> Iterator[Line]:
    if report:
        yield from _found(report)
        yield from _checks(report, in_full=False)
        if failed := next((check for check in report.checks if check.status == "failed" and check.layers), None):
            yield from chart(failed)
    yield from (("" if number else "Error", line) for number, line in enumerate(message.split("\n")))
