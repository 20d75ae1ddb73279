"""Whole-process time, peak resident memory and bytes read from the disk. Linux only."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PORT = [Path(sys.executable).with_name("port-model")]
UNTRAINED = "--allow-untrained"
"""The inputs are random, so the text check would fail. It still runs."""


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float
    core_seconds: float
    bytes_read: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def run(line, env=None):
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, line)), stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
        log.seek(0)
        said = log.read().decode(errors="replace")
    if status:
        raise SystemExit(f"{' '.join(map(str, line))} ended with {os.waitstatus_to_exitcode(status)}:\n{said[-2000:]}")
    return Usage(seconds, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime, usage.ru_inblock * 512)


def run_afresh(line, output, source, env=None):
    """Off the clock, the old output goes, the source comes into the page cache, and the disk catches up."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    warm(source)
    return run(line, env)


def medians(sides, rounds):
    """Each side is a function that gives a Usage. Every round begins with another side."""
    names = list(sides)
    results = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(astuple(sides[name]()))
    return {name: Usage(*map(statistics.median, zip(*runs))) for name, runs in results.items()}


def _files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def warm(folder):
    """All but the holes in sparse files. The bytes are really read, since a virtual machine's first touch is slow."""
    buffer = memoryview(bytearray(1 << 20))
    for path in _files(folder):
        with path.open("rb") as file, suppress(OSError):  # raised after the last data
            start = 0
            while True:
                start = os.lseek(file.fileno(), start, os.SEEK_DATA)
                stop = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                while start < stop:
                    start += os.preadv(file.fileno(), [buffer[: stop - start]], start)


def evict(folder):
    os.sync()
    for path in _files(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def only_free(gigabytes):
    """Another process holds the rest of the memory, which needs a machine without swap."""
    available = next(line for line in Path("/proc/meminfo").read_text().splitlines() if "MemAvailable" in line)
    held = int(available.split()[1]) * 1024 - int(gigabytes * 1e9)
    script = f"held = b'x' * {held}; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        try:
            yield
            assert holder.poll() is None, "the system took the memory back"
        finally:
            holder.kill()


def size_of(folder):
    return sum(path.stat().st_size for path in _files(folder))


def make(kind, folder, size):
    shutil.rmtree(folder, ignore_errors=True)
    run([sys.executable, HERE / "inputs.py", kind, folder, size])


def print_head(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
