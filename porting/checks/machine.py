"""Where the checks run: the device, the threads and the processes, and the pace that they keep with the writer."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate

import torch

from porting.errors import BadInput, cause_of
from porting.forward.chores import Chore, Crew
from porting.forward.meeting import Meeting, Seat
from porting.options import Options
from porting.pace import Pace, Reader
from porting.plan.steps import Steps
from porting.processes import ProcessGroup
from porting.tensors import LazyTensor, Workers, worker_pool

Task = Callable[[], object]


@dataclass(frozen=True)
class Following:
    reader: Reader
    step_by_name: Mapping[str, int]
    threads: int
    """This task's share."""
    meeting: Meeting


_following: ContextVar[Following | None] = ContextVar("following", default=None)
"""Set in a thread whose task keeps pace with others."""


def reach(names: Iterable[str], seat: Seat | None = None) -> None:
    """Call this before the tensors with these names are read."""
    following = _following.get()
    if following is None:
        return
    steps = {following.step_by_name[name] for name in names if name in following.step_by_name}
    for step in sorted(steps):
        if seat:
            seat.meeting.move(seat, step)
        following.reader.wait_for(step)


def _follow(task: Task, following: Following) -> None:
    """A task keeps its result for whoever asks again. If it raised, that later call raises too."""
    _following.set(following)
    try:
        with suppress(Exception):
            task()
    finally:
        following.reader.pace.remove(following.reader)


@contextmanager
def side_by_side(tasks: Sequence[Task], pace: Pace, step_by_name: Mapping[str, int], threads: int) -> Iterator[None]:
    """The tasks run while the block does, each in a thread, and are finished after it."""
    with worker_pool(len(tasks) or 1) as pool:
        meeting = Meeting()
        readers = [pace.new_reader() for _ in tasks]
        running = [
            pool.submit(_follow, task, Following(reader, step_by_name, -(-threads // len(tasks)), meeting))
            for task, reader in zip(tasks, readers)
        ]
        try:
            yield
            wait(running)
        finally:
            pace.stop()


@dataclass(frozen=True)
class Machine:
    device: torch.device
    pool: Executor
    threads: int
    processes: ProcessGroup
    options: Options

    @classmethod
    @contextmanager
    def open(cls, options: Options, threads: int, processes: ProcessGroup | None = None) -> Iterator[Machine]:
        try:
            device = torch.zeros(1, device=options.device).device
            torch.zeros(1, device=device).cpu()
        except (AssertionError, RuntimeError, ImportError) as error:
            raise BadInput(f"--device {options.device} cannot be used ({cause_of(error)}). Use cpu.") from error
        with (
            worker_pool(threads) as pool,
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            yield cls(device, pool, threads, processes or ProcessGroup(), options)

    @property
    def workers(self) -> Workers:
        following = _following.get()
        return Workers(self.pool, following.threads if following else self.threads)

    def fill(self, chore: Chore, seat: Seat | None) -> None:
        following = _following.get()
        turn = following.reader.pace.turn if following else nullcontext()
        crew = Crew(self.workers, self.threads, self.processes, turn)
        if seat:
            seat.meeting.fill(seat, chore, crew)
        else:
            crew.fill([chore])

    def seat(self, weights: Iterable[LazyTensor]) -> AbstractContextManager[Seat | None]:
        """A block that is shared stays in the processor's memory, where its overlays are added."""
        following = _following.get()
        return following.meeting.seat(weights) if following and self.device.type == "cpu" else nullcontext()

    def run_together(self, tasks: Sequence[Task], steps: Steps, stage: str) -> None:
        """On tensors that are all there. Several processes must keep one order, so they leave the tasks for later."""
        if self.processes.size > 1:
            return
        done = list(accumulate(steps.bytes))

        def tell(step: int) -> None:
            self.options.tell(stage, done[step], done[-1])

        pace = Pace(steps.bytes, tell, self.threads, is_written=True)
        self.options.tell(stage, 0, done[-1])
        with side_by_side(tasks, pace, steps.by_name, self.threads):
            pass

    def progress(self, stage: str, total: int) -> Callable[[LazyTensor], None]:
        """A task that keeps pace with others is silent, since one bar shows them all."""
        if _following.get():
            return lambda tensor: None
        done = 0

        def advance(tensor: LazyTensor) -> None:
            nonlocal done
            done += tensor.nbytes
            self.options.tell(stage, min(done, total), total)

        self.options.tell(stage, 0, total)
        return advance
