"""What both clients do around httpx: its options, the reading of answers, and when to retry."""

import os
import random
import ssl
import time
from collections.abc import Iterator
from typing import Any

import httpx

from ._errors import (
    Conflict,
    FirstseenError,
    LeaseLapsed,
    Refused,
    Unauthorized,
    Unavailable,
    UnknownSet,
)
from ._protocol import Call

DEFAULT_SERVER = "http://127.0.0.1:7331"

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_ERRORS_BY_CODE: dict[str | None, type[Refused]] = {
    "unknown_set": UnknownSet,
    "lease_lapsed": LeaseLapsed,
    "conflict": Conflict,
}


def httpx_options(
    server: str | None, token: str | None, ca_file: str | os.PathLike[str] | None, timeout: float
) -> dict[str, Any]:
    server = server or os.environ.get("FIRSTSEEN_SERVER") or DEFAULT_SERVER
    if not server.startswith(("http://", "https://")):
        raise ValueError("the server's address must start with http:// or https://")
    if token is None:
        token = os.environ.get("FIRSTSEEN_WORKER_TOKEN") or os.environ.get("FIRSTSEEN_ADMIN_TOKEN")
    # A token read from a file ends in a line break.
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be one line of ASCII text")
    ca_file = ca_file or os.environ.get("FIRSTSEEN_CA_FILE") or None
    try:
        trusted = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"cannot read PEM certificates from {ca_file}: {error}") from error
    return {
        "base_url": server,
        "headers": {"Authorization": f"Bearer {token}"} if token else {},
        "verify": trusted,
        "timeout": timeout,
        # A crawler's HTTP_PROXY is meant for the sites that it visits, not for keys and tokens.
        "trust_env": False,
    }


def build(http: httpx.Client | httpx.AsyncClient, call: Call) -> httpx.Request:
    headers = {} if call.body is None else {"Content-Type": "application/json"}
    if call.idempotency_key:
        headers["Idempotency-Key"] = call.idempotency_key
    timeout = call.timeout or http.timeout
    return http.build_request(
        call.method, call.path, content=call.body, headers=headers, timeout=timeout
    )


def answer(response: httpx.Response) -> Any:
    if response.status_code == 204:
        return None
    try:
        return response.json()
    except ValueError:
        raise FirstseenError(f"{_origin(response.request)} did not answer in JSON") from None


def cut_short(error: httpx.RequestError) -> Unavailable:
    return Unavailable(f"the export was cut short, so start it again: {error!r}")


def backoff() -> Iterator[float]:
    """Pauses that double up to two seconds, spread so that workers do not return all at once."""
    ceiling = 0.05
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, 2.0)


class Retries:
    """Judges one call's failures: each method returns how long to pause, or raises."""

    def __init__(self, retry_for: float) -> None:
        self._deadline = time.monotonic() + retry_for
        self._pauses = backoff()

    def after_error(self, error: httpx.RequestError) -> float:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise FirstseenError(
                    f"the certificate of {_origin(error.request)} is not trusted "
                    f"({cause.verify_message}): for a private CA, set ca_file or FIRSTSEEN_CA_FILE"
                ) from error
            cause = cause.__cause__ or cause.__context__
        return self._pause(f"no answer from {_origin(error.request)}: {error!r}")

    def after_status(self, response: httpx.Response) -> float:
        status = response.status_code
        try:
            problem = response.json()
            detail, code = problem["detail"], problem.get("code")
        except (ValueError, LookupError, TypeError):
            detail, code = f"{_origin(response.request)} answered with status {status}", None
        if status in _PASSING_STATUSES:
            wanted = response.headers.get("Retry-After", "")
            return self._pause(detail, int(wanted) if wanted.isdecimal() else 0)
        kind = Unauthorized if status in (401, 403) else _ERRORS_BY_CODE.get(code, Refused)
        raise kind(detail, status, code)

    def _pause(self, reason: str, at_least: float = 0) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise Unavailable(reason)
        return min(at_least + next(self._pauses), left)


def _origin(request: httpx.Request) -> str:
    return f"{request.url.scheme}://{request.url.netloc.decode()}"
