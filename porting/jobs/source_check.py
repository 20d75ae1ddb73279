"""The `source` check: all that the inputs' own files can show, found while a job reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from porting.errors import CheckFailed, Damaged, counted
from porting.findings import Check
from porting.inputs import Inputs
from porting.integrity import Audit
from porting.tensors import LazyTensor, single_threaded


class SourceCheck:
    def __init__(self, inputs: Inputs) -> None:
        options = inputs.options
        self.audit = Audit(options.verify, inputs.threads)
        self._checksums = [check for raw in inputs.raw for check in raw.checksums] if options.verify else []
        self._running: Iterator[None] | None = None

    @classmethod
    @contextmanager
    def watching(cls, inputs: Inputs, tensors: Iterable[LazyTensor], is_first: bool = True) -> Iterator[SourceCheck]:
        """Of several processes, only the first verifies whole files and gives the result."""
        pool = ThreadPoolExecutor(inputs.threads)
        check = cls(inputs)
        check.audit.watch(tensors)
        if is_first:  # a checksum that needs the bytes in order runs beside the job, which reads the same pages
            check._running = pool.map(lambda verify: verify(), check._checksums)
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
            pool.shutdown(wait=False, cancel_futures=True)

    def result(self) -> list[Check]:
        """Nothing where the files carry no checksums and no copies."""
        with single_threaded():
            self.audit.complete()
        list(self._running or ())
        findings = []
        if checksums := self.audit.crcs + len(self._checksums):
            findings.append(f"{counted(checksums, 'checksum')} in its files verified")
        if self.audit.copies:
            findings.append(f"the copies of {counted(self.audit.copies, 'tensor')} compared whole")
        if not findings:
            return []
        return [Check("source", "passed", ", and ".join(findings))]
