"""Reports as lines of text."""

import math
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TextIO

from porting.errors import shortened, some
from porting.findings import Check, TensorEntry, Value
from porting.report import Report

Line = tuple[str, str]
MARKS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
COLOURS = {
    "ok": 32,
    "FAILED": 31,
    "Error": 31,
    "skipped": 33,
    "Note": 33,
    "Assumed": 33,
    "Open": 33,
    "Warning": 33,
    "Checked": 32,
}
COUNT_UNITS = ("", "k", "M", "B", "T")
BYTE_UNITS = (" bytes", " kB", " MB", " GB", " TB")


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
    size = f"{_amount(report.parameters, COUNT_UNITS)} parameters, {_amount(report.bytes, BYTE_UNITS)}"
    return f"{size} of {report.dtype}" if report.dtype else size


def labelled(label: str, rows: Iterable[str]) -> Iterator[Line]:
    """Only the first row shows the label."""
    for row in rows:
        yield label, row
        label = ""


def found(report: Report) -> Iterator[Line]:
    for entry in report.inputs:
        if not entry.format:
            continue
        if entry.role == "export":
            yield "Export", entry.format
            continue
        text = f"{entry.format} in {entry.name}"
        if entry.role not in ("source", "model"):
            text += f" (the {entry.role})"
        yield "Found", text
    if report.architecture:
        text = f"{report.architecture}, {_size(report)}"
        if report.map:
            text += f", by the map {report.map}"
        yield "Model", text


def _checks(report: Report, failures_follow: bool = False) -> Iterator[Line]:
    for check in report.checks:
        detail = "see below" if failures_follow and check.status == "failed" else check.detail
        yield MARKS[check.status], f"{check.name}: {detail}"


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


def written(report: Report) -> Line:
    text = str(report.output)
    if report.resumed_shards:
        text += f" ({report.resumed_shards} shards were already done)"
    if not report.architecture:
        text += f": {len(report.tensors)} tensors, {_size(report)}"
    return "Wrote", text


def _verdict(report: Report) -> Line:
    passed = {check.name for check in report.checks if check.status == "passed"}
    sides = [side for name, side in (("logits", "the source's"), ("reference", "the reference's")) if name in passed]
    if sides:
        return "Checked", f"Logits were compared, and equal {' and '.join(sides)}."
    return "Warning", "Logits were NOT compared, so nothing shows that this model computes what its source did."


def summary(report: Report, loads_from: str | None = None) -> Iterator[Line]:
    yield from found(report)
    yield from _checks(report)
    if assumed := [f"{key}={value.value}" for key, value in report.config.items() if value.origin == "assumed"]:
        yield "Assumed", f"{', '.join(assumed)} (change with --set)"
    yield from _ignored(report)
    if left := [entry.name for entry in report.files if entry.fate == "left behind"]:
        yield "Left", f"{some(left, 4)} (`port-model inspect` gives the reasons)"
    yield from (("Note", note) for note in report.notes)
    if report.output:
        yield written(report)
    yield from _whereabouts(report, loads_from)
    if report.architecture:
        yield _verdict(report)


def pushed(report: Report, repo: str) -> Iterator[Line]:
    yield from (("Note", note) for note in report.notes)
    yield from _whereabouts(report, repo)


def _whereabouts(report: Report, loads_from: str | None) -> Iterator[Line]:
    if report.pushed_to:
        yield "Pushed", report.pushed_to
    if loads_from and report.auto_class:
        trust = ", trust_remote_code=True" if report.needs_remote_code else ""
        yield "Load", f"{report.auto_class}.from_pretrained({loads_from!r}{trust})"


def _folded(label: str, rows: Iterable[str]) -> Iterator[Line]:
    """Layers and experts that differ only in their numbers share a line."""
    rows = list(rows)
    patterns = [re.sub(r"(?<=\.)\d+(?=[. ])", "*", row) for row in rows]
    example = dict(zip(patterns, rows))
    counts = Counter(patterns)
    return labelled(label, (f"{row}  x{count}" if count > 1 else example[row] for row, count in counts.items()))


def _config_row(key: str, value: Value) -> str:
    origin = f"{value.origin}: {value.how}" if value.how else value.origin
    return f"{key} = {shortened(value.value, 70)}  ({origin})"


def _tensor_row(name: str, entry: TensorEntry) -> str:
    row = f"{name} {entry.shape} {entry.dtype}"
    return row if entry.origin == name else f"{row}  <- {entry.origin} "


def plan(report: Report) -> Iterator[Line]:
    yield from found(report)
    yield from labelled("Config", (_config_row(key, value) for key, value in report.config.items()))
    yield from _folded("Tensors", (_tensor_row(name, entry) for name, entry in report.tensors.items()))
    yield from _folded("Dropped", (f"{name} - {reason}" for name, reason in report.dropped.items()))
    yield from _folded("Unused", (f"{name} {shape}" for name, shape in report.unmatched_source.items()))
    yield from _folded("Unfilled", (f"{name} {shape}" for name, shape in report.unmatched_target.items()))
    yield from _files(report)
    yield from _ignored(report)
    yield from (("Open", f"{key} is {about}") for key, about in report.open.items())
    yield from (("Note", note) for note in report.notes)
    if report.tensors:
        yield "Disk", f"{_amount(report.bytes, BYTE_UNITS)} for the output, and no second copy"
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
        yield from found(report)
        yield from _checks(report, failures_follow=True)
        if failed := next((check for check in report.checks if check.status == "failed" and check.layers), None):
            yield from chart(failed)
    yield from labelled("Error", message.split("\n"))
