"""The HTTP API without I/O, shared by both clients.

Each operation is a generator that yields a call, is sent its answer (or thrown its error), and
returns the operation's result.
"""

import json
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

from . import _answers
from ._errors import FirstseenError, KeysRejected, Refused
from ._types import Duration, Key, SetAside, Work, duration_text

T = TypeVar("T")

BATCH_BYTES = 4 << 20

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    body: str | None = None
    idempotency_key: str | None = None
    timeout: float | None = None
    """For one try, in place of the client's."""


Operation: TypeAlias = Generator[Call, Any, T]


def _ask(method: str, path: str, body: Any, field: str, kind: type) -> Operation[Any]:
    answer = yield Call(method, path, None if body is None else to_json(body))
    return _answers.field(answer, field, kind)


def _delete(path: str) -> Operation[None]:
    if (yield Call("DELETE", path)) is not None:
        raise _answers.unexpected("to a DELETE is not empty")


class Batch:
    """Keys and payloads as JSON, encoded at the outset so that a bad one stops the whole call."""

    def __init__(self, keys: Iterable[Key], payloads: Iterable[Any] | None = None) -> None:
        if isinstance(keys, str | bytes):
            raise TypeError("keys must be a list of keys: write [key] for a single one")
        self.keys = [self._encode(key) for key in keys]
        self.payloads = None if payloads is None else [to_json(each) for each in payloads]
        if self.payloads is not None and len(self.payloads) != len(self.keys):
            raise ValueError(f"{len(self.keys)} keys, but {len(self.payloads)} payloads")

    @staticmethod
    def _encode(key: Key) -> str:
        if isinstance(key, bool) or not isinstance(key, str | int):
            raise TypeError(f"a key must be a str or an int, not {type(key).__name__}")
        return to_json(key)

    def spans(self, most_keys: int) -> Iterator[range]:
        start = size = 0
        for index, key in enumerate(self.keys):
            more = len(key) + (len(self.payloads[index]) if self.payloads else 0)
            if index > start and (index - start == most_keys or size + more > BATCH_BYTES):
                yield range(start, index)
                start, size = index, 0
            size += more
        if self.keys:
            yield range(start, len(self.keys))

    def body(self, span: range, terms: dict[str, str]) -> str:
        fields = [f'"{name}":{to_json(value)}' for name, value in terms.items()]
        for name, column in (("keys", self.keys), ("payloads", self.payloads)):
            if column is not None:
                fields.append(f'"{name}":[{",".join(column[span.start : span.stop])}]')
        return "{" + ",".join(fields) + "}"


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
        self,
        batch: Batch,
        ttl: Duration | None,
        idempotency_key: str | None,
        lease: str | None = None,
    ) -> Operation[list[bool]]:
        terms = _ttl(ttl) | ({} if lease is None else {"lease": lease})
        return _repeatable(
            idempotency_key, lambda key: self._in_parts("/check-and-add", batch, "new", terms, key)
        )

    def add(self, batch: Batch, ttl: Duration | None) -> Operation[int]:
        return self._in_parts("/add", batch, "added", _ttl(ttl), _fresh_key(), counted=True)

    def per_key(self, path: str, batch: Batch, field: str) -> Operation[list[Any]]:
        return self._in_parts(path, batch, field, {})

    def count(self, path: str, batch: Batch, field: str) -> Operation[int]:
        return self._in_parts(path, batch, field, {}, counted=True)

    def remove_prefix(self, prefix: str) -> Operation[int]:
        return _ask("POST", f"{self.path}/remove", {"prefix": prefix}, "removed", int)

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

    def release(self, lease: str) -> Operation[None]:
        return _delete(f"{self.path}/leases/{lease}")

    def reclaim(self, lease: str, limit: int, idempotency_key: str | None) -> Operation[list[Work]]:
        def operation(key: str) -> Operation[list[Work]]:
            body = to_json({"lease": lease, "limit": limit})
            answer = yield Call("POST", f"{self.path}/reclaim", body, key)
            return _work(answer)

        return _repeatable(idempotency_key, operation)

    def set_aside(self, limit: int) -> Operation[list[SetAside]]:
        answer = yield Call("GET", f"{self.path}/set-aside?limit={limit:d}")
        work = _work(answer)
        attempts = _answers.column(answer, "attempts", (int,), len(work))
        return [SetAside(*each, count) for each, count in zip(work, attempts, strict=True)]

    def _in_parts(
        self,
        path: str,
        batch: Batch,
        field: str,
        terms: dict[str, str],
        idempotency_key: str | None = None,
        *,
        counted: bool = False,
    ) -> Operation[Any]:
        """Sends a batch in order, halving any part that is past this server's limits."""
        answers: Any = 0 if counted else []
        rejected: dict[int, str] = {}
        waiting = list(batch.spans(self._batch_size))[::-1]
        while waiting:
            span = waiting.pop()
            # Two parts may hold the same keys, and the second must not pass for the first's retry.
            part_key = idempotency_key and f"{idempotency_key}.{span.start}"
            try:
                answer = yield Call("POST", self.path + path, batch.body(span, terms), part_key)
            except Refused as error:
                if error.status != 413:
                    raise
                if len(span) > 1:
                    waiting += [span[len(span) // 2 :], span[: len(span) // 2]]
                    continue
                answer = {
                    field: 0 if counted else [None],
                    "rejected": [{"index": 0, "detail": str(error)}],
                }
            reasons = _answers.rejections(answer, len(span))
            if counted:
                answers += _answers.field(answer, field, int)
            else:
                answers += _answers.per_key(answer, field, len(span), reasons)
            rejected |= {span[index]: detail for index, detail in reasons.items()}
        if rejected:
            index, detail = next(iter(rejected.items()))
            message = f"{len(rejected)} of {len(batch.keys)} keys rejected; at {index}: {detail}"
            raise KeysRejected(message, rejected, answers)
        return answers


def _work(answer: Any) -> list[Work]:
    keys = _answers.column(answer, "keys", (str, int, dict))
    return list(map(Work, keys, _answers.column(answer, "payloads", (object,), len(keys))))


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
