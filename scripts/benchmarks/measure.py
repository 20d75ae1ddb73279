"""Whole-process time, peak resident memory and bytes read from the disk. Linux only."""

import os
import shutil
import subprocess
import tempfile
import time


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
    return {"seconds": seconds, "megabytes": usage.ru_maxrss * 1024 / 1e6, "read": usage.ru_inblock * 512, "said": said}


def best(line, output, repeats, env=None):
    """The fastest run and the highest peak. The page cache is flushed to the disk between runs, off the clock."""
    runs = []
    for _ in range(repeats):
        shutil.rmtree(output, ignore_errors=True)
        os.sync()
        runs.append(run(line, env))
    return {"seconds": min(r["seconds"] for r in runs), "megabytes": max(r["megabytes"] for r in runs)}


def evict(folder):
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
