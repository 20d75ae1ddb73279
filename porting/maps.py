"""Finding dialects: the built-in ones and other packages' through an entry point, and a user's in a file."""

import importlib
import pkgutil
import runpy
import traceback
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from porting.errors import BadInput, MapError, cause_of, did_you_mean
from porting.options import PathLike
from porting.rules import Dialect, OldSpelling, Target, TextSplitting, TokenizerClass, TokenizerFamily, Twins

ENTRY_POINT_GROUP = "port_model.maps"
KINDS = (Dialect, TokenizerFamily, TokenizerClass, TextSplitting, OldSpelling, Target, Twins)


def _offered_by(loaded: Any) -> list[Any]:
    """An entry point names a dialect, a module, or a package. Model code in it is not imported."""
    if isinstance(loaded, KINDS):
        return [loaded]
    offered = [value for value in vars(loaded).values() if isinstance(value, KINDS)]
    for module in pkgutil.iter_modules(getattr(loaded, "__path__", [])):
        if not module.name.startswith("modeling_"):
            offered += _offered_by(importlib.import_module(f"{loaded.__name__}.{module.name}"))
    return offered


@cache
def _offered() -> list[Any]:
    """Other packages come first, so that they can replace what is built in."""
    points = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name == "builtin")
    return list(dict.fromkeys(value for point in points for value in _offered_by(point.load())))


def offered[Kind](kind: type[Kind]) -> list[Kind]:
    return [value for value in _offered() if isinstance(value, kind)]


def installed() -> list[Dialect]:
    return offered(Dialect)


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
        defined = runpy.run_path(str(path)).values()
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise MapError(f"{where}: {type(error).__name__}: {cause_of(error)}. Correct the map.") from error
    own = [value for value in defined if isinstance(value, Dialect) and value not in installed()]
    if len(own) != 1:
        raise BadInput(f"{path}: it must define one Dialect, and defines {len(own)}. See docs/maps.md.")
    if doubts := [f"{path}: review the rule for {rule.source}: {rule.doubt}" for rule in own[0].rules if rule.doubt]:
        raise BadInput(*doubts, "Remove `doubt=` from each rule once it is right.")
    return own[0]
