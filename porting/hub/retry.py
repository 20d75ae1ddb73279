"""The client retries some requests and not others, so whole steps are retried here."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx2
from huggingface_hub import get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.publishable import TOKEN

Result = TypeVar("Result")
PAUSES = (1, 3, 9)
SILENT_SECONDS = 600
FAULTS = (OSError, RuntimeError, httpx2.HTTPError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    return next((cause.response.status_code for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _may_pass(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 412, 429) or status >= 500
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return False
    return any(isinstance(cause, ConnectionError | TimeoutError | httpx2.TransportError) for cause in _causes(error))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    were_on = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            enable_progress_bars()


@contextmanager
def _with_timeout() -> Iterator[None]:
    """The client has none, so a silent peer would hang it."""
    session = get_session()
    before = session.timeout
    session.timeout = before if before.read else httpx2.Timeout(SILENT_SECONDS)
    try:
        yield
    finally:
        session.timeout = before


def retried(what: str, step: Callable[[], Result]) -> Result:
    for pause in (*PAUSES, None):
        try:
            with without_progress_bars(), _with_timeout():
                return step()
        except FAULTS as error:
            if pause is None or not _may_pass(error):
                status = status_of(error)
                said = getattr(error, "server_message", None) or cause_of(list(_causes(error))[-1])
                advice = (
                    " Log in with `hf auth login`, with a token that has this right." if status in (401, 403) else ""
                )
                code = f"HTTP {status}, " if status else ""
                raise EnvironmentFailure(f"{what} failed ({code}{TOKEN.sub('hf_***', said)}).{advice}") from error
            time.sleep(pause)
        except ValueError as error:
            raise BadInput(f"{what} was refused: {cause_of(error)}") from error
    raise AssertionError
