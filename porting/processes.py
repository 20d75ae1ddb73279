"""Several processes on one filesystem, as torchrun or `accelerate launch` starts them."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any

import torch

from porting.errors import EnvironmentFailure

Advance = Callable[[int], None]


class ProcessGroup:
    """One process alone."""

    rank, size = 0, 1

    def share(self, value: Any) -> Any:
        """The first process's value."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Every process's value."""
        return [value]

    def wait_for_all(self) -> None:
        self.gather(None)

    def own_share[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        """Over all processes."""
        return values

    def work(self, task: Callable[[Advance], None], progress: Callable[[int], None]) -> None:
        """Run each process's task to its end. `progress` hears the bytes that all have written."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress(done)

        task(advance)

    def part(self) -> None:
        """Wait for the first process to finish. A node that left early could take the launcher's rendezvous with it."""


class LaunchedGroup(ProcessGroup):
    def __init__(self) -> None:
        from accelerate import PartialState

        # The others wait while the first process pushes. A death is seen at once, as a closed connection.
        self._state = PartialState(cpu=True, backend="gloo", timeout=timedelta(days=7))
        self.rank, self.size = self._state.process_index, self._state.num_processes

    def _together(self, step: Callable[[], Any]) -> None:
        try:
            step()
        except RuntimeError as error:
            raise EnvironmentFailure("Another process failed or died. Start the job again to resume.") from error

    def share(self, value: Any) -> Any:
        held = [value]
        self._together(lambda: torch.distributed.broadcast_object_list(held))
        return held[0]

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self._together(lambda: torch.distributed.all_gather_object(values, value))
        return values

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        on_cpu = values.cpu()
        self._together(lambda: torch.distributed.all_reduce(on_cpu))
        return on_cpu.to(values.device)

    def work(self, task: Callable[[Advance], None], progress: Callable[[int], None]) -> None:
        done, stopped = 0, threading.Event()

        def advance(count: int) -> None:
            nonlocal done
            if stopped.is_set():
                raise InterruptedError
            done += count

        with ThreadPoolExecutor(1) as pool:
            try:
                running, busy = pool.submit(task, advance), self.size
                while busy:
                    wait([running], timeout=0.25)
                    if finished := running.done():
                        running.result()
                    busy, written = self.summed(torch.tensor([not finished, done])).tolist()
                    progress(written)
            finally:
                stopped.set()

    def part(self) -> None:
        self.share(None)
        self._state.destroy_process_group()


def process_group(launched: bool) -> ProcessGroup:
    return LaunchedGroup() if launched else ProcessGroup()
