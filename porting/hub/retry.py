"""The client retries some requests and not others, so whole steps are retried here."""

import email.utils
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
    parse_ratelimit_headers,
)

from porting.errors import BadInput, EnvironmentFailure, cause_of
from porting.options import Notice, Progress
from porting.publishable import redacted_secrets

PAUSES = (1, 3, 9)
SILENT_SECONDS = 600
LONGEST_TIMEOUT_SECONDS = 24 * 24 * 3600
"""Some mirrors set timeouts of decades. httpcore2 2.19 hands them to epoll, which takes 24 days at most."""
LONGEST_WAIT_SECONDS, MOST_WAITS = 3600, 6
FAULTS = (OSError, RuntimeError, httpx2.HTTPError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _response_of(error: BaseException) -> httpx2.Response | None:
    return next((cause.response for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def status_of(error: BaseException) -> int | None:
    response = _response_of(error)
    return None if response is None else response.status_code


def _may_pass(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in (408, 412, 429) or status >= 500
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return False
    return any(isinstance(cause, ConnectionError | TimeoutError | httpx2.TransportError) for cause in _causes(error))


def asked_wait(response: httpx2.Response) -> float | None:
    """How long a 429 says that the limit lasts."""
    if response.status_code != 429:
        return None
    waits = []
    if limit := parse_ratelimit_headers(response.headers):
        waits.append(float(limit.reset_in_seconds))
    after = response.headers.get("Retry-After", "").strip()
    if after.isdigit():
        waits.append(float(after))
    elif date := email.utils.parsedate_tz(after):
        waits.append(max(0, email.utils.mktime_tz(date) - time.time()))
    return max(waits, default=None)


def _announce(seconds: float, progress: Progress | None) -> None:
    if progress and seconds >= 1:
        progress(Notice(f"Waiting {seconds:.0f} s, as the Hub's rate limit asks"), 0, 0)


class _SharedClient:
    """The client's settings belong to the process. They are changed for the first user and restored by the last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: list[Progress | None] = []
        self._restore = ExitStack()

    def _on_response(self, response: httpx2.Response) -> None:
        """The client sleeps through some limits itself, in silence."""
        if (seconds := asked_wait(response)) is not None:
            for progress in set(self._listeners):
                _announce(seconds, progress)

    def _change(self) -> None:
        session = get_session()
        if not session.timeout.read:  # a silent peer would hang it
            self._restore.callback(setattr, session, "timeout", session.timeout)
            session.timeout = httpx2.Timeout(SILENT_SECONDS)
        for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            seconds = getattr(constants, name)
            self._restore.callback(setattr, constants, name, seconds)
            setattr(constants, name, min(seconds, LONGEST_TIMEOUT_SECONDS))
        session.event_hooks["response"].append(self._on_response)
        self._restore.callback(session.event_hooks["response"].remove, self._on_response)
        if not are_progress_bars_disabled():
            disable_progress_bars()
            self._restore.callback(enable_progress_bars)

    @contextmanager
    def __call__(self, progress: Progress | None) -> Iterator[None]:
        with self._lock:
            if not self._listeners:
                self._change()
            self._listeners.append(progress)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(progress)
                if not self._listeners:
                    self._restore.close()


_shared_client = _SharedClient()


def _failure(what: str, error: BaseException) -> EnvironmentFailure:
    status = status_of(error)
    said = getattr(error, "server_message", None) or cause_of(list(_causes(error))[-1])
    code = f"HTTP {status}, " if status else ""
    advice = " Log in with `hf auth login`, with a token that has this right." if status in (401, 403) else ""
    return EnvironmentFailure(f"{what} failed ({code}{redacted_secrets(said)}).{advice}")


def retried[Result](what: str, step: Callable[[], Result], progress: Progress | None) -> Result:
    pauses, limits_met = list(PAUSES), 0
    while True:
        try:
            with _shared_client(progress):
                return step()
        except FAULTS as error:
            response = _response_of(error)
            wait = asked_wait(response) if response is not None else None
            if wait is not None and wait <= LONGEST_WAIT_SECONDS and limits_met < MOST_WAITS:
                limits_met += 1
                time.sleep(wait + 1)
            elif pauses and wait is None and _may_pass(error):
                time.sleep(pauses.pop(0))
            else:
                raise _failure(what, error) from error
        except ValueError as error:
            raise BadInput(f"{what} was refused: {cause_of(error)}") from error
