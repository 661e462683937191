"""The asyncio client."""

from __future__ import annotations

import asyncio
import builtins
import inspect
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from . import _answers
from ._async_transport import AsyncTransport
from ._batch import Batch
from ._errors import FirstseenError, LeaseLapsed
from ._http import Answer, Call, Endpoint, FailedTry, Reply, Retries, StreamCut, cut_short
from ._merge import Member, Merger
from ._protocol import Operation, SetProtocol
from ._types import Claims, Duration, HostCount, Key, SetAside, State, Work, Worked, seconds
from ._worker import Links, Worker, deferring_sigterm, to_queue

T = TypeVar("T")

logger = logging.getLogger("firstseen")


class AsyncClient:
    """A connection to one set, for asyncio. Its arguments and methods are those of ``Client``."""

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
        self._transport = AsyncTransport(Endpoint(server, token, ca_file, timeout))
        self._merger = Merger(batch_size)
        self._retry_for = retry_for
        self._renewals: builtins.set[asyncio.Task[None]] = builtins.set()

    async def check_and_add(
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
        return await self._run(self._set.claim(batch, ttl, idempotency_key))

    async def queue(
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
        return await self._run(self._set.claim(batch, ttl, idempotency_key, queue=True))

    async def work(
        self,
        handle: Callable[[Work], Awaitable[Links] | AsyncIterator[Key | Work] | Links],
        *,
        concurrency: int = 1,
        lease_ttl: Duration = 30,
        retry_after: Duration = 10,
    ) -> Worked:
        """As ``Client.work``, with a coroutine function or an asynchronous generator."""
        worker = Worker(self._set, handle, concurrency, retry_after)

        async def attempt(lease: AsyncLease, work: Work) -> None:
            try:
                found = handle(work)
                if isinstance(found, AsyncIterator):
                    links = to_queue([link async for link in found])
                else:
                    links = to_queue(await found if inspect.isawaitable(found) else found)
            except Exception as error:
                await self._run(worker.fail(lease.id, work, error))
            else:
                await self._run(worker.finish(work, links))

        async def work_under(lease: AsyncLease) -> None:
            running: dict[asyncio.Task[None], Work] = {}
            try:
                while (taken := await self._run(worker.take(lease.id, len(running)))) is not None:
                    running |= {asyncio.create_task(attempt(lease, work)): work for work in taken}
                    if not running:
                        await asyncio.sleep(worker.pause)
                        continue
                    done, _ = await asyncio.wait(
                        running, timeout=worker.pause, return_when=asyncio.FIRST_COMPLETED
                    )
                    for task in done:
                        work = running.pop(task)
                        try:
                            task.result()
                        except asyncio.CancelledError as leaked:
                            await self._run(worker.fail(lease.id, work, leaked))
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

        this = asyncio.current_task()
        assert this is not None
        cancel = partial(this.get_loop().call_soon_threadsafe, this.cancel)
        while True:
            with deferring_sigterm(cancel), suppress(LeaseLapsed):
                async with await self.lease(lease_ttl) as lease:
                    await work_under(lease)
                return worker.worked

    async def check(self, keys: Iterable[Key]) -> list[bool]:
        """Whether each key is stored. Exact, and changes nothing."""
        return await self._run(self._set.per_key("/check", Batch(keys), "present"))

    async def maybe(self, keys: Iterable[Key]) -> list[bool]:
        """The filter's answer alone: ``False`` is certain."""
        return await self._run(self._set.per_key("/check?confirm=false", Batch(keys), "maybe"))

    async def lookup(self, keys: Iterable[Key]) -> list[dict[str, Any] | None]:
        """Why each key is a duplicate, or ``None`` if it is not stored."""
        return await self._run(self._set.per_key("/lookup", Batch(keys), "entries"))

    async def add(self, keys: Iterable[Key], *, ttl: Duration | None = None) -> int:
        """Stores the keys, and returns how many were new."""
        return await self._run(self._set.add(Batch(keys), ttl))

    async def remove(self, keys: Iterable[Key]) -> int:
        """Forgets the keys, and returns how many were stored."""
        return await self._run(self._set.count("/remove", Batch(keys), "removed"))

    async def remove_prefix(self, prefix: str) -> int:
        """Forgets every key that starts with the prefix, and returns how many there were."""
        return await self._run(self._set.remove_prefix(prefix))

    async def lease(self, ttl: Duration = 30) -> AsyncLease:
        """Opens a lease that a task renews until it is released."""
        return AsyncLease(self, await self._run(self._set.open_lease(seconds(ttl))), seconds(ttl))

    async def ack(
        self, keys: Iterable[Key | Work], *, versions: Iterable[str | None] | None = None
    ) -> int:
        """Finishes the keys, whoever holds them, and returns how many were unfinished.

        With versions, which a ``Work`` brings along, it leaves a key that has changed since.
        """
        return await self._run(self._set.count("/ack", Batch(keys).to_report(versions), "acked"))

    async def set_aside(self, limit: int | None = 100) -> list[SetAside]:
        """Lists keys that failed for good; with ``limit=None``, all of them."""
        return await self._run(self._set.set_aside(limit))

    async def requeue(
        self,
        keys: Iterable[Key] | None = None,
        *,
        reasons: Iterable[str | None] | None = None,
        all: bool = False,
    ) -> int:
        """Makes set-aside keys reclaimable again, and returns how many there were."""
        return await self._run(self._set.requeue(keys, reasons, all))

    async def params(self) -> dict[str, Any]:
        """The set's size, filter figures and counts of unfinished keys."""
        return await self._run(self._set.params())

    async def put_set(self, **settings: Any) -> None:
        """Creates the set, or changes it, as in ``put_set(keys="url", capacity="100M")``."""
        await self._run(self._set.put(settings))

    async def delete_set(self) -> None:
        """Deletes the set with all its keys."""
        await self._run(self._set.delete())

    async def sets(self) -> list[dict[str, Any]]:
        """Describes every set on the server."""
        return await self._run(self._set.sets())

    async def rebuild(self) -> None:
        """Starts a rebuild of the filter."""
        await self._run(self._set.rebuild())

    async def count(self, prefix: str | None = None) -> int:
        """The number of live keys, or of those under the prefix. It may take minutes."""
        return await self._run(self._set.count_keys(prefix))

    async def hosts(self, limit: int = 20) -> list[HostCount]:
        """The hosts with the most keys, largest first. It may take minutes."""
        return await self._run(self._set.hosts(limit))

    async def export(
        self, prefix: str | None = None, state: State | None = None
    ) -> AsyncIterator[Key]:
        """Streams the live keys, or only those under the prefix or in the state.

        A stream that is cut raises ``Unavailable``, or ``Refused`` if the server now refuses the
        same request, as it does for damaged data.
        """
        call, export = self._set.export(prefix, state), _answers.Export()
        try:
            async with aclosing(await self._retry(partial(self._transport.stream, call))) as chunks:
                async for chunk in chunks:
                    for key in export.feed(chunk):
                        yield key
        except StreamCut as cut:
            raise cut_short(cut, await self._transport.probe(call)) from cut.__cause__
        export.end()

    async def aclose(self) -> None:
        """Closes the connections. A lease that was not released lapses in its own time."""
        for renewal in self._renewals:
            renewal.cancel()
        await asyncio.gather(*self._renewals, return_exceptions=True)
        await self._transport.close()

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _run(self, operation: Operation[T]) -> T:
        try:
            call = next(operation)
            while True:
                try:
                    answer = (await self._answer(call)).value
                except FirstseenError as error:
                    call = operation.throw(error)
                else:
                    call = operation.send(answer)
        except StopIteration as finished:
            result: T = finished.value
            return result

    def _answer(self, call: Call | Member) -> Awaitable[Answer]:
        if isinstance(call, Member):
            return self._retry(partial(self._try_member, call))
        return self._retry(partial(self._transport.send, call), call.retried)

    async def _try_member(self, member: Member) -> Reply:
        """Tasks gather for one turn of the loop."""
        if not member.may_join:
            return await self._transport.send(member.call)
        woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        # The future is cancelled at once with its task, which runs again only later.
        group = self._merger.join(member, partial(_wake, woken), woken.cancelled)
        if group.leader is not member:
            await woken
        else:
            reply = None
            try:
                await asyncio.sleep(0)
                reply = await self._transport.send(self._merger.close(group), group.before_body)
            finally:
                self._merger.settle(group, reply)
        return group.reply_to(member) or await self._transport.send(member.call)

    async def _retry(
        self, try_once: Callable[[], Awaitable[T | FailedTry]], retried: bool = True
    ) -> T:
        retries = Retries(self._retry_for if retried else 0)
        while isinstance(reply := await try_once(), FailedTry):  # noqa: ASYNC110
            await asyncio.sleep(retries.pause_after(reply))
        return reply


def _wake(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)


class AsyncLease:
    """Holds the keys claimed under it as unfinished until ``ack`` is called for them."""

    def __init__(self, client: AsyncClient, id: str, ttl: float) -> None:
        self.id = id
        self._client = client
        self._over = False
        self._renewal = asyncio.create_task(self._renew(ttl / 3))
        client._renewals.add(self._renewal)
        self._renewal.add_done_callback(client._renewals.discard)

    @property
    def lapsed(self) -> bool:
        """Whether the lease was released, or a renewal found that it had lapsed."""
        return self._over

    async def check_and_add(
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
        return await client._run(client._set.claim(batch, ttl, idempotency_key, lease=self.id))

    async def reclaim(self, limit: int = 100, *, idempotency_key: str | None = None) -> list[Work]:
        """Takes reclaimable keys."""
        return await self._client._run(self._client._set.reclaim(self.id, limit, idempotency_key))

    async def fail(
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
        return await client._run(client._set.fail(self.id, batch, reason, retry_after, retry))

    async def release(self) -> None:
        """Ends the lease now. Its unfinished keys become reclaimable, and lose no attempt."""
        await self._end(None)

    async def __aenter__(self) -> AsyncLease:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A CancelledError that nobody asked for has leaked from the work, and is a crash.
        cancelling = getattr(asyncio.current_task(), "cancelling", lambda: True)
        has_leaked = isinstance(error, asyncio.CancelledError) and not cancelling()
        await self._end(RuntimeError() if has_leaked else error)

    async def _end(self, error: BaseException | None) -> None:
        self._over = True
        self._renewal.cancel()
        await self._client._run(self._client._set.release(self.id, error))

    async def _renew(self, interval: float) -> None:
        client = self._client
        while not self._over:
            await asyncio.sleep(interval)
            try:
                await client._run(client._set.renew(self.id, interval))
            except LeaseLapsed:
                self._over = True
            except FirstseenError as error:
                logger.debug("Could not renew lease %s: %s", self.id, error)
