"""Progress on stderr: a bar in a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from porting.options import Notice, Progress

SECONDS_BETWEEN_LINES = 15


@contextmanager
def plain_progress() -> Iterator[Progress]:
    last = time.monotonic()

    def tell(stage: str, done: int, total: int) -> None:
        nonlocal last
        if isinstance(stage, Notice):
            print(stage, file=sys.stderr, flush=True)
        elif total and time.monotonic() - last > SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{stage}: {done / 1e9:.1f} of {total / 1e9:.1f} GB", file=sys.stderr, flush=True)

    yield tell


@contextmanager
def progress_bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = [progress.SpinnerColumn(), progress.TextColumn("{task.description}", markup=False)]
    amounts = [progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()]
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        current, task = ("Starting", 0), bar.add_task("Starting", total=None)

        def tell(stage: str, done: int, total: int) -> None:
            nonlocal current
            if current != (stage, total):
                current = (stage, total)
                bar.columns = (*columns, *amounts) if total else tuple(columns)
                bar.reset(task, description=stage, total=total or 1)
            bar.update(task, completed=done)

        yield tell
