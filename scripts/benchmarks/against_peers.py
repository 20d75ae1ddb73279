"""The default run and the unchecked one, against the converters that they replace."""

import os
import pickle
import shutil
import statistics
import sys
from dataclasses import dataclass
from functools import partial

from floor import PARTS, Profile, profile
from jobs import ENVIRONMENTS, JOBS, NEWER_THAN_BASELINE, PEERS_PYTHON, SOURCE_ARCHIVES
from timing import (
    HERE,
    PORT,
    UNTRAINED,
    Usage,
    evict,
    make,
    medians,
    only_free,
    print_head,
    print_row,
    run,
    run_afresh,
    size_of,
)

FREE_GIGABYTES = 4


@dataclass(frozen=True)
class Row:
    title: str
    billions: float
    sides: dict[str, Usage]
    copy_seconds: float
    reads: float | None
    """With a small page cache: the bytes read from the disk, for each byte that is needed."""
    profile: Profile | None

    def speed(self, side, against="peer"):
        return self.sides[against].seconds / self.sides[side].seconds


def _unpack(package, python):
    root = python.parent.parent
    run([python, "-m", "pip", "download", "--no-deps", "--no-binary", package.split("=")[0], "--dest", root, package])
    shutil.unpack_archive(next(root.glob("*.tar.gz")), root)


def _environment(work, name):
    python = work / "environments" / name / "bin/python"
    if not (python.parent / "ready").exists():
        run([PEERS_PYTHON, "-m", "venv", python.parent.parent])
        for step in ENVIRONMENTS[name]:
            run([python, "-m", "pip", "install", *step.split()], os.environ | {"DS_BUILD_OPS": "0"})
        if name in SOURCE_ARCHIVES:
            _unpack(SOURCE_ARCHIVES[name], python)
        (python.parent / "ready").touch()
    return python


def _reads_with_small_cache(line, source, output, job):
    with only_free(FREE_GIGABYTES):
        run_afresh(line, output, source)  # the libraries' own pages come back
        shutil.rmtree(output)
        evict(source)
        return run(line).bytes_read / (job.needed_for_each_byte * size_of(output))


def _against_peer(name, billions, options):
    job = JOBS[name]
    source, ours, theirs = (options.work / part for part in ("input", "ours", "theirs"))
    is_last_size = billions == options.billions[-1]
    python, title = _environment(options.work, job.environment), job.title
    if billions > job.largest:
        billions, title = job.largest, f"{title} ({job.largest:g}B)"
    make(name, source, billions)
    if job.framework_writes_input:
        run([python, HERE / "peers.py", f"make_{name}", source])
    paths = {"i": source, "peers": HERE / "peers.py"}
    paths["script"] = job.script and next(python.parent.parent.rglob(job.script))
    line = [*PORT, *(word.format(o=ours, **paths) for word in job.ours.split())]
    peer = [python, *(word.format(o=theirs, **paths) for word in job.peer.split())]

    sides = {
        "default": partial(run_afresh, [*line, UNTRAINED], ours, source),
        "unchecked": partial(run_afresh, [*line, "--no-verify"], ours, source),
        "peer": partial(run_afresh, peer, theirs, source, os.environ | {"DS_ACCELERATOR": "cpu"}),
    }
    if options.baseline and is_last_size and name not in NEWER_THAN_BASELINE:
        earlier = os.environ | {"PYTHONPATH": str(options.baseline)}
        sides = {"baseline": partial(run_afresh, [*line, "--no-verify"], ours, source, earlier), **sides}
    usages = medians(sides, options.rounds)
    run([sys.executable, HERE / "compare.py", name, ours, theirs])
    copy = run_afresh(["sh", "-c", 'cp -r "$0" "$1" && sync', ours, theirs], theirs, ours)
    shutil.rmtree(theirs)
    sampled = None
    if options.profile:
        sampled = profile([*line, UNTRAINED], partial(run_afresh, output=ours, source=source))
    reads = None
    if is_last_size and job.needed_for_each_byte:
        reads = _reads_with_small_cache([*line, UNTRAINED], source, ours, job)
    shutil.rmtree(ours)
    return Row(title, billions, usages, copy.seconds, reads, sampled)


def _kept_or_measured(name, billions, options):
    kept = options.work / "rows" / f"{name}-{billions:g}.pickle"
    if options.resume and kept.exists():
        return pickle.loads(kept.read_bytes())
    row = _against_peer(name, billions, options)
    kept.parent.mkdir(exist_ok=True)
    kept.write_bytes(pickle.dumps(row))
    return row


def _print(row):
    sides = row.sides
    print_row(
        row.title,
        sides["peer"],
        sides["default"],
        f"{row.speed('default'):.1f}x",
        f"{sides['unchecked'].seconds:.1f} s",
        f"{row.speed('unchecked', against='default'):.2f}",
        f"{sides['default'].core_seconds:.1f} s",
        f"{row.copy_seconds:.1f} s",
        f"{sides['baseline'].seconds:.1f} s" if "baseline" in sides else "",
        f"{row.reads:.2f}" if row.reads else "",
    )


def _print_profiles(rows):
    print_head(f"{rows[0].billions:g}B", "Imports", *PARTS, "Floor", "Ratio at the floor")
    ratios = [row.sides["peer"].seconds / row.profile.floor for row in rows]
    for row, ratio in zip(rows, ratios):
        parts = (f"{seconds:.1f}" for seconds in row.profile.core_seconds.values())
        imports = f"{row.profile.import_seconds:.1f} s"
        print_row(row.title, imports, *parts, f"{row.profile.floor:.1f} s", f"{ratio:.1f}x")
    print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


def measure(options):
    for size in options.billions:
        titles = ("Peer", "Default run", "Ratio", "Unchecked", "Checks' cost", "Processor", "`cp`", "Baseline", "Read")
        print_head(f"{size:g}B", *titles)
        rows = []
        for name in options.jobs:
            rows.append(_kept_or_measured(name, size, options))
            _print(rows[-1])
        print(f"\nGeometric mean of the ratios: {statistics.geometric_mean(row.speed('default') for row in rows):.2f}")
        if options.profile:
            _print_profiles(rows)
    if options.chart:
        from chart import draw

        draw(rows, options.chart)
