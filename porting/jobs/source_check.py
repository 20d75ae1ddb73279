"""The `source` check: all that the inputs' own files can show, found while a job reads them."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from porting.errors import CheckFailed, Damaged, counted
from porting.findings import Check
from porting.inputs import Inputs
from porting.integrity import Audit
from porting.pace import Pace, Reader, Stopped
from porting.sources.base import Checksum
from porting.tensors import LazyTensor, single_threaded

MOST_PACED_CHECKSUMS = 64


def _verify(checksum: Checksum, reader: Reader | None) -> None:
    """A checksum goes through its file in order, which is roughly the order of the model."""
    if reader is None:
        checksum(lambda share: None)
        return
    try:
        checksum(lambda share: reader.wait_for(reader.pace.step_at(share)))
    finally:
        reader.pace.remove(reader)


class SourceCheck:
    def __init__(self, inputs: Inputs) -> None:
        options = inputs.options
        self.audit = Audit(options.verify, inputs.threads)
        self._checksums = [check for raw in inputs.raw for check in raw.checksums] if options.verify else []
        self._running: list[Future[None]] = []

    @classmethod
    @contextmanager
    def watching(
        cls, inputs: Inputs, tensors: Iterable[LazyTensor], is_first: bool = True, pace: Pace | None = None
    ) -> Iterator[SourceCheck]:
        """Of several processes, only the first verifies whole files and gives the result."""
        check = cls(inputs)
        check.audit.watch(tensors)
        # A checksum that needs the bytes in order runs beside the job, which reads the same pages.
        keeps_pace = pace is not None and 0 < len(check._checksums) <= MOST_PACED_CHECKSUMS
        pool = ThreadPoolExecutor(len(check._checksums) if keeps_pace else inputs.threads)
        for checksum in check._checksums if is_first else ():
            check._running.append(pool.submit(_verify, checksum, pace.new_reader() if pace and keeps_pace else None))
        try:
            yield check
        except CheckFailed:
            if is_first:
                check.result()  # damage that a checksum can name is the first cause
            raise
        except Damaged:
            check.audit.require_unchanged()
            raise
        finally:
            if pace:
                pace.stop()
            pool.shutdown(wait=False, cancel_futures=True)

    def result(self) -> list[Check]:
        """Nothing where the files carry no checksums and no copies."""
        with single_threaded():
            self.audit.complete()
        for checksum, running in zip(self._checksums, self._running):
            try:
                running.result()
            except Stopped:  # the writer failed, and this may be why
                _verify(checksum, None)
        findings = []
        if checksums := self.audit.crcs + len(self._checksums):
            findings.append(f"{counted(checksums, 'checksum')} in its files verified")
        if self.audit.copies:
            findings.append(f"the copies of {counted(self.audit.copies, 'tensor')} compared whole")
        if not findings:
            return []
        return [Check("source", "passed", ", and ".join(findings))]
