"""The place where a result goes, and the model that it replaces there. Nothing else in it is touched."""

import ctypes
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

from porting.errors import BadInput
from porting.report import FILE_NAME

FIRST_OUT_LAST_IN = ("config.json", "model.safetensors.index.json", "model.safetensors")
"""Without these a folder does not load, so a kill between two moves cannot leave a mixed model."""
ARRIVING, DONE = ".arriving", ".done"
"""Marks in the folder of the replaced files, which tell the next run how far the moves got."""
STEP_NAME = re.compile(r"(global_step|checkpoint|step|iter|epoch)[-_]?\d*|release")


def _exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    here, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(here, os.fsencode(first), here, os.fsencode(second), exchange) == 0


def files_below(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _entry_files_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (*FIRST_OUT_LAST_IN, name).index(name))


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        os.rename(source / name, destination / name)
        if "/" in name:
            with suppress(OSError):  # it holds other files
                (source / name).parent.rmdir()


@dataclass(frozen=True)
class Protected:
    """What the job reads."""

    given: Collection[PurePath] = ()
    """The paths that the user named."""
    files: Collection[PurePath] = ()


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool
    model_files: Callable[[Path], list[str]]
    """The files in a folder that belong to the model which is replaced."""
    is_file: bool = False

    @property
    def must_stay_in_place(self) -> bool:
        """A shell inside it would be left in a deleted folder, and a mount point cannot be renamed."""
        if not self.path.is_dir():
            return False
        return Path.cwd().is_relative_to(self.path) or self.path.is_mount() or not os.access(self.path.parent, os.W_OK)

    def _entries(self, staging: Path) -> list[Path]:
        return [entry for entry in self.path.iterdir() if entry != staging]

    def _replaced(self) -> list[Path]:
        if self.is_file:
            return [self.path]
        return [self.path / name for name in self.model_files(self.path)]

    def _holds_config(self) -> bool:
        return any((self.path / name).exists() for name in ("config.json", "adapter_config.json", "params.json"))

    def check(self, inputs: Protected, staging: Path) -> None:
        """Refuse an output whose replacement would take an input, or anything else unasked, with it."""
        output = self.path
        given = {Path(path).resolve() for path in inputs.given}
        files = [Path(path) for path in inputs.files]
        read = given | {path.resolve() for path in files} | {path.parent.resolve() / path.name for path in files}
        for path in sorted(read):
            if path.is_relative_to(staging):
                raise BadInput(f"The input {path} lies in the output's staging folder. Choose another output.")
        if not output.exists():
            return
        taken = sorted(read & {output, *self._replaced()})
        if output != Path.cwd():  # above an input, the model's config would pass for that input's
            taken += [path for path in sorted(given) if path.is_relative_to(output)]
        if taken:
            raise BadInput(f"The output {output} is or holds the input {taken[0]}. Choose another output.")
        if output.is_dir() == self.is_file:
            raise BadInput(f"{output} is a {'folder' if self.is_file else 'file'}. Choose another output.")
        if not (self.is_file or self._entries(staging)):
            return
        source = next((path for path in given if output.is_relative_to(path)), None)
        is_ours = (output / FILE_NAME).exists()
        if source and not self.is_file and not is_ours and (STEP_NAME.fullmatch(output.name) or self._holds_config()):
            raise BadInput(f"{output} is part of the input {source}, such as another step. Choose another output.")
        if not self.overwrite:
            raise BadInput(
                f"{output} already holds files. Choose another output, or pass --overwrite, which replaces a model's "
                "files in it and keeps all others."
            )

    def lend_permissions(self, folder: Path) -> None:
        """The new files then get the group and the default rights that they would get in the output."""
        if self.path.is_dir():
            with suppress(PermissionError):
                status = self.path.stat()
                os.chown(folder, -1, status.st_gid)
                os.chown(folder, status.st_uid, -1)
            shutil.copystat(self.path, folder)

    def take(self, new: Path, previous: Path, staging: Path) -> None:
        """Put the finished folder `new` in place. What it replaces goes to `new` or `previous`."""
        output = self.path
        if self.is_file:
            if output.exists():
                shutil.copymode(output, new / output.name)
            (new / output.name).replace(output)
            return
        if not output.exists():
            new.rename(output)
            return
        names = files_below(new)
        replaced = {*self.model_files(output), *(name for name in names if os.path.lexists(output / name))}
        if replaced and not self.overwrite:
            raise BadInput(f"{output} got a model's files while this run worked. Pass --overwrite to replace them.")
        if blocked := [name for name in replaced if (output / name).is_dir() or not self._is_inside(name)]:
            raise BadInput(f"{output / blocked[0]} is a folder or lies behind a link. Move it, then run again.")
        holds_only_a_model = all(entry.name in replaced for entry in self._entries(staging))
        if holds_only_a_model and not self.must_stay_in_place and _exchanged(new, output):
            return
        previous.mkdir(exist_ok=True)
        _move(_entry_files_first(replaced), output, previous)
        (previous / ARRIVING).write_text("\n".join(names))
        _move(reversed(_entry_files_first(names)), new, output)
        (previous / DONE).touch()

    def _is_inside(self, name: str) -> bool:
        return (self.path / name).parent.resolve().is_relative_to(self.path)

    def restore(self, new: Path, previous: Path) -> None:
        """Undo a `take` that was stopped between two moves."""
        if not previous.exists() or (previous / DONE).exists():
            return
        if (previous / ARRIVING).exists():
            arrived = [name for name in (previous / ARRIVING).read_text().split("\n") if not (new / name).exists()]
            _move(_entry_files_first(name for name in arrived if (self.path / name).exists()), self.path, new)
            (previous / ARRIVING).unlink()
        _move(reversed(_entry_files_first(files_below(previous))), previous, self.path)
        shutil.rmtree(previous)
