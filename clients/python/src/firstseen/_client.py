"""The blocking client."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import httpx

from . import _answers, _http
from ._errors import FirstseenError, LeaseLapsed
from ._protocol import Batch, Call, Operation, SetProtocol
from ._types import Duration, Key, SetAside, Work, seconds

T = TypeVar("T")

logger = logging.getLogger("firstseen")


class Client:
    """A connection to one set. Threads may share it.

    :param server: The service's address; else ``FIRSTSEEN_SERVER``, else this machine's port 7331.
    :param set: The set's name.
    :param token: Else ``FIRSTSEEN_WORKER_TOKEN``, else ``FIRSTSEEN_ADMIN_TOKEN``.
    :param ca_file: PEM certificates to trust in place of the system's; else ``FIRSTSEEN_CA_FILE``.
    :param timeout: Seconds of silence after which one try is given up.
    :param retry_for: Seconds for which a request is tried again before it raises ``Unavailable``.
    :param batch_size: The most keys in one request; a longer list is split.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        set: str = "default",
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 30,
        retry_for: float = 60,
        batch_size: int = 10_000,
    ) -> None:
        self._set = SetProtocol(set, batch_size)
        self._http = httpx.Client(**_http.httpx_options(server, token, ca_file, timeout))
        self._retry_for = retry_for

    def check_and_add(
        self,
        keys: Iterable[Key],
        *,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> list[bool]:
        """Claims the keys, and says of each whether it is new."""
        return self._run(self._set.claim(Batch(keys), ttl, idempotency_key))

    def check(self, keys: Iterable[Key]) -> list[bool]:
        """Whether each key is stored. Exact, and changes nothing."""
        return self._run(self._set.per_key("/check", Batch(keys), "present"))

    def maybe(self, keys: Iterable[Key]) -> list[bool]:
        """The filter's answer alone: ``False`` is certain."""
        return self._run(self._set.per_key("/check?confirm=false", Batch(keys), "maybe"))

    def lookup(self, keys: Iterable[Key]) -> list[dict[str, Any] | None]:
        """Why each key is a duplicate, or ``None`` if it is not stored."""
        return self._run(self._set.per_key("/lookup", Batch(keys), "entries"))

    def add(self, keys: Iterable[Key], *, ttl: Duration | None = None) -> int:
        """Stores the keys, and returns how many were new."""
        return self._run(self._set.add(Batch(keys), ttl))

    def remove(self, keys: Iterable[Key]) -> int:
        """Forgets the keys, and returns how many were stored."""
        return self._run(self._set.count("/remove", Batch(keys), "removed"))

    def remove_prefix(self, prefix: str) -> int:
        """Forgets every key that starts with the prefix, and returns how many there were."""
        return self._run(self._set.remove_prefix(prefix))

    def lease(self, ttl: Duration = 30) -> Lease:
        """Opens a lease that a thread renews until it is released."""
        return Lease(self, self._run(self._set.open_lease(seconds(ttl))), seconds(ttl))

    def ack(self, keys: Iterable[Key]) -> int:
        """Finishes the keys, whoever holds them, and returns how many were unfinished."""
        return self._run(self._set.count("/ack", Batch(keys), "acked"))

    def set_aside(self, limit: int = 100) -> list[SetAside]:
        """Lists keys that had all their attempts."""
        return self._run(self._set.set_aside(limit))

    def params(self) -> dict[str, Any]:
        """The set's size, filter figures and counts of unfinished keys."""
        return self._run(self._set.params())

    def put_set(self, **settings: Any) -> None:
        """Creates the set, or changes it, as in ``put_set(keys="url", capacity="100M")``."""
        self._run(self._set.put(settings))

    def delete_set(self) -> None:
        """Deletes the set with all its keys."""
        self._run(self._set.delete())

    def sets(self) -> list[dict[str, Any]]:
        """Describes every set on the server."""
        return self._run(self._set.sets())

    def rebuild(self) -> None:
        """Starts a rebuild of the filter."""
        self._run(self._set.rebuild())

    def export(self) -> Iterator[Key]:
        """Streams every live key. A stream that is cut raises ``Unavailable``."""
        with closing(self._send(Call("GET", f"{self._set.path}/export"), stream=True)) as response:
            export = _answers.Export()
            try:
                for chunk in response.iter_bytes():
                    yield from export.feed(chunk)
            except httpx.RequestError as error:
                raise _http.cut_short(error) from error
            export.end()

    def close(self) -> None:
        """Closes the connections. A lease that was not released lapses in its own time."""
        self._http.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, operation: Operation[T]) -> T:
        try:
            call = next(operation)
            while True:
                try:
                    answer = _http.answer(self._send(call))
                except FirstseenError as error:
                    call = operation.throw(error)
                else:
                    call = operation.send(answer)
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _send(self, call: Call, *, stream: bool = False) -> httpx.Response:
        retries = _http.Retries(self._retry_for)
        while True:
            try:
                response = self._http.send(_http.build(self._http, call), stream=stream)
                if response.is_success:
                    return response
                response.read()
            except httpx.RequestError as error:
                time.sleep(retries.after_error(error))
            else:
                time.sleep(retries.after_status(response))


class Lease:
    """Holds the keys claimed under it as unfinished until ``Client.ack`` is called for them."""

    def __init__(self, client: Client, id: str, ttl: float) -> None:
        self.id = id
        self._client = client
        self._over = threading.Event()
        threading.Thread(target=self._renew, args=(ttl / 3,), daemon=True).start()

    @property
    def lapsed(self) -> bool:
        """Whether the lease was released, or a renewal found that it had lapsed."""
        return self._over.is_set()

    def check_and_add(
        self,
        keys: Iterable[Key],
        payloads: Iterable[Any] | None = None,
        *,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> list[bool]:
        """Claims the keys, each with a JSON value that ``reclaim`` will return beside it."""
        batch = Batch(keys, payloads)
        return self._client._run(self._client._set.claim(batch, ttl, idempotency_key, self.id))

    def reclaim(self, limit: int = 100, *, idempotency_key: str | None = None) -> list[Work]:
        """Takes over unfinished keys of lapsed leases."""
        return self._client._run(self._client._set.reclaim(self.id, limit, idempotency_key))

    def release(self) -> None:
        """Ends the lease now, which makes its unfinished keys reclaimable."""
        self._over.set()
        self._client._run(self._client._set.release(self.id))

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _renew(self, interval: float) -> None:
        client = self._client
        while not self._over.wait(interval):
            try:
                client._run(client._set.renew(self.id, interval))
            except LeaseLapsed:
                self._over.set()
            except FirstseenError as error:
                logger.debug("Could not renew lease %s: %s", self.id, error)
            except RuntimeError:
                # What httpx raises once the client is closed.
                if not client._http.is_closed:
                    raise
                return
