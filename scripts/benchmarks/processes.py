"""One process against two, each with one thread, and the rates at which they write and check."""

import os
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from timing import UNTRAINED, Usage, make, medians, print_head, print_row, run, warm


def _launched(line, count, output, source):
    """As torchrun starts them. The memory is the largest process's, and the processor time the least busy one's."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    warm(source)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = [common | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": 1} for rank in range(count)]
    environments = [os.environ | {name: str(value) for name, value in rank.items()} for rank in ranks]
    cores = sorted(os.sched_getaffinity(0))
    lines = [["taskset", "-c", core, *line] for core in cores[:count]]
    with ThreadPoolExecutor(count) as pool:
        usages = list(pool.map(run, lines, environments))
    return Usage(
        max(usage.seconds for usage in usages),
        max(usage.megabytes for usage in usages),
        min(usage.core_seconds for usage in usages),
        sum(usage.bytes_read for usage in usages),
    )


def measure(options):
    source, output = options.work / "input", options.work / "ours"
    billions = options.billions[-1]
    make("meta", source, billions)
    line = [sys.executable, "-m", "porting", source, output, "--workers", 1, "--max-shard-size", "500MB"]
    sides = {
        f"{count}, {title}": partial(_launched, [*line, flag], count, output, source)
        for count in (1, 2)
        for title, flag in (("default run", UNTRAINED), ("unchecked", "--no-verify"))
    }
    print_head(f"Processes (Meta, {billions:g}B)", "Time and memory", "Processor time of the least busy")
    for title, usage in medians(sides, options.rounds).items():
        print_row(title, usage, f"{usage.core_seconds:.1f} s")
