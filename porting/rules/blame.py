"""Telling a fault in a map from a fault in the checkpoint."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from porting.errors import MapError, PortError, ShapeError, cause_of, place_of

CORE_AND_TORCH = (f"{Path(__file__).parent.parent}/", f"{Path(torch.__file__).parent}/", contextlib.__file__, "<")
OF_THE_DATA_OR_THE_MACHINE = (PortError, ShapeError, OSError, MemoryError)


class MapMistake(Exception):
    """Raised by the vocabulary when it is misused. The map's line that did so is reported."""


@contextlib.contextmanager
def map_code(task: str, values_used: Callable[[], str] = str) -> Iterator[None]:
    """Around a call into a map. `values_used` lists what the map read, since an odd value can trip sound code."""
    try:
        yield
    except OF_THE_DATA_OR_THE_MACHINE:
        raise
    except MapMistake as error:
        place = place_of(error, outside=CORE_AND_TORCH)
        if place.startswith(CORE_AND_TORCH):  # a layout of ours asked, so no line of the map is under way
            place = f"While the map {task}"
        raise MapError(f"{place}: {error} Correct the map.") from error
    except Exception as error:
        place = place_of(error, outside=CORE_AND_TORCH)
        failure = f"{place}: {type(error).__name__}: {cause_of(error)}, while the map {task}"
        if isinstance(error, NameError | ImportError) or not values_used():
            raise MapError(f"{failure}. Correct the map.") from error
        raise MapError(f"{failure} from {values_used()}. Correct the map, or the value if that is wrong.") from error
