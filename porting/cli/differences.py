"""The result of `diff`, as a short table."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from porting.cli import show
from porting.errors import some
from porting.findings import Difference, layer_and_kind
from porting.report import Report

MEASURED = ("equal", "changed", "grown")
ROW = "{:<28} {:>9} {:>7} {:>8} {:>9}  {}"


def _by_layer(differences: dict[str, Difference]) -> dict[str, dict[str, Difference]]:
    """A tensor outside the layers has a row of its own. Neighbouring layers that are all equal share one."""
    layers: dict[str, dict[str, Difference]] = {}
    for name, difference in differences.items():
        layer, kind = layer_and_kind(name)
        if difference.status in MEASURED:
            layers.setdefault(kind if layer is None else f"layer {layer}", {})[name] = difference

    def is_equal_layer(label: str) -> bool:
        return label.startswith("layer ") and all(entry.status == "equal" for entry in layers[label].values())

    rows = {}
    for is_equal, run in groupby(layers, is_equal_layer):
        labels = list(run)
        if is_equal and len(labels) > 1:
            label = f"layers {labels[0].split()[1]} to {labels[-1].split()[1]}"
            rows[label] = {name: entry for own in labels for name, entry in layers[own].items()}
        else:
            rows |= {label: layers[label] for label in labels}
    return rows


def _row(label: str, entries: dict[str, Difference]) -> str:
    changed = {name: entry for name, entry in entries.items() if entry.changed_values}
    count = f"{len(changed)} of {len(entries)}"
    if not changed:
        return ROW.format(label, count, "", "", "", "")
    share = sum(entry.changed_values for entry in changed.values()) / sum(entry.values for entry in entries.values())
    most = max(changed, key=lambda name: changed[name].relative)
    largest = max(entry.largest for entry in changed.values())
    where = layer_and_kind(most)[1] if len(entries) > 1 else ""
    return ROW.format(label, count, f"{share:.1%}", f"{largest:.1e}", f"{changed[most].relative:.1e}", where)


def table(report: Report) -> Iterator[show.Line]:
    yield from show.found(report)
    counts = Counter(entry.status for entry in report.differences.values())
    yield "Tensors", ", ".join(f"{count} {status}" for status, count in counts.items())
    if counts["changed"] or counts["grown"]:
        yield "", ROW.format("", "changed", "values", "largest", "relative", "most in")
        yield from (("", _row(*row)) for row in _by_layer(report.differences).items())
    for status in [status for status in counts if status not in ("equal", "changed")]:
        names = [name for name, entry in report.differences.items() if entry.status == status]
        yield "Differs", f"{status}: {some(names)}"
    yield from (("Note", note) for note in report.notes)
    if report.output:
        yield show.written(report)
