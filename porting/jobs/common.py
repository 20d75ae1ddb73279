"""The steps that several commands share."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from porting.errors import BadInput, CheckFailed, EnvironmentFailure
from porting.findings import Check
from porting.inputs import Inputs
from porting.integrity import Audit
from porting.options import PathLike
from porting.processes import ProcessGroup
from porting.report import Report
from porting.storage.buckets import URL
from porting.tensors import LazyTensor
from porting.writer.output import Protected
from porting.writer.shards import Shard, lay_out, write_shard
from porting.writer.staging import Staging
from porting.writer.trail import Trail

SCANNED = Check("values", "passed", "no NaN or infinity in any tensor")


def output_path(given: PathLike) -> Path:
    if URL.fullmatch(os.fspath(given)):
        raise BadInput("OUTPUT must be a path on this machine. Write there, then copy the result into the bucket.")
    return Path(given).expanduser().resolve()


def protected(inputs: Inputs) -> Protected:
    return Protected(inputs.given_paths, [*inputs.used_files, *inputs.other_paths])


class ShardWriter:
    """Brings the staging folder's shards up to date."""

    def __init__(
        self, tensors: Mapping[str, LazyTensor], staging: Staging, inputs: Inputs, processes: ProcessGroup
    ) -> None:
        self._staging = staging
        self._inputs = inputs
        self._processes = processes
        self.shards, self._index = lay_out(tensors, inputs.options.shard_bytes)
        digests = [shard.digest for shard in self.shards]
        to_do = staging.prepare(self.shards, inputs.options.verify) if processes.rank == 0 else []
        names, agreed = processes.share(({shard.name for shard in to_do}, digests))
        if agreed != digests:
            raise EnvironmentFailure(
                "The processes see different files or options. Give all the same paths on a shared filesystem."
            )
        self._unfinished = [shard for shard in self.shards if shard.name in names]
        self.resumed = [shard for shard in self.shards if shard.name not in names]

    def as_written(self) -> dict[str, LazyTensor]:
        return {name: t for shard in self.shards for name, t in shard.as_written(self._staging.folder).items()}

    def _write_one(self, shard: Shard, trail: Trail, advance: Callable[[int], None]) -> None:
        staging, scan = self._staging, self._inputs.options.verify

        def wrote(count: int) -> None:
            advance(count)
            staging.wrote(shard, count)

        crc = write_shard(shard, staging.folder, self._inputs.threads, scan, trail, wrote)
        staging.finish(shard, scan, crc)

    def write(self, audit: Audit, trail: Trail) -> None:
        staging, processes, options = self._staging, self._processes, self._inputs.options

        def write_own(advance: Callable[[int], None]) -> None:
            for shard in processes.own_share(self._unfinished):
                self._write_one(shard, trail, advance)
            if processes.rank:
                staging.wait_for_disk()

        for shard in self.resumed:
            trail.was_written_earlier(shard.tensors)
        total = sum(shard.size - len(shard.header) for shard in self._unfinished)
        processes.work(write_own, lambda done: options.tell("Writing", done, total))
        progress_of_others = processes.gather(audit.progress())[1:]
        if processes.rank == 0:
            for progress in progress_of_others:
                audit.add_progress(progress)
            staging.add_files(self._index)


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
