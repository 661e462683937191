"""The HTTP API without I/O, shared by both clients.

Each operation is a generator that yields a call, is sent its answer (or thrown its error), and
returns the operation's result.
"""

import secrets
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote, urlencode

from . import _answers
from ._batch import Batch, to_json
from ._errors import FirstseenError, Refused, Unavailable
from ._http import Call
from ._merge import Member
from ._types import Claims, Duration, HostCount, Key, SetAside, State, Work, duration_text, seconds

T = TypeVar("T")

REASON_BYTES = 256
LONGEST_DELAY = 100 * 365 * 86400

Operation: TypeAlias = Generator[Call | Member, Any, T]


def _ask(method: str, path: str, body: Any, field: str, kind: type) -> Operation[Any]:
    answer = yield Call(method, path, None if body is None else to_json(body))
    return _answers.field(answer, field, kind)


def _delete(path: str) -> Operation[None]:
    if (yield Call("DELETE", path)) is not None:
        raise _answers.unexpected("to a DELETE is not empty")


class SetProtocol:
    """The operations on one set."""

    def __init__(self, name: str, batch_size: int) -> None:
        if not name or name.startswith("."):
            raise ValueError("a set's name cannot be empty or start with a dot")
        if batch_size < 1:
            raise ValueError("batch_size must be at least 1")
        self.path = f"/sets/{quote(name, safe='')}"
        self._batch_size = batch_size

    def claim(
        self, batch: Batch, ttl: Duration | None, idempotency_key: str | None, **holder: str | bool
    ) -> Operation[Claims]:
        """``holder`` is a ``lease``, ``queue=True`` or nothing."""

        def operation(key: str) -> Operation[Claims]:
            terms = _ttl(ttl) | holder
            parts = yield from self._in_parts("/check-and-add", batch, terms, key, merge=True)
            new = Claims(parts.per_key("new"))
            has_versions = "versions" in batch.columns
            new.changed = parts.per_key("changed") if has_versions else [False] * len(new)
            return parts.result(new)

        return _repeatable(idempotency_key, operation)

    def add(self, batch: Batch, ttl: Duration | None) -> Operation[int]:
        parts = yield from self._in_parts("/add", batch, _ttl(ttl), _fresh_key())
        return parts.result(parts.count("added"))

    def per_key(self, path: str, batch: Batch, field: str) -> Operation[list[Any]]:
        parts = yield from self._in_parts(path, batch, {}, merge=True)
        return parts.result(parts.per_key(field))

    def finish(self, batch: Batch) -> Operation[None]:
        """An acknowledgement that can be merged, since it does not ask for its own count."""
        parts = yield from self._in_parts("/ack", batch, {}, merge=True)
        parts.result(parts.count("acked"))

    def count(self, path: str, batch: Batch, field: str, **terms: Any) -> Operation[int]:
        parts = yield from self._in_parts(path, batch, terms)
        return parts.result(parts.count(field))

    def fail(
        self, lease: str, batch: Batch, reason: str | None, retry_after: Duration, retry: bool
    ) -> Operation[int]:
        if not isinstance(retry_after, str):
            # It may come from a site's Retry-After, which must not be able to stop a worker.
            retry_after = min(max(0, seconds(retry_after)), LONGEST_DELAY)
        terms = {"reason": _cut(reason), "retry_after": duration_text(retry_after), "retry": retry}
        return self.count("/fail", batch, "failed", lease=lease, **terms)

    def requeue(
        self, keys: Iterable[Key] | None, reasons: Iterable[str | None] | None, everything: bool
    ) -> Operation[int]:
        if (keys is not None) + (reasons is not None) + everything != 1:
            raise TypeError("pass exactly one of keys, reasons and all=True")
        if isinstance(reasons, str):
            raise TypeError("reasons must be a list: write [reason] for a single one")
        if keys is not None:
            return self.count("/requeue", Batch(keys), "requeued")
        body = {"all": True} if reasons is None else {"reasons": list(map(_cut, reasons))}
        return _ask("POST", f"{self.path}/requeue", body, "requeued", int)

    def remove_prefix(self, prefix: str) -> Operation[int]:
        call = Call("POST", f"{self.path}/remove", to_json({"prefix": prefix}), is_scan=True)
        return _answers.field((yield call), "removed", int)

    def count_keys(self, prefix: str | None) -> Operation[int]:
        return _answers.field((yield self._scan("/count", prefix=prefix)), "count", int)

    def hosts(self, limit: int) -> Operation[list[HostCount]]:
        listed = _answers.field((yield self._scan("/hosts", limit=limit)), "hosts", list)
        return [
            HostCount(_answers.field(each, "host", str), _answers.field(each, "count", int))
            for each in listed
        ]

    def export(self, prefix: str | None, state: State | None) -> Call:
        """Only an export that leaves keys out can be silent for long."""
        is_filtered = prefix is not None or state is not None
        return self._scan("/export", prefix=prefix, state=state)._replace(is_scan=is_filtered)

    def params(self) -> Operation[dict[str, Any]]:
        answer: dict[str, Any] = yield Call("GET", f"{self.path}/params")
        _answers.field(answer, "keys", str)
        for name in ("count", "unfinished", "set_aside"):
            _answers.field(answer, name, int)
        return answer

    def put(self, settings: dict[str, Any]) -> Operation[Any]:
        return _ask("PUT", self.path, settings | _ttl(settings.get("ttl")), "keys", str)

    def delete(self) -> Operation[None]:
        return _delete(self.path)

    def sets(self) -> Operation[list[dict[str, Any]]]:
        return _answers.column((yield Call("GET", "/sets")), "sets", (dict,))

    def rebuild(self) -> Operation[Any]:
        return _ask("POST", f"{self.path}/rebuild", None, "rebuilding", bool)

    def open_lease(self, ttl: float) -> Operation[str]:
        return _ask("POST", f"{self.path}/leases", _ttl(ttl), "lease", str)

    def renew(self, lease: str, timeout: float) -> Operation[None]:
        """The timeout is short, so that one dead connection does not use up the lease."""
        yield Call("POST", f"{self.path}/leases/{lease}/renew", timeout=timeout)

    def release(self, lease: str, error: BaseException | None = None) -> Operation[None]:
        """``error`` is what ended the lease's ``with`` block.

        A crash ends the lease as a lapse, so that the key which causes it is found and set aside.
        An interrupt or an outage of the service is no key's fault.
        """
        path = f"{self.path}/leases/{lease}"
        if error is None:
            return (yield from _delete(path))
        crashed = isinstance(error, Exception) and not isinstance(error, Unavailable)
        if crashed or (isinstance(error, SystemExit) and error.code):
            path += "?lapse=true"
        # The lease lapses by itself if need be, so an outage neither delays nor hides the error.
        with suppress(Unavailable):
            yield Call("DELETE", path, timeout=5, retried=False)

    def reclaim(self, lease: str, limit: int, idempotency_key: str | None) -> Operation[list[Work]]:
        def operation(key: str) -> Operation[list[Work]]:
            body = to_json({"lease": lease, "limit": limit})
            return _work((yield Call("POST", f"{self.path}/reclaim", body, key)))

        return _repeatable(idempotency_key, operation)

    def set_aside(self, limit: int | None) -> Operation[list[SetAside]]:
        found: list[SetAside] = []
        cursor = ""
        while True:
            wanted = self._batch_size if limit is None else limit - len(found)
            answer = yield Call("GET", f"{self.path}/set-aside?limit={wanted:d}&cursor={cursor}")
            work = _work(answer)
            attempts = _answers.column(answer, "attempts", (int,), len(work))
            reasons = _answers.column(answer, "reasons", (str, type(None)), len(work))
            for each, count, reason in zip(work, attempts, reasons, strict=True):
                found.append(SetAside(each.key, each.payload, count))
                found[-1].version, found[-1].reason = each.version, reason
            if answer.get("cursor") is None or len(found) == limit:
                return found
            cursor = quote(_answers.field(answer, "cursor", str))

    def _scan(self, path: str, **parameters: str | int | None) -> Call:
        """A read of the whole set. Each retry would read as far as the same damaged block."""
        given = {name: value for name, value in parameters.items() if value is not None}
        query = f"?{urlencode(given, quote_via=quote)}" if given else ""
        return Call("GET", self.path + path + query, is_scan=True, retries_damage=False)

    def _in_parts(
        self,
        path: str,
        batch: Batch,
        terms: dict[str, Any],
        idempotency_key: str | None = None,
        merge: bool = False,
    ) -> Operation[_answers.Parts]:
        """Sends a batch in order, halving any part that is past this server's limits.

        With ``merge``, a batch of one part may share its request with other calls.
        """
        parts = _answers.Parts()
        waiting = list(batch.spans(self._batch_size))[::-1]
        while waiting:
            span = waiting.pop()
            # Two parts may hold the same keys, and the second must not pass for the first's retry.
            part_key = idempotency_key and f"{idempotency_key}.{span.start}"
            call = Call("POST", self.path + path, batch.body(span, terms), part_key)
            is_whole = len(span) == len(batch.keys)
            try:
                answer = yield Member(call, batch, terms) if merge and is_whole else call
            except Refused as error:
                if error.status != 413:
                    raise
                if part_key and error.may_have_landed:
                    error.args = (
                        "an earlier try may have claimed these keys, and smaller parts would call "
                        "them duplicates, so repeat the call once the server takes it whole: "
                        f"{error}",
                    )
                    raise
                if len(span) > 1:
                    waiting += [span[len(span) // 2 :], span[: len(span) // 2]]
                else:
                    parts.add_too_large(str(error))
            else:
                parts.add(answer, len(span))
        return parts


def _work(answer: Any) -> list[Work]:
    keys = _answers.column(answer, "keys", (str, int, dict))
    payloads = _answers.column(answer, "payloads", (object,), len(keys))
    versions = _answers.column(answer, "versions", (str, type(None)), len(keys))
    return list(map(Work, keys, payloads, versions))


def _cut(reason: str | None) -> str | None:
    return reason and reason.encode(errors="replace")[:REASON_BYTES].decode(errors="ignore")


def _ttl(ttl: Duration | None) -> dict[str, str]:
    return {} if ttl is None else {"ttl": duration_text(ttl)}


def _fresh_key() -> str:
    return secrets.token_hex(16)


def _repeatable(key: str | None, operation: Callable[[str], Operation[T]]) -> Operation[T]:
    """Runs an operation under one idempotency key, which its error hands to the caller."""
    key = key or _fresh_key()
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise ValueError("idempotency_key must be one line of ASCII text, with no space at an end")
    try:
        return (yield from operation(key))
    except FirstseenError as error:
        error.idempotency_key = key
        raise
