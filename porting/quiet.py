"""Keeping the libraries silent for the length of a call. The caller's own loggers are left alone."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

LIBRARIES = ("transformers", "huggingface_hub", "accelerate", "datasets", "kernels", "matplotlib")


@contextmanager
def quiet() -> Iterator[None]:
    """A library sets its own level when it is imported, so enter this after the import."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        for logger in (logging.getLogger(name) for name in LIBRARIES if name in sys.modules):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
