"""What becomes of written pages. They go to the disk in the background, and are freed when nobody needs them."""

import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path, PurePath

from porting.pace import Pace
from porting.storage.pages import Ranges, free_pages
from porting.tensors import LazyTensor, Stored
from porting.tensors.coverage import Coverage, Span
from porting.writer.source_pages import SourcePages

RELEASE_BYTES = 32 << 20
EARLIER_FILES = 8
"""Of those that are no longer written, so many may still have pages on their way to the disk."""


class Trail:
    """Behind a writer whom nobody follows. It gives advice, and never waits for a sync."""

    def __init__(self) -> None:
        self._new_bytes = 0
        self._new_files: set[Path] = set()
        self._earlier_files: deque[Path] = deque(maxlen=EARLIER_FILES)
        self._lock = threading.Lock()
        self.turn: AbstractContextManager[object] = nullcontext()
        """Held while a block is worked out."""

    def before_write(self, name: str) -> None:
        pass

    def after_write(self, name: str, path: Path, length: int) -> None:
        with self._lock:
            self._new_bytes += length
            self._new_files.add(path)
            if self._new_bytes < RELEASE_BYTES:
                return
            files = self._new_files.union(self._earlier_files)
            self._earlier_files.extend(self._new_files.difference(self._earlier_files))
            self._new_bytes = 0
            self._new_files = set()
        # The first advice sends a page to the disk, and a later one frees it. A full queue holds the writer back here.
        for file in files:
            free_pages(file, self._unneeded(file))

    def _unneeded(self, path: Path) -> Ranges:
        return [(0, path.stat().st_size)]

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

    def _unneeded(self, path: Path) -> Ranges:
        passed = self._passed.get(path, Coverage())
        return [(span.start, span.stop) for span in list(passed.spans)]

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
