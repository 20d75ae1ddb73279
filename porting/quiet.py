"""Keeping the libraries silent for the length of a call."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quiet() -> Iterator[None]:
    disabled = logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"):
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(disabled)
