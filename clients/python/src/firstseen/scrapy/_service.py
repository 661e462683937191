"""A worker's link to the service: one lease at a time, and calls that outlast an outage."""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from scrapy.crawler import Crawler

from .. import (
    AsyncClient,
    AsyncLease,
    FirstseenError,
    KeysRejected,
    LeaseLapsed,
    Unavailable,
    UnknownSet,
    Work,
)
from .._http import backoff
from ._keys import Keys

T = TypeVar("T")

logger = logging.getLogger("firstseen.scrapy")


class Service:
    """Its calls are made one at a time, and fail only on errors that waiting cannot cure."""

    def __init__(self, crawler: Crawler, count: Callable[[str], None]) -> None:
        assert crawler.spider is not None
        settings = crawler.settings
        usual_name = re.sub(r"[^A-Za-z0-9._-]|^\.", "_", crawler.spider.name)
        self.set_name: str = settings.get("FIRSTSEEN_SET") or usual_name
        self.lease_seconds = settings.getfloat("FIRSTSEEN_LEASE_SECONDS", 30)
        self.paused = True
        self._count = count
        self._lease: AsyncLease | None = None
        self._client = AsyncClient(
            settings.get("FIRSTSEEN_SERVER"),
            set=self.set_name,
            token=settings.get("FIRSTSEEN_WORKER_TOKEN"),
            ca_file=settings.get("FIRSTSEEN_CA_FILE"),
            retry_for=0,
        )

    async def open_set(self, keys: Keys) -> None:
        """Creates the set if there is none, and otherwise leaves its settings as they are."""
        try:
            params = await self.params()
        except UnknownSet:
            logger.warning("There is no set %r yet, so every page is new", self.set_name)
            await self._patiently(lambda: self._client.put_set(**keys.set_settings))
            params = await self.params()
        if params["keys"] != keys.set_settings["keys"]:
            raise FirstseenError(
                f"the set {self.set_name!r} holds {params['keys']} keys, but FIRSTSEEN_KEYS = "
                f"{keys.mode!r} needs {keys.set_settings['keys']} keys: change FIRSTSEEN_KEYS, "
                "or name another set in FIRSTSEEN_SET"
            )
        logger.info("Using the set %r, which holds %d keys", self.set_name, params["count"])

    async def params(self) -> dict[str, Any]:
        return await self._patiently(self._client.params)

    async def claim(self, keys: list[str], payloads: list[Any]) -> Sequence[bool | None]:
        """Whether each key is new; ``None`` if it, or its payload, was rejected."""
        self._count("claim_calls")
        return await self._leased(
            lambda lease, once: _despite_rejections(
                lease.check_and_add(keys, payloads, idempotency_key=once)
            )
        )

    async def lookup(self, keys: list[str]) -> list[Any]:
        return await self._patiently(lambda: _despite_rejections(self._client.lookup(keys)))

    async def finish(self, keys: list[str], single_use_keys: list[str]) -> None:
        # The only keys that can be rejected here are those that were never claimed.
        if keys:
            await self._patiently(lambda: _despite_rejections(self._client.ack(keys)))
        if single_use_keys:
            await self._patiently(lambda: _despite_rejections(self._client.remove(single_use_keys)))

    async def reclaim(self, limit: int) -> list[Work]:
        return await self._leased(lambda lease, once: lease.reclaim(limit, idempotency_key=once))

    async def fail(self, keys: list[str], reason: str) -> None:
        await self._leased(lambda lease, _: _despite_rejections(lease.fail(keys, reason)))

    async def release(self) -> None:
        """Gives up the lease. The next call that needs one opens another."""
        lease, self._lease = self._lease, None
        if lease is not None:
            await self._patiently(lease.release)

    async def close(self) -> None:
        await self._client.aclose()

    async def _leased(self, call: Callable[[AsyncLease, str], Awaitable[T]]) -> T:
        """Every try under one lease has one idempotency key, so a lost answer is given again.

        If the lease lapses after a try has landed, that try's keys come back as duplicates here,
        and as work from a later reclaim.
        """
        once = secrets.token_hex(16)

        async def under_lease() -> T:
            while True:
                self._lease = self._lease or await self._client.lease(self.lease_seconds)
                try:
                    return await call(self._lease, once)
                except LeaseLapsed:
                    logger.warning("The lease lapsed, so some pages may be fetched twice")
                    self._count("leases_lapsed")
                    self._lease = None

        return await self._patiently(under_lease)

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        pauses = backoff()
        failures = 0
        while True:
            try:
                result = await call()
            except Unavailable as error:
                self.paused = True
                failures += 1
                # A single failure is usually a connection that the server closed as idle.
                if failures == 2:
                    logger.warning("Pausing until firstseen is back: %s", error)
                    self._count("pauses")
                await asyncio.sleep(next(pauses))
            else:
                if failures >= 2:
                    logger.info("firstseen is back")
                self.paused = False
                return result


async def _despite_rejections(call: Awaitable[T]) -> T:
    try:
        return await call
    except KeysRejected as error:
        answers: T = error.answers
        return answers
