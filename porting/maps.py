"""Finding dialects: the built-in ones and other packages' through an entry point, and a user's in a file."""

import importlib
import pkgutil
import runpy
import traceback
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from porting.errors import BadInput, PortError, cause_of, did_you_mean
from porting.options import PathLike
from porting.rules import Dialect

ENTRY_POINT_GROUP = "port_model.maps"


def _among(values: Iterable[Any]) -> list[Dialect]:
    return [value for value in values if isinstance(value, Dialect)]


def _offered_by(loaded: Any) -> list[Dialect]:
    """An entry point names a dialect, a module, or a package. Model code in it is not imported."""
    if isinstance(loaded, Dialect):
        return [loaded]
    inner = pkgutil.iter_modules(getattr(loaded, "__path__", []))
    names = [f"{loaded.__name__}.{module.name}" for module in inner if not module.name.startswith("modeling_")]
    return _among(vars(loaded).values()) + [d for name in names for d in _offered_by(importlib.import_module(name))]


@cache
def installed() -> list[Dialect]:
    points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name == "builtin")
    return list(dict.fromkeys(dialect for point in points for dialect in _offered_by(point.load())))


def chosen(name_or_file: PathLike) -> Dialect:
    by_name = {dialect.name: dialect for dialect in installed()}
    if str(name_or_file) in by_name:
        return by_name[str(name_or_file)]
    path = Path(name_or_file)
    if not path.is_file():
        raise BadInput(
            f"--map {path} is neither a file nor one of {', '.join(by_name)}.{did_you_mean(str(path), by_name)}"
        )
    try:
        own = [dialect for dialect in _among(runpy.run_path(str(path)).values()) if dialect not in installed()]
    except PortError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise BadInput(f"{where}: {type(error).__name__}: {cause_of(error)}. Correct the map.") from error
    if len(own) != 1:
        raise BadInput(f"{path}: it must define one Dialect, and defines {len(own)}. See docs/maps.md.")
    if doubts := [f"{path}: review the rule for {rule.source}: {rule.doubt}" for rule in own[0].rules if rule.doubt]:
        raise BadInput(*doubts, "Remove `doubt=` from each rule once it is right.")
    return own[0]
