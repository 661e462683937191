"""The blocking client."""

from __future__ import annotations

import inspect
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

from . import _answers
from ._batch import Batch
from ._errors import FirstseenError, LeaseLapsed
from ._http import Answer, Call, Endpoint, FailedTry, Reply, Retries, StreamCut, cut_short
from ._merge import PATIENCE, Member, Merger
from ._protocol import Operation, SetProtocol
from ._transport import Transport
from ._types import Claims, Duration, HostCount, Key, SetAside, State, Work, Worked, seconds
from ._worker import Links, Worker, deferring_sigterm, to_queue

T = TypeVar("T")

logger = logging.getLogger("firstseen")


class Client:
    """A connection to one set. Threads may share it.

    :param server: The service's address; else ``FIRSTSEEN_SERVER``, else this machine's port 7331.
    :param set: The set's name.
    :param token: Else ``FIRSTSEEN_WORKER_TOKEN``, else ``FIRSTSEEN_ADMIN_TOKEN``.
    :param ca_file: PEM certificates to trust in place of the system's; else ``FIRSTSEEN_CA_FILE``.
    :param timeout: Seconds of silence after which one try is given up. A call that scans the set,
        such as ``count``, waits for at least an hour.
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
        self._transport = Transport(Endpoint(server, token, ca_file, timeout))
        self._merger = Merger(batch_size)
        self._retry_for = retry_for

    def check_and_add(
        self,
        keys: Iterable[Key | Work],
        *,
        versions: Iterable[str | None] | None = None,
        version: str | None = None,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> Claims:
        """Claims the keys, and says of each whether it is new or has another version now."""
        batch = Batch(keys).to_claim(None, versions, version)
        return self._run(self._set.claim(batch, ttl, idempotency_key))

    def queue(
        self,
        keys: Iterable[Key | Work],
        payloads: Iterable[Any] | None = None,
        *,
        versions: Iterable[str | None] | None = None,
        version: str | None = None,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> Claims:
        """Claims the keys. The new ones wait, with their payloads, for any worker."""
        batch = Batch(keys).to_claim(payloads, versions, version)
        return self._run(self._set.claim(batch, ttl, idempotency_key, queue=True))

    def work(
        self,
        handle: Callable[[Work], Links],
        *,
        concurrency: int = 1,
        lease_ttl: Duration = 30,
        retry_after: Duration = 10,
    ) -> Worked:
        """Calls ``handle`` for each queued key, until no worker has an unfinished one.

        The links that it returns or yields are queued, and then its key is acknowledged. If it
        raises, the key is tried again after ``retry_after``, or set aside. Any number of processes
        may do this at once. Within one, raise ``concurrency``, which uses threads, rather than call
        it twice: a crash is blamed on a key that is alone in its lease.
        """
        if inspect.iscoroutinefunction(handle) or inspect.isasyncgenfunction(handle):
            raise TypeError("handle is asynchronous: pass it to AsyncClient.work")
        worker = Worker(self._set, handle, concurrency, retry_after)

        def attempt(lease: Lease, work: Work) -> None:
            try:
                links = to_queue(handle(work))
            except Exception as error:
                self._run(worker.fail(lease.id, work, error))
            else:
                self._run(worker.finish(work, links))

        def work_under(lease: Lease, pool: ThreadPoolExecutor) -> None:
            running: set[Future[None]] = set()
            while (taken := self._run(worker.take(lease.id, len(running)))) is not None:
                for work in taken:
                    if concurrency == 1:
                        attempt(lease, work)
                    else:
                        running.add(pool.submit(attempt, lease, work))
                if not running:
                    time.sleep(worker.pause)
                done, running = wait(running, worker.pause, FIRST_COMPLETED)
                for future in done:
                    future.result()

        while True:
            with (
                deferring_sigterm(sys.exit),
                suppress(LeaseLapsed),
                self.lease(lease_ttl) as lease,
                ThreadPoolExecutor(concurrency) as pool,
            ):
                try:
                    work_under(lease, pool)
                except (KeyboardInterrupt, SystemExit):
                    if concurrency > 1:
                        logger.warning(
                            "Stopping once the keys in hand are done, or at a second signal"
                        )
                    raise
                return worker.worked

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

    def ack(
        self, keys: Iterable[Key | Work], *, versions: Iterable[str | None] | None = None
    ) -> int:
        """Finishes the keys, whoever holds them, and returns how many were unfinished.

        With versions, which a ``Work`` brings along, it leaves a key that has changed since.
        """
        return self._run(self._set.count("/ack", Batch(keys).to_report(versions), "acked"))

    def set_aside(self, limit: int | None = 100) -> list[SetAside]:
        """Lists keys that failed for good; with ``limit=None``, all of them."""
        return self._run(self._set.set_aside(limit))

    def requeue(
        self,
        keys: Iterable[Key] | None = None,
        *,
        reasons: Iterable[str | None] | None = None,
        all: bool = False,
    ) -> int:
        """Makes set-aside keys reclaimable again, and returns how many there were."""
        return self._run(self._set.requeue(keys, reasons, all))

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

    def count(self, prefix: str | None = None) -> int:
        """The number of live keys, or of those under the prefix. It may take minutes."""
        return self._run(self._set.count_keys(prefix))

    def hosts(self, limit: int = 20) -> list[HostCount]:
        """The hosts with the most keys, largest first. It may take minutes."""
        return self._run(self._set.hosts(limit))

    def export(self, prefix: str | None = None, state: State | None = None) -> Iterator[Key]:
        """Streams the live keys, or only those under the prefix or in the state.

        A stream that is cut raises ``Unavailable``, or ``Refused`` if the server now refuses the
        same request, as it does for damaged data.
        """
        call, export = self._set.export(prefix, state), _answers.Export()
        try:
            with closing(self._retry(partial(self._transport.stream, call))) as chunks:
                for chunk in chunks:
                    yield from export.feed(chunk)
        except StreamCut as cut:
            raise cut_short(cut, self._transport.probe(call)) from cut.__cause__
        export.end()

    def close(self) -> None:
        """Closes the connections. A lease that was not released lapses in its own time."""
        self._transport.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, operation: Operation[T]) -> T:
        try:
            call = next(operation)
            while True:
                try:
                    answer = self._answer(call).value
                except FirstseenError as error:
                    call = operation.throw(error)
                else:
                    call = operation.send(answer)
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _answer(self, call: Call | Member) -> Answer:
        if isinstance(call, Member):
            return self._retry(partial(self._try_member, call))
        return self._retry(partial(self._transport.send, call), call.retried)

    def _try_member(self, member: Member) -> Reply:
        """Threads gather while an earlier request is under way."""
        if not member.may_join:
            return self._transport.send(member.call)
        asleep, has_left, reply = threading.Lock(), False, None
        asleep.acquire()
        group = self._merger.join(member, asleep.release, lambda: has_left)
        try:
            if group.leader is not member:
                asleep.acquire()
            else:
                if group.is_behind:
                    asleep.acquire(timeout=PATIENCE)
                reply = self._transport.send(self._merger.close(group), group.before_body)
        finally:
            has_left = True
            if group.leader is member:
                self._merger.settle(group, reply)
        return group.reply_to(member) or self._transport.send(member.call)

    def _retry(self, try_once: Callable[[], T | FailedTry], retried: bool = True) -> T:
        retries = Retries(self._retry_for if retried else 0)
        while isinstance(reply := try_once(), FailedTry):
            time.sleep(retries.pause_after(reply))
        return reply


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
        keys: Iterable[Key | Work],
        payloads: Iterable[Any] | None = None,
        *,
        versions: Iterable[str | None] | None = None,
        version: str | None = None,
        ttl: Duration | None = None,
        idempotency_key: str | None = None,
    ) -> Claims:
        """Claims the keys, each with a JSON value that ``reclaim`` will return beside it."""
        client, batch = self._client, Batch(keys).to_hold(payloads, versions, version)
        return client._run(client._set.claim(batch, ttl, idempotency_key, lease=self.id))

    def reclaim(self, limit: int = 100, *, idempotency_key: str | None = None) -> list[Work]:
        """Takes reclaimable keys."""
        return self._client._run(self._client._set.reclaim(self.id, limit, idempotency_key))

    def fail(
        self,
        keys: Iterable[Key | Work],
        reason: str | None = None,
        *,
        retry_after: Duration = 0,
        retry: bool = True,
        versions: Iterable[str | None] | None = None,
    ) -> int:
        """Counts a failed attempt at each key that this lease holds, and returns their number."""
        client, batch = self._client, Batch(keys).to_report(versions)
        return client._run(client._set.fail(self.id, batch, reason, retry_after, retry))

    def release(self) -> None:
        """Ends the lease now. Its unfinished keys become reclaimable, and lose no attempt."""
        self._end(None)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._over.set()
        self._client._run(self._client._set.release(self.id, error))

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
                if not client._transport.is_closed:
                    raise
                return
