"""Config keys that transformers 4 reads and transformers 5 no longer writes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from porting.rules.files import Config


@dataclass(frozen=True)
class OldSpelling:
    """For some model types. Found like a dialect."""

    model_types: str
    """A regular expression."""
    keys: Callable[[Config], dict[str, Any]]
    """From the config as transformers 5 writes it."""
