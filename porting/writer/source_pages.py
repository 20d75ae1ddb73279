"""Freeing the pages of a source that does not fit the cache, once all who read them have passed.

The system keeps a page that was read twice, and would rather drop those that still wait for their second read.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePath

from porting.storage import LocalFile
from porting.storage.pages import cache_room, free_pages
from porting.storage.parts import start_in_whole
from porting.tensors import LazyTensor, Stored, walk
from porting.tensors.coverage import Coverage, Span


class SourcePages:
    def __init__(self) -> None:
        self.latest_step = 0
        """That the writer has begun. No read is for a later one."""
        self._reads: deque[tuple[int, PurePath, Span]] = deque()

    @contextmanager
    def watching(self, tensors: Iterable[LazyTensor]) -> Iterator[None]:
        leaves = [leaf for leaf in walk(tensors) if isinstance(leaf, Stored)]
        watchers = {}
        if sum(leaf.nbytes for leaf in leaves) > cache_room():
            for leaf in leaves:
                if isinstance(leaf.file.whole, LocalFile) and (start := start_in_whole(leaf.file)) is not None:
                    watchers[leaf] = partial(self._note, leaf.file.whole.path, start)
                    leaf.watchers.append(watchers[leaf])
        try:
            yield
        finally:
            for leaf, watcher in watchers.items():
                leaf.watchers.remove(watcher)

    def _note(self, path: PurePath, start: int, offset: int, data: memoryview) -> None:
        self._reads.append((self.latest_step, path, Span(start + offset, start + offset + len(data))))

    def free_through(self, step: int) -> None:
        passed: dict[PurePath, Coverage] = {}
        while self._reads and self._reads[0][0] <= step:
            _, path, span = self._reads.popleft()
            passed.setdefault(path, Coverage()).add(span)
        for path, coverage in passed.items():
            free_pages(path, [(span.start, span.stop) for span in coverage.spans])
