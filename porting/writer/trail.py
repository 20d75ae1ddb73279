"""What becomes of written pages. They are sent to the disk at once, and freed when nobody will read them again."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence

from porting.pace import Pace
from porting.tensors import LazyTensor, Stored
from porting.tensors.coverage import Coverage, Span

FREEING_INTERVAL = 64 << 20


def _write_and_free(descriptor: int, start: int, stop: int) -> None:
    """Dirty pages start on their way to the disk, and those that have reached it leave the cache."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


class Trail:
    """Behind a writer whom nobody follows."""

    def before_write(self, name: str) -> None:
        pass

    def after_write(self, name: str, descriptor: int, offset: int, length: int) -> None:
        is_time_to_free = offset // FREEING_INTERVAL != (offset + length) // FREEING_INTERVAL
        _write_and_free(descriptor, 0 if is_time_to_free else offset, offset + length)

    def was_written_earlier(self, tensors: Mapping[str, LazyTensor]) -> None:
        pass

    def stop(self) -> None:
        pass


class FollowedTrail(Trail):
    """Readers follow the writer step by step."""

    def __init__(
        self, on_disk: Mapping[str, LazyTensor], steps: Sequence[Sequence[str]], read_again: Collection[str]
    ) -> None:
        """`read_again` are the tensors that the readers come back to at the end."""
        self._on_disk = on_disk
        self._steps = steps
        self._read_again = read_again
        self._step_of = {name: step for step, names in enumerate(steps) for name in names}
        self._passed: dict[str, Coverage] = {}
        self.pace = Pace([sum(on_disk[name].nbytes for name in names) for names in steps], self._free)

    def before_write(self, name: str) -> None:
        self.pace.wait_to_write(self._step_of[name])

    def after_write(self, name: str, descriptor: int, offset: int, length: int) -> None:
        _write_and_free(descriptor, offset, offset + length)
        self.pace.wrote(self._step_of[name], length)

    def was_written_earlier(self, tensors: Mapping[str, LazyTensor]) -> None:
        for name, tensor in tensors.items():
            self.pace.wrote(self._step_of[name], tensor.nbytes)

    def stop(self) -> None:
        self.pace.stop()

    def _free(self, step: int) -> None:
        """All that was passed in these files, since some pages were still on their way the last time."""
        paths = set()
        for name in self._steps[step]:
            tensor = self._on_disk[name]
            if isinstance(tensor, Stored) and tensor.nbytes and name not in self._read_again:
                paths.add(str(tensor.file.path))
                passed = self._passed.setdefault(str(tensor.file.path), Coverage())
                passed.add(Span(tensor.offset, tensor.offset + tensor.nbytes))
        for path in paths:
            with open(path, "rb") as file:
                for span in self._passed[path].spans:
                    _write_and_free(file.fileno(), span.start, span.stop)
