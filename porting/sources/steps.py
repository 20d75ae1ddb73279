"""The steps of a run that has no file to name its latest: their order, and the last one that was finished."""

import re
from collections.abc import Callable, Iterable, Sequence

from porting.errors import BadInput, shortened
from porting.sources.base import RawCheckpoint
from porting.storage import Folder

LATEST = "latest"
COUNTER = re.compile(r"(?:checkpoint|ckpt|step|iter|iteration|epoch)s?[-_=]?(\d{1,18})", re.IGNORECASE)
ANY_NUMBER = re.compile(r"\d+(\.\d+)?")


def counters(name: str) -> list[int]:
    """`epoch=3-step=400-loss=0.2.ckpt` has 3 and 400."""
    return [int(digits) for digits in COUNTER.findall(name)]


def spelling(name: str) -> str:
    return ANY_NUMBER.sub("", name)


def latest_first(names: Iterable[str]) -> list[str]:
    """Nothing unless all are steps, and are spelt alike but for their numbers."""
    names = list(names)
    spellings = set(map(spelling, names))
    distinct = {tuple(counters(name)) for name in names}
    if len(spellings) != 1 or () in distinct or len(distinct) < len(names):
        return []
    return sorted(names, key=counters, reverse=True)


def has_tag(name: str, tag: str) -> bool:
    return name == tag or (tag.isdecimal() and counters(name)[-1:] == [int(tag)])


def last_finished(folder: Folder, steps: Sequence[str], read: Callable[[str], RawCheckpoint]) -> RawCheckpoint:
    """`steps` has the latest first. If none can be read, the latest one's fault is raised."""
    faults: list[BadInput] = []
    for step in steps:
        opened_before = set(folder.opened)
        try:
            raw = read(step)
        except BadInput as fault:
            faults.append(fault)
            folder.opened.intersection_update(opened_before)
            continue
        for later, cause in zip(steps, faults):
            raw.notes.append(f"{later} is unfinished, so the earlier {step} was used. {shortened(cause, 300)}")
        return raw
    raise faults[0]
