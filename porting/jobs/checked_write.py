"""Writing a plan into the staging folder, with the checks riding along a layer behind."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from porting.checks.evaluator import Evaluator
from porting.checks.folder import FolderCheck
from porting.checks.machine import Task, side_by_side
from porting.checks.rounding import with_rounded_codes
from porting.findings import Check
from porting.inputs import Inputs
from porting.jobs.common import SCANNED, ShardWriter
from porting.jobs.source_check import SourceCheck
from porting.pace import LEAD_BYTES
from porting.plan import Plan, Planner
from porting.plan.steps import Steps
from porting.processes import ProcessGroup
from porting.storage import LocalFolder
from porting.storage.remote import spooled
from porting.tensors import LazyTensor, Stored, walk
from porting.writer.staging import Staging
from porting.writer.trail import FollowedTrail, Trail

UNCHECKED = Check("logits", "skipped", "not checked, and neither was anything else (--no-verify)")
STEPS_UNDER_WAY = 3


def _source_bytes_under_way(plan: Plan, steps: Steps) -> int:
    """At most, between the writer and the slowest pass."""
    exact = sum(planned.exact.nbytes for planned in plan.tensors.values())
    return (LEAD_BYTES + STEPS_UNDER_WAY * max(steps.bytes)) * exact // sum(steps.bytes)


def spooling(plan: Plan, steps: Steps, staging: Staging) -> AbstractContextManager[object]:
    """So that what comes from a bucket is fetched once, for the writer and all passes."""
    leaves = walk(planned.exact for planned in plan.tensors.values())
    files = {leaf.file.whole for leaf in leaves if isinstance(leaf, Stored)}
    return spooled(files, _source_bytes_under_way(plan, steps), staging.root)


def followed_trail(
    on_disk: Mapping[str, LazyTensor], steps: Sequence[Sequence[str]], read_again: Collection[str], inputs: Inputs
) -> FollowedTrail:
    writer_computes = bool(inputs.overlays.all_adapters) or any(raw.dequantised for raw in inputs.raw)
    return FollowedTrail(on_disk, steps, read_again, inputs.threads, writer_computes)


@contextmanager
def riding_along(
    tasks: Sequence[Task], trail: FollowedTrail, plan: Plan, step_by_name: Mapping[str, int], threads: int
) -> Iterator[None]:
    """The passes find a bucket's bytes in the spool, so they need no threads for waiting."""
    with (
        trail.source_pages.watching(planned.exact for planned in plan.tensors.values()),
        side_by_side(tasks, trail.pace, step_by_name, threads),
    ):
        yield


def write_and_check(
    planner: Planner,
    plan: Plan,
    staging: Staging,
    processes: ProcessGroup,
    evaluator: Evaluator | None,
    add_side_files: Callable[[], None],
    trials: Sequence[Task] = (),
) -> tuple[list[Check], int]:
    """The checks, and the number of shards that an earlier run had finished."""
    inputs, is_first = planner.inputs, processes.rank == 0
    tensors = {name: planned.stored for name, planned in plan.tensors.items()}
    writer = ShardWriter(tensors, staging, inputs, processes)
    folder_check = None
    if evaluator:
        checked_plan = plan if inputs.options.reference else with_rounded_codes(plan)  # a reference may be exact
        folder_check = FolderCheck(planner, checked_plan, evaluator)
    trail, pace, tasks = Trail(), None, []
    steps = Steps.of(plan)
    # Several processes write whole shards each, and afterwards share the blocks of every pass.
    if folder_check and processes.size == 1:
        on_disk = writer.as_written()
        trail = followed_trail(on_disk, steps.names, set(plan.ties.values()), inputs)
        pace, tasks = trail.pace, [*folder_check.early_tasks(on_disk), *trials]

    with SourceCheck.watching(inputs, tensors.values(), is_first, pace) as source_check, ExitStack() as stack:
        with ExitStack() as riding:
            if isinstance(trail, FollowedTrail):
                stack.enter_context(spooling(plan, steps, staging))
                riding.enter_context(riding_along(tasks, trail, plan, steps.by_name, inputs.options.threads))
            writer.write(source_check.audit, trail)
            if is_first:
                add_side_files()
            processes.share(None)  # the others wait for the whole folder
            inputs.options.tell("Checking" if folder_check else "Finishing")
            loaded = folder_check.loaded(LocalFolder(staging.folder)) if folder_check else None
            source_result = source_check.result() if is_first else []
        checks = [*source_result, SCANNED, *loaded.checks()] if loaded else [UNCHECKED]
    processes.wait_for_all()  # the first is about to move the folder that the others read
    return checks, len(writer.resumed)
