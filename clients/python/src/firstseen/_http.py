"""HTTP without I/O: the server's address, the reading of answers, and when to retry."""

import errno
import json
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from ._errors import (
    Conflict,
    FirstseenError,
    LeaseLapsed,
    Refused,
    Unauthorized,
    Unavailable,
    UnknownSet,
)

DEFAULT_SERVER = "http://127.0.0.1:7331"

# A connection that has been idle for longer is dropped before the server or a gateway drops it.
IDLE_SECONDS = 5.0
# A body is written in pieces with a timeout each, so that only silence ends a slow upload.
PIECE_BYTES = 64 << 10
# The server is silent while it scans a set. This limit only ends the wait for one that is gone.
SCAN_SECONDS = 3600.0

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_ERRORS_BY_CODE: dict[str | None, type[Refused]] = {
    "unknown_set": UnknownSet,
    "lease_lapsed": LeaseLapsed,
    "conflict": Conflict,
}


class Call(NamedTuple):
    method: str
    path: str
    body: str | None = None
    idempotency_key: str | None = None
    timeout: float | None = None
    """For one try, in place of the client's."""
    retried: bool = True
    is_scan: bool = False
    """Whether the server may read the whole set before it sends anything."""
    retries_damage: bool = True
    """Whether a 503 for damaged data is retried, as an outage is."""


class Answer(NamedTuple):
    value: Any


class FailedTry(NamedTuple):
    kind: type[FirstseenError]
    """``Unavailable`` if another try may succeed."""
    detail: str
    status: int = 0
    code: str | None = None
    retry_after: int = 0
    cause: Exception | None = None


Reply = Answer | FailedTry

BeforeBody = Callable[[], None]
"""Runs once there is a connection. If it raises ``ConnectionError``, the body is not sent."""


class Endpoint:
    """One server: how to reach it, and what its responses mean."""

    def __init__(
        self,
        server: str | None,
        token: str | None,
        ca_file: str | os.PathLike[str] | None,
        timeout: float,
    ) -> None:
        url = urlsplit(server or os.environ.get("FIRSTSEEN_SERVER") or DEFAULT_SERVER)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise ValueError("the server's address must start with http:// or https:// and a host")
        if url.username is not None or url.query:
            raise ValueError("the server's address cannot hold a user, a password or a query")
        self.is_tls = url.scheme == "https"
        self.host = url.hostname
        self.port = url.port if url.port is not None else 443 if self.is_tls else 80
        self.authority = url.netloc.encode("idna").decode()
        self.origin = f"{url.scheme}://{url.netloc}"
        self.prefix = quote(url.path.rstrip("/"), safe="/%!$&'()*+,;=:@")
        self.trusted = _trusted(ca_file or os.environ.get("FIRSTSEEN_CA_FILE") or None)
        self.timeout = timeout
        self._authorization = _authorization(token)

    def headers(self, call: Call) -> dict[str, str]:
        headers = dict(self._authorization)
        if call.body is not None:
            headers["Content-Type"] = "application/json"
        if call.idempotency_key:
            headers["Idempotency-Key"] = call.idempotency_key
        return headers

    def connect_timeout(self, call: Call) -> float:
        return call.timeout or self.timeout

    def read_timeout(self, call: Call) -> float:
        return max(self.connect_timeout(call), SCAN_SECONDS if call.is_scan else 0)

    def reply(self, call: Call, status: int, retry_after: str, body: bytes) -> Reply:
        if not 200 <= status < 300:
            return self.refusal(call, status, retry_after, body)
        try:
            return Answer(None if status == 204 else json.loads(body))
        except ValueError:
            return FailedTry(FirstseenError, f"{self.origin} did not answer in JSON")

    def refusal(self, call: Call, status: int, retry_after: str, body: bytes) -> FailedTry:
        try:
            problem = json.loads(body)
            detail, code = problem["detail"], problem.get("code")
        except (ValueError, LookupError, TypeError):
            detail, code = f"{self.origin} answered with status {status}", None
        if status in _PASSING_STATUSES and (code != "damaged" or call.retries_damage):
            wanted = int(retry_after) if retry_after.isdecimal() else 0
            return FailedTry(Unavailable, detail, status, code, wanted)
        kind = Unauthorized if status in (401, 403) else _ERRORS_BY_CODE.get(code, Refused)
        return FailedTry(kind, detail, status, code)

    def no_answer(self, error: Exception) -> FailedTry:
        cause = getattr(error, "certificate_error", error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            detail = (
                f"the certificate of {self.origin} is not trusted ({cause.verify_message}): "
                "for a private CA, set ca_file or FIRSTSEEN_CA_FILE"
            )
            return FailedTry(FirstseenError, detail, cause=error)
        detail = f"no answer from {self.origin}: {_describe(error)}"
        return FailedTry(Unavailable, detail, cause=error)


def pieces(body: bytes) -> Iterator[bytes]:
    return (body[start : start + PIECE_BYTES] for start in range(0, len(body), PIECE_BYTES))


class StreamCut(Exception):
    """A transport's stream did not end properly. The clients raise ``cut_short`` in its place."""


UNFRAMED = "the answer is not chunked and has no length, so its end cannot be told from a cut"


def cut_short(cut: StreamCut, repeated: FailedTry | None) -> FirstseenError:
    """A cut carries no reason, but the server gives one if it refuses the ``repeated`` request."""
    if repeated is not None and issubclass(repeated.kind, Refused):
        detail = f"the export was cut short: {repeated.detail}"
        return repeated.kind(detail, repeated.status, repeated.code)
    if repeated is not None and repeated.status:
        reason = repeated.detail
    else:
        reason = _describe(cut.__cause__) if cut.__cause__ else str(cut)
    return Unavailable(f"the export was cut short, so start it again: {reason}")


def backoff() -> Iterator[float]:
    """Pauses that double up to two seconds, spread so that workers do not return all at once."""
    ceiling = 0.05
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, 2.0)


class Retries:
    """Judges one call's failures."""

    def __init__(self, retry_for: float) -> None:
        self._deadline = time.monotonic() + retry_for
        self._pauses = backoff()
        self._may_have_landed = False

    def pause_after(self, failed: FailedTry) -> float:
        """Raises if there is to be no other try."""
        if issubclass(failed.kind, Refused):
            refusal = failed.kind(failed.detail, failed.status, failed.code)
            refusal.may_have_landed = self._may_have_landed
            raise refusal
        never_connected = getattr(failed.cause, "errno", None) == errno.ECONNREFUSED
        self._may_have_landed |= not (never_connected or failed.code == "overloaded")
        left = self._deadline - time.monotonic()
        if failed.kind is not Unavailable or left <= 0:
            raise failed.kind(failed.detail) from failed.cause
        return min(failed.retry_after + next(self._pauses), left)


def _authorization(token: str | None) -> dict[str, str]:
    if token is None:
        token = os.environ.get("FIRSTSEEN_WORKER_TOKEN") or os.environ.get("FIRSTSEEN_ADMIN_TOKEN")
    # A token read from a file ends in a line break.
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token must be one line of ASCII text")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _trusted(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"cannot read PEM certificates from {ca_file}: {error}") from error


def _describe(error: BaseException) -> str:
    # The repr of some of aiohttp's errors holds the request's headers, and so the token.
    return f"{type(error).__name__}: {error}"
