"""The folder in which an output grows, so that it appears whole or not at all, and can be resumed."""

from __future__ import annotations

import ctypes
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
from porting.options import PathLike
from porting.tensors import File
from porting.version import VERSION
from porting.writer.shards import Shard

SUFFIX = ".port-staging"
PARTS = ("lock", "model", "finished", "previous")
SPARE_BYTES = 64 << 20
"""For the tokenizer and the other small files."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    here, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0


def _took(descriptor: int, lock: Path) -> bool:
    """The last holder may have removed the file between our opening and our locking it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), lock.stat())
    except (BlockingIOError, FileNotFoundError):
        return False


def _pieces(content: Any) -> Iterable[bytes | bytearray]:
    """A file to copy, bytes, text, or values for JSON."""
    if isinstance(content, File):
        return content.pieces()
    if isinstance(content, bytes):
        return [content]
    text = content if isinstance(content, str) else json.dumps(content, indent=2, sort_keys=True) + "\n"
    return [text.encode(errors="replace")]


class Staging:
    def __init__(self, output: PathLike, overwrite: bool = False, is_file: bool = False) -> None:
        self.output, self.overwrite, self.is_file = Path(output).expanduser().resolve(), overwrite, is_file
        self.root = self.output.parent / (self.output.name + SUFFIX)
        self._lock, self.folder, self._finished, self._previous = (self.root / name for name in PARTS)
        self._syncer = ThreadPoolExecutor(1)
        self._syncs: list[Future[None]] = []

    def check_output(self, inputs: Iterable[Path]) -> None:
        """Refuse an output whose replacement would take an input, or anything else unasked, with it."""
        output = self.output
        for path in inputs:
            for spelling in (path.resolve(), path.parent.resolve() / path.name):
                if spelling.is_relative_to(output) or spelling.is_relative_to(self.root):
                    raise BadInput(f"The output {output} is or holds the input {path}. Choose another output.")
        if not output.exists():
            return
        if output.is_dir() == self.is_file:
            raise BadInput(f"{output} is a {'folder' if self.is_file else 'file'}. Choose another output.")
        if output.is_mount():
            raise BadInput(f"{output} is a mount point, which cannot be renamed into place. Name a folder inside it.")
        if self.is_file or any(output.iterdir()):
            if Path.cwd().is_relative_to(output) or Path.home().is_relative_to(output):
                raise BadInput(f"{output} holds the current folder or your home. Choose another output.")
            if not self.overwrite:
                raise BadInput(f"{output} already holds files. Choose another output, or replace it with --overwrite.")

    @contextmanager
    def locked(self, inputs: Iterable[Path]) -> Iterator[None]:
        """Afterwards the staging folder stays only if it holds finished work."""
        inputs = list(inputs)
        # After a kill, the staging folder is tidied before the output is judged.
        if not self._lock.exists() or any(path.resolve().is_relative_to(self.root) for path in inputs):
            self.check_output(inputs)
        present = {path.name for path in self.root.glob("*")}
        if self.root.is_symlink() or (present and not {"lock"} <= present <= set(PARTS)):
            raise BadInput(f"{self.root} is in the way, and is not ours. Move it, or choose another output.")
        self.root.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            if not _took(lock.fileno(), self._lock):
                raise EnvironmentFailure(f"Another run is writing {self.output}. Wait for it, or choose another.")
            try:
                self._restore_previous()
                self.check_output(inputs)
                yield
            except Damaged:
                # A mended file may keep its size and time, so its shards would look finished.
                self._syncer.shutdown()
                shutil.rmtree(self._finished, ignore_errors=True)
                raise
            finally:
                self._syncer.shutdown()
                self._restore_previous()
                if not any(self._holds(mark.name) for mark in self._finished.glob("*")):
                    for part in (self._finished, self.folder, self._previous):
                        shutil.rmtree(part, ignore_errors=True)
                    self._lock.unlink()
                    lock.close()
                    with suppress(OSError):  # another run may have begun
                        self.root.rmdir()

    def _restore_previous(self) -> None:
        if self._previous.exists() and not self.output.exists():
            self._previous.rename(self.output)

    def _stamp(self, name: str) -> str:
        status = (self.folder / name).stat()
        return f"{VERSION} {status.st_ino} {status.st_size} {status.st_mtime_ns}"

    def _holds(self, name: str, digest: str = "", scanned: bool = False) -> bool:
        try:
            stamp, recorded, was_scanned = (self._finished / name).read_text().split("\n")
            return stamp == self._stamp(name) and digest in ("", recorded) and (bool(was_scanned) or not scanned)
        except (FileNotFoundError, ValueError):
            return False

    def prepare(self, shards: list[Shard], scan: bool, other_bytes: int = 0) -> list[Shard]:
        """Clear away all but the shards that are already right, and return the others."""
        kept = {shard.name for shard in shards if self._holds(shard.name, shard.digest, scan)}
        shutil.rmtree(self._previous, ignore_errors=True)
        for folder in (self._finished, self.folder):
            folder.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if path.name not in kept:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        to_do = [shard for shard in shards if shard.name not in kept]
        needed, free = sum(shard.size for shard in to_do) + other_bytes, shutil.disk_usage(self.root).free
        if (wanted := needed + min(needed, SPARE_BYTES)) > free:
            raise EnvironmentFailure(
                f"{self.output.parent} has {free / 1e6:,.1f} MB free, and the output needs {wanted / 1e6:,.1f} MB. "
                "Make room, or choose another disk."
            )
        return to_do

    def finish(self, shard: Shard, scanned: bool) -> None:
        """Record a shard once it is on the disk. The next shard, or the checks, go on meanwhile."""

        def record() -> None:
            _sync(self.folder / shard.name)
            (self._finished / shard.name).write_text(
                f"{self._stamp(shard.name)}\n{shard.digest}\n{'scanned' * scanned}"
            )

        self._syncs.append(self._syncer.submit(record))

    def wait_for_disk(self) -> None:
        for sync in self._syncs:
            sync.result()

    def add_files(self, files: Mapping[str, Any]) -> None:
        for name, content in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as stream:
                stream.writelines(_pieces(content))

    def publish(self) -> None:
        self.wait_for_disk()
        for path in (*self.folder.rglob("*"), self.folder):
            _sync(path)
        self.check_output(())
        if self.is_file:
            (self.folder / self.output.name).replace(self.output)
        elif not (self.output.exists() and _exchanged(self.folder, self.output)):
            if self.output.exists():
                self.output.rename(self._previous)
            self.folder.rename(self.output)
        _sync(self.output.parent)
        shutil.rmtree(self._finished)
