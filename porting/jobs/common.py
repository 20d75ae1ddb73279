"""The steps that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from porting.errors import BadInput, CheckFailed, EnvironmentFailure
from porting.findings import Check
from porting.inputs import Inputs
from porting.integrity import Audit
from porting.options import PathLike
from porting.report import Report
from porting.storage.buckets import URL
from porting.tensors import LazyTensor, single_threaded
from porting.writer.output import Protected
from porting.writer.processes import ProcessGroup
from porting.writer.shards import lay_out, write_shard
from porting.writer.staging import Staging

SCANNED = Check("values", "passed", "no NaN or infinity in any tensor")


def output_path(given: PathLike) -> Path:
    if URL.fullmatch(os.fspath(given)):
        raise BadInput("OUTPUT must be a path on this machine. Write there, then copy the result into the bucket.")
    return Path(given).expanduser().resolve()


def protected(inputs: Inputs) -> Protected:
    return Protected(inputs.given_paths, [*inputs.used_files, *inputs.other_paths])


def write_weights(
    tensors: Mapping[str, LazyTensor], staging: Staging, inputs: Inputs, processes: ProcessGroup, audit: Audit
) -> int:
    """Returns the number of shards that an earlier run had finished."""
    options = inputs.options
    shards, index = lay_out(tensors, options.shard_bytes)
    digests = [shard.digest for shard in shards]
    to_do = [shard.name for shard in staging.prepare(shards, options.verify)] if processes.rank == 0 else []
    to_do, agreed = processes.share((to_do, digests))
    if agreed != digests:
        raise EnvironmentFailure(
            "The processes see different files or options. Give all the same paths on a shared filesystem."
        )
    unfinished = [shard for shard in shards if shard.name in set(to_do)]

    def write_own(advance: Callable[[int], None]) -> None:
        for shard in unfinished[processes.rank :: processes.size]:
            crc = write_shard(shard, staging.folder, inputs.threads, options.verify, advance)
            staging.finish(shard, options.verify, crc)
        if processes.rank:
            staging.wait_for_disk()

    total = sum(shard.size - len(shard.header) for shard in unfinished)
    with single_threaded():
        processes.work(write_own, lambda done: options.tell("Writing", done, total))
    progress_of_others = processes.gather(audit.progress())[1:]
    if processes.rank == 0:
        for progress in progress_of_others:
            audit.add_progress(progress)
        staging.add_files(index)
    return len(shards) - len(unfinished)


def raise_if_failed(report: Report, afterword: str = "") -> None:
    if not report.ok:
        failed = [
            f"The {check.name} check failed: {check.detail}" for check in report.checks if check.status == "failed"
        ]
        if afterword:
            failed.append(afterword)
        error = CheckFailed("\n".join(failed))
        error.report = report
        raise error
