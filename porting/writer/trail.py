"""What becomes of written pages. They go to the disk in the background, and are freed when nobody needs them."""

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePath

from porting.pace import Pace
from porting.storage.pages import free_pages
from porting.tensors import LazyTensor, Stored
from porting.tensors.coverage import Coverage, Span
from porting.writer.source_pages import SourcePages

OPEN_SHARDS = 8
"""Earlier ones were freed long ago."""
FLUSH_BYTES = 32 << 20
MOST_UNFLUSHED_BYTES = 128 << 20
"""Beyond this the writer waits for the disk, since a page that is used again is cheaper than a fresh one."""


class Trail:
    """Behind a writer whom nobody follows."""

    def __init__(self) -> None:
        self._flusher = ThreadPoolExecutor(1)
        self.flush_under_way: Future[None] | None = None
        self._unflushed_bytes = 0
        self._unflushed_files: set[Path] = set()
        self._lock = threading.Lock()
        self.turn: AbstractContextManager[object] = nullcontext()
        """Held while a block is worked out."""

    def before_write(self, name: str) -> None:
        pass

    def after_write(self, name: str, path: Path, length: int) -> None:
        with self._lock:
            self._unflushed_bytes += length
            self._unflushed_files.add(path)
            is_disk_busy = self.flush_under_way is not None and not self.flush_under_way.done()
            if self._unflushed_bytes < (MOST_UNFLUSHED_BYTES if is_disk_busy else FLUSH_BYTES):
                return
            if self.flush_under_way:
                self.flush_under_way.result()
            self.flush_under_way = self._flusher.submit(self._flush_files, self._unflushed_files)
            self._unflushed_bytes = 0
            self._unflushed_files = set()

    def _flush_files(self, paths: Iterable[Path]) -> None:
        for path in paths:
            with path.open("rb") as file:
                os.fsync(file.fileno())
            self._after_flush(path)

    def _after_flush(self, path: Path) -> None:
        free_pages(path, [(0, path.stat().st_size)])

    def was_written_earlier(self, tensors: Mapping[str, LazyTensor]) -> None:
        pass

    def stop(self) -> None:
        pass


class FollowedTrail(Trail):
    """Readers follow the writer step by step."""

    def __init__(
        self,
        on_disk: Mapping[str, LazyTensor],
        steps: Sequence[Sequence[str]],
        read_again: Collection[str],
        threads: int,
        writer_computes: bool,
    ) -> None:
        """The readers come back to `read_again` at the end. A writer that only waits for the disk takes no turns."""
        super().__init__()
        self._on_disk = on_disk
        self._steps = steps
        self._read_again = read_again
        self._step_of = {name: step for step, names in enumerate(steps) for name in names}
        self._passed: dict[PurePath, Coverage] = {}
        self.source_pages = SourcePages()
        self.pace = Pace([sum(on_disk[name].nbytes for name in names) for names in steps], self._mark_passed, threads)
        if writer_computes:
            self.turn = self.pace.turn

    def before_write(self, name: str) -> None:
        step = self._step_of[name]
        self.pace.wait_to_write(step)
        self.source_pages.latest_step = max(step, self.source_pages.latest_step)

    def after_write(self, name: str, path: Path, length: int) -> None:
        self.pace.wrote(self._step_of[name], length)
        super().after_write(name, path, length)

    def _after_flush(self, path: Path) -> None:
        """This runs in the flusher's thread, so no reader waits for it."""
        for passed_path, passed in list(self._passed.items())[-OPEN_SHARDS:]:
            free_pages(passed_path, [(span.start, span.stop) for span in list(passed.spans)])

    def was_written_earlier(self, tensors: Mapping[str, LazyTensor]) -> None:
        for name, tensor in tensors.items():
            self.pace.wrote(self._step_of[name], tensor.nbytes)

    def stop(self) -> None:
        self.pace.stop()

    def _mark_passed(self, step: int) -> None:
        self.source_pages.free_through(step)
        for name in self._steps[step]:
            tensor = self._on_disk[name]
            if isinstance(tensor, Stored) and tensor.nbytes and name not in self._read_again:
                passed = self._passed.setdefault(tensor.file.path, Coverage())
                passed.add(Span(tensor.offset, tensor.offset + tensor.nbytes))
