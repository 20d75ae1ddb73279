"""Staging for framed files. All are laid out at once, and filled in the model's order, so work is resumed by batch."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zlib_ng import zlib_ng

from porting.model_files import crc_digest, digest_of_file
from porting.storage import LocalFile
from porting.version import VERSION
from porting.writer.filling import Placed, fill_in, write_at
from porting.writer.frames import CrcOf, Frame, Slot, length_of, with_offsets
from porting.writer.output import files_below
from porting.writer.staging import Staging, sync
from porting.writer.trail import Trail

BATCH = "batch-"
FEWEST_BATCHES = 8
MOST_BATCH_BYTES = 2 << 30


def _batches(tensors: Sequence[Placed]) -> Iterator[list[Placed]]:
    limit = min(MOST_BATCH_BYTES, sum(placed.tensor.nbytes for placed in tensors) // FEWEST_BATCHES)
    batch: list[Placed] = []
    size = 0
    for placed in tensors:
        batch.append(placed)
        size += placed.tensor.nbytes
        if size >= limit or placed is tensors[-1]:
            yield batch
            batch, size = [], 0


@dataclass(frozen=True)
class _Batch:
    tensors: list[Placed]
    mark: Path


class FramedStaging(Staging):
    def _holds(self, name: str, digest: str = "", scanned: bool = False) -> bool:
        return name.startswith(BATCH)

    def _identity(self) -> str:
        """Of the frames, and of the files that they were laid out in."""
        digest = hashlib.sha256(VERSION.encode())
        for name, frame in self._frames.items():
            status = (self.folder / name).stat() if (self.folder / name).is_file() else None
            digest.update(f"{name} {status and (status.st_ino, status.st_size)}".encode())
            for piece in frame:
                digest.update(piece if isinstance(piece, bytes) else str(len(piece)).encode())
        return digest.hexdigest()

    def lay_out(self, frames: Mapping[str, Frame]) -> dict[Slot, Placed]:
        """Afterwards the folder can be opened, with holes for its values. Gives the place of each slot."""
        self._frames = frames
        self._remove_previous()
        record = self._finished / "frames"
        if record.is_file() and record.read_text() == self._identity():
            for name in set(files_below(self.folder)) - frames.keys():
                (self.folder / name).unlink()
        else:
            self.forget()
            shutil.rmtree(self.folder, ignore_errors=True)
            self._write_frames()
            record.write_text(self._identity())
        self._slots: dict[Slot, Placed] = {}
        names: set[str] = set()
        for file, frame in frames.items():
            for offset, piece in with_offsets(frame):
                if isinstance(piece, Slot):
                    name = f"{piece.name} in {file}"
                    name += f" at byte {offset}" if name in names else ""
                    names.add(name)
                    self._slots[piece] = Placed(name, piece.tensor, self.folder / file, offset, scan=False)
        return self._slots

    def forget(self) -> None:
        """No later run reuses what was written."""
        self.wait_for_disk()
        shutil.rmtree(self._finished, ignore_errors=True)
        self._finished.mkdir()

    def _write_frames(self) -> None:
        self.folder.mkdir()
        self.output.lend_permissions(self.folder)
        self._require_room(sum(map(length_of, self._frames.values())))
        for name, frame in self._frames.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (self.folder / name).open("wb") as file:
                for piece in frame:
                    if isinstance(piece, Slot):
                        file.seek(len(piece), os.SEEK_CUR)
                    else:
                        file.write(piece if isinstance(piece, bytes) else bytes(len(piece)))
                file.truncate()

    def _mark_of(self, number: int, tensors: list[Placed]) -> _Batch:
        recipe = "".join(f"{placed.name} {placed.tensor.digest} {placed.scan}" for placed in tensors)
        return _Batch(tensors, self._finished / f"{BATCH}{number}-{hashlib.sha256(recipe.encode()).hexdigest()}")

    def _record(self, batch: _Batch, crcs: dict[str, int]) -> None:
        for path in {placed.path for placed in batch.tensors}:
            sync(path)
        unfinished = self._finished / "next"
        unfinished.write_text(json.dumps(crcs))
        unfinished.rename(batch.mark)

    def fill(self, tensors: Sequence[Placed], threads: int, trail: Trail, tell: Callable[[int, int], None]) -> int:
        """`tensors` has one for each slot, in the order of the work. Gives the number of batches that were done."""
        batches = [self._mark_of(number, held) for number, held in enumerate(_batches(tensors))]
        for stale in set(self._finished.glob(f"{BATCH}*")) - {batch.mark for batch in batches}:
            stale.unlink()
        resumed = [batch for batch in batches if batch.mark.exists()]
        to_do = [batch for batch in batches if not batch.mark.exists()]
        self._crcs: dict[str, int] = {}
        for batch in resumed:
            self._crcs |= json.loads(batch.mark.read_text())
            trail.was_written_earlier({placed.name: placed.tensor for placed in batch.tensors})
        done, total = 0, sum(placed.tensor.nbytes for batch in to_do for placed in batch.tensors)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            tell(done, total)

        for batch in to_do:
            crcs = fill_in(batch.tensors, threads, trail, advance)
            self._crcs |= crcs
            self._syncs.append(self._syncer.submit(self._record, batch, crcs))
        self._write_crcs()
        return len(resumed)

    def _crc_of(self, slot: Slot) -> int:
        return self._crcs[self._slots[slot].name]

    def _bytes_of(self, piece: bytes | CrcOf) -> bytes:
        return piece if isinstance(piece, bytes) else self._crc_of(piece.slot).to_bytes(4, "little")

    def _write_crcs(self) -> None:
        for name, frame in self._frames.items():
            for offset, piece in with_offsets(frame):
                if isinstance(piece, CrcOf):
                    write_at(self.folder / name, memoryview(self._bytes_of(piece)), offset)

    def _digest(self, name: str) -> str:
        if not any(isinstance(piece, Slot) for piece in self._frames.get(name, ())):
            return digest_of_file(LocalFile.at(self.folder / name))
        crc = 0
        for piece in self._frames[name]:
            own = self._crc_of(piece) if isinstance(piece, Slot) else zlib_ng.crc32(self._bytes_of(piece))
            crc = zlib_ng.crc32_combine(crc, own, len(piece))
        return crc_digest(crc)

    def digests(self) -> dict[str, str]:
        return {name: self._digest(name) for name in files_below(self.folder)}
