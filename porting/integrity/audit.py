"""Checking CRCs and copies on the blocks that a job reads anyway, and then on whatever it did not read."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from zlib_ng import zlib_ng

from porting.errors import damaged
from porting.integrity.zeros import refuse_torn_rows
from porting.storage import File, each
from porting.tensors import Agreed, Crc, LazyTensor, Stored, walk
from porting.tensors.coverage import Coverage, Span

STEP_BYTES = 2 << 20


def _steps(gaps: list[Span], length: int) -> Iterator[tuple[int, int]]:
    for gap in gaps:
        for start in range(gap.start, gap.stop, length):
            yield start, min(length, gap.stop - start)


class _RunningCrc:
    def __init__(self, recorded: Crc) -> None:
        self.recorded = recorded
        self.seen = Coverage()

    def see(self, offset: int, data: memoryview) -> None:
        for gap in self.seen.gaps(offset, offset + len(data)):
            crc = zlib_ng.crc32(data[gap.start - offset : gap.stop - offset])
            self.seen.add(Span(gap.start, gap.stop, crc))

    def _read(self, offset: int, length: int) -> None:
        self.see(offset, memoryview(self.recorded.file.bytes_at(offset, length)))

    def remaining_reads(self) -> list[Callable[[], object]]:
        gaps = self.seen.gaps(0, self.recorded.file.size)
        return [partial(self._read, *step) for step in _steps(gaps, STEP_BYTES)]

    def conclude(self) -> None:
        file = self.recorded.file
        if self.seen.spans != [Span(0, file.size, self.recorded.expected)]:
            raise damaged(file, f"{file.size:,} of its bytes do not match their CRC")


def _remaining_comparisons(tensor: Agreed) -> list[Callable[[], object]]:
    flat = tensor.reshape([tensor.numel])

    def compare(first: int, count: int) -> None:
        flat.read((first,), (count,))

    steps = _steps(tensor.compared.gaps(0, tensor.numel), STEP_BYTES // tensor.dtype.itemsize)
    return [partial(compare, *step) for step in steps]


class Audit:
    """Call `watch` before the tensors are read, and `complete` afterwards. Without `verify` it only compares copies."""

    def __init__(self, verify: bool, threads: int) -> None:
        self._verify, self._threads = verify, threads
        self._walked: set[LazyTensor] = set()
        self._crcs: dict[Crc, _RunningCrc] = {}
        self._open_crcs: list[_RunningCrc] = []
        self._open_copies: list[Agreed] = []
        self._files: set[File] = set()
        self.copies = 0

    @property
    def crcs(self) -> int:
        return len(self._crcs)

    def watch(self, tensors: Iterable[LazyTensor]) -> None:
        for tensor in walk(tensors, self._walked):
            if isinstance(tensor, Agreed):
                self._open_copies.append(tensor)
                self.copies += 1
            elif isinstance(tensor, Stored):
                self._files.add(tensor.file.whole)
                if self._verify:
                    tensor.watchers.append(self._watcher(tensor))

    def _watcher(self, tensor: Stored) -> Callable[[int, memoryview], None]:
        if tensor.crc is None:
            return partial(refuse_torn_rows, tensor)
        if tensor.crc not in self._crcs:
            self._crcs[tensor.crc] = _RunningCrc(tensor.crc)
            self._open_crcs.append(self._crcs[tensor.crc])
        return self._crcs[tensor.crc].see

    def _coverages(self) -> list[Coverage]:
        return [crc.seen for crc in self._open_crcs] + [tensor.compared for tensor in self._open_copies]

    def progress(self) -> list[list[Span]]:
        """What this process has seen, for another that watches the same tensors."""
        return [coverage.spans for coverage in self._coverages()]

    def add_progress(self, progress: list[list[Span]]) -> None:
        for coverage, spans in zip(self._coverages(), progress, strict=True):
            for span in spans:
                coverage.add(span)

    def _run(self, reads: list[Callable[[], object]]) -> None:
        if reads:
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(lambda read: read(), reads))

    def require_unchanged(self) -> None:
        each(lambda file: file.require_unchanged(), list(self._files))

    def complete(self) -> None:
        # Comparing copies reads their bytes, which leaves less for the CRCs.
        self._run([read for tensor in self._open_copies for read in _remaining_comparisons(tensor)])
        self._run([read for crc in self._open_crcs for read in crc.remaining_reads()])
        self.require_unchanged()
        for crc in self._open_crcs:
            crc.conclude()
        self._open_crcs, self._open_copies = [], []
