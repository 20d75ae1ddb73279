"""The list of an input's files, each with what became of it."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath

from porting import limits
from porting.files.kinds import reason_to_leave
from porting.findings import InputFile
from porting.storage import Folder, Location

LISTED_IN_FULL = 50
"""A folder of which nothing is needed gets one line if it has more entries than this."""
NOT_OURS = r".*(?<!\.port-staging)"


def _unneeded(folder: Folder, room: int, depth: int) -> list[PurePath] | None:
    """None if there are more than `room` entries."""
    paths = [folder.path / found[0] for found in folder.files_like(".*")]
    inner = folder.folders_like(NOT_OURS)
    for found in inner:
        room -= 1
        below = _unneeded(folder / found[0], room - len(paths), depth + 1) if len(paths) < room else None
        if below is None or depth > limits.NESTING:
            return None
        paths += below
    return paths if len(paths) <= room else None


def _walk(folder: Folder, needed_folders: Collection[PurePath]) -> Iterator[tuple[PurePath, bool]]:
    """Each path, and whether it stands for a whole folder."""
    for found in folder.files_like(".*"):
        yield folder.path / found[0], False
    for found in folder.folders_like(NOT_OURS):
        inner = folder / found[0]
        if inner.path in needed_folders:
            yield from _walk(inner, needed_folders)
        elif not found[0].startswith(".") and (paths := _unneeded(inner, LISTED_IN_FULL, 0)) is not None:
            yield from ((path, False) for path in paths)
        else:
            yield inner.path, True


def inventory(
    role: str,
    location: Location,
    used: Collection[PurePath],
    carried: Collection[PurePath],
    reasons: Mapping[PurePath, str],
) -> list[InputFile]:
    """Where a file was given, its neighbours are no part of the input, and only those that were read are listed."""
    root, opened = location.folder, location.folder.opened
    paths = dict.fromkeys(sorted(opened), False)
    if location.file is None:
        paths = dict(_walk(root, {folder for path in used for folder in path.parents})) | paths
    entries = []
    for path, is_folder in paths.items():
        name = Path(os.path.relpath(path, root.path)).as_posix()
        if is_folder:
            entries.append(InputFile(role, f"{name}/", "left behind", "nothing in it is needed"))
        elif path in carried:
            entries.append(InputFile(role, name, "carried"))
        elif path in used:
            entries.append(InputFile(role, name, "used"))
        else:
            entries.append(InputFile(role, name, "left behind", reasons.get(path) or reason_to_leave(path.name)))
    return entries
