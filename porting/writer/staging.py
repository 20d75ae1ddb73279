"""The folder in which an output grows, so that it appears whole or not at all, and can be resumed."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from porting.errors import BadInput, Damaged, EnvironmentFailure
from porting.model_files import crc_digest, digest_of_file
from porting.storage import File, LocalFile
from porting.version import VERSION
from porting.writer.output import DONE, Output, Protected, files_below
from porting.writer.shards import Shard

SUFFIX = ".port-staging"
PARTS = ("lock", "model", "finished", "previous")
SPARE_BYTES = 64 << 20
"""For the tokenizer and the other small files."""
EARLY_SYNC_BYTES = 256 << 20


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _took(descriptor: int, lock: Path) -> bool:
    """The last holder may have removed the file between our opening and our locking it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), lock.stat())
    except BlockingIOError, FileNotFoundError:
        return False


def _pieces(content: Any) -> Iterable[bytes | bytearray]:
    """A file to copy, bytes, text, or values for JSON."""
    if isinstance(content, File):
        return content.pieces()
    if isinstance(content, bytes):
        return [content]
    text = content if isinstance(content, str) else json.dumps(content, indent=2, sort_keys=True) + "\n"
    return [text.encode(errors="replace")]


class Busy(EnvironmentFailure):
    """Another run holds the lock."""


class Staging:
    def __init__(self, output: Output, root: Path | None = None) -> None:
        self.output = output
        inside, beside = output.path / SUFFIX, output.path.parent / (output.path.name + SUFFIX)
        self.root = root or (inside if output.must_stay_in_place or inside.exists() else beside)
        self._lock, self.folder, self._finished, self._previous = (self.root / name for name in PARTS)
        self._syncer = ThreadPoolExecutor(1)
        self._syncs: list[Future[None]] = []
        self._unsynced_bytes = 0

    @contextmanager
    def locked(self, inputs: Protected) -> Iterator[None]:
        """Afterwards the staging folder stays only if it holds finished work."""
        # After a kill, the staging folder is tidied before the output is judged.
        if not self._previous.exists() or any(Path(path).is_relative_to(self.root) for path in inputs.given):
            self.output.check(inputs, self.root)
        present = {path.name for path in self.root.glob("*")}
        if self.root.is_symlink() or (present and not {"lock"} <= present <= set(PARTS)):
            raise BadInput(f"{self.root} is in the way, and is not ours. Move it, or choose another output.")
        self.root.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            if not _took(lock.fileno(), self._lock):
                raise Busy(f"Another run is writing {self.output.path}. Wait for it, or choose another.")
            try:
                self.output.restore(self.folder, self._previous)
                self.output.check(inputs, self.root)
                yield
            except Damaged:
                # A mended file may keep its size and time, so its shards would look finished.
                self._syncer.shutdown()
                shutil.rmtree(self._finished, ignore_errors=True)
                raise
            finally:
                self._syncer.shutdown()
                self.output.restore(self.folder, self._previous)
                if not any(self._holds(mark.name) for mark in self._finished.glob("*")):
                    self._remove_previous()
                    for part in (self._finished, self.folder):
                        shutil.rmtree(part, ignore_errors=True)
                    self._lock.unlink()
                    lock.close()
                    with suppress(OSError):  # another run may have begun
                        self.root.rmdir()

    def _remove_previous(self) -> None:
        """The mark goes last, or a kill would leave what looks like files to put back."""
        for path in self._previous.glob("*"):
            if path.name != DONE:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        shutil.rmtree(self._previous, ignore_errors=True)

    def _stamp(self, name: str) -> str:
        status = (self.folder / name).stat()
        return f"{VERSION} {status.st_ino} {status.st_size} {status.st_mtime_ns}"

    def _holds(self, name: str, digest: str = "", scanned: bool = False) -> bool:
        try:
            stamp, recorded, was_scanned, _crc = (self._finished / name).read_text().split("\n")
            return stamp == self._stamp(name) and digest in ("", recorded) and (bool(was_scanned) or not scanned)
        except FileNotFoundError, ValueError:
            return False

    def prepare(self, shards: list[Shard], scan: bool) -> list[Shard]:
        """Clear away all but the shards that are already right, and return the others."""
        kept = {shard.name for shard in shards if self._holds(shard.name, shard.digest, scan)}
        self._remove_previous()
        for folder in (self._finished, self.folder):
            folder.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if path.name not in kept:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.output.lend_permissions(self.folder)
        to_do = [shard for shard in shards if shard.name not in kept]
        self._require_room(sum(shard.size for shard in to_do))
        return to_do

    def _require_room(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free
        if (wanted := needed + min(needed, SPARE_BYTES)) > free:
            raise EnvironmentFailure(
                f"{self.root.parent} has {free / 1e6:,.1f} MB free, and the output needs {wanted / 1e6:,.1f} MB. "
                "Make room, or choose another disk."
            )

    def wrote(self, shard: Shard, count: int) -> None:
        """Sync in the background now and then. A disk may hold gigabytes back, which the last sync would wait for."""
        self._unsynced_bytes += count
        is_syncing = bool(self._syncs) and not self._syncs[-1].done()
        if self._unsynced_bytes >= EARLY_SYNC_BYTES and not is_syncing:
            self._unsynced_bytes = 0
            self._syncs.append(self._syncer.submit(sync, self.folder / shard.name))

    def finish(self, shard: Shard, scanned: bool, crc: int) -> None:
        """Record a shard once it is on the disk. The next shard, or the checks, go on meanwhile."""
        earlier_syncs = self._syncs.copy()

        def record() -> None:
            for earlier in earlier_syncs:
                earlier.result()  # the system tells of a lost write only once
            sync(self.folder / shard.name)
            lines = [self._stamp(shard.name), shard.digest, "scanned" if scanned else "", crc_digest(crc)]
            (self._finished / shard.name).write_text("\n".join(lines))

        self._syncs.append(self._syncer.submit(record))

    def wait_for_disk(self) -> None:
        for pending in self._syncs:
            pending.result()

    def add_files(self, files: Mapping[str, Any]) -> None:
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as stream:
                stream.writelines(_pieces(content))

    def digests(self) -> dict[str, str]:
        """Of all that the folder holds now. A shard's was made as it was written."""
        self.wait_for_disk()
        digests = {}
        for name in files_below(self.folder):
            mark = self._finished / name
            is_shard = mark.is_file()
            digests[name] = (
                mark.read_text().split("\n")[-1] if is_shard else digest_of_file(LocalFile.at(self.folder / name))
            )
        return digests

    def publish(self) -> None:
        self.wait_for_disk()
        for path in (*self.folder.rglob("*"), self.folder):
            sync(path)
        self.output.take(self.folder, self._previous, self.root)
        sync(self.output.path)
        if not self.output.must_stay_in_place:
            sync(self.output.path.parent)
        shutil.rmtree(self._finished)
