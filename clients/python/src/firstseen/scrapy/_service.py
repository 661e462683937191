"""A worker's link to the service: its leases, and calls that outlast an outage."""

import asyncio
import logging
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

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
from .._batch import Batch
from .._http import backoff
from ._copies import Payload
from ._keys import Keys, is_temporary
from ._ticket import Ticket

T = TypeVar("T")

Purpose: TypeAlias = Literal["pages", "feeds"]
"""Pages that only wait for a feed have a lease apart, so that no crash is blamed on them."""

logger = logging.getLogger("firstseen.scrapy")

LIMITS_TOO_LOW = "the server's limits on keys and payloads are too low for Scrapy"

_KEYS_PER_CALL = 10_000
_LED_TO = "led_to"


class Service:
    """Its calls are made one at a time, and fail only on errors that waiting cannot cure."""

    def __init__(self, crawler: Crawler, count: Callable[[str], None]) -> None:
        assert crawler.spider is not None
        settings = crawler.settings
        usual_name = re.sub(r"[^A-Za-z0-9._-]|^\.", "_", crawler.spider.name)
        self.set_name: str = settings.get("FIRSTSEEN_SET") or usual_name
        self.lease_seconds = settings.getfloat("FIRSTSEEN_LEASE_SECONDS", 30)
        self.paused = True
        self.last_answer = time.monotonic()
        self.has_taken_pages = False
        """Whether the present lease for pages may hold any."""
        self.drops_params = False
        self._count = count
        self._leases: dict[Purpose, AsyncLease] = {}
        self.client = AsyncClient(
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
            await self.call(self.client.put_set, **keys.set_settings)
            params = await self.params()
        if params["keys"] != keys.set_settings["keys"]:
            raise FirstseenError(
                f"the set {self.set_name!r} holds {params['keys']} keys, but FIRSTSEEN_KEYS = "
                f"{keys.mode!r} needs {keys.set_settings['keys']} keys: change FIRSTSEEN_KEYS, "
                "or name another set in FIRSTSEEN_SET"
            )
        sets = await self.call(self.client.sets)
        self.drops_params = any(s["name"] == self.set_name and s.get("drop_params") for s in sets)
        logger.info("Using the set %r, which holds %d keys", self.set_name, params["count"])

    async def params(self) -> dict[str, Any]:
        return await self.call(self.client.params)

    async def check(self, keys: list[str]) -> Sequence[bool | None]:
        return await self.call(self.client.check, keys) if keys else []

    async def claim(
        self, tickets: list[Ticket], purpose: Purpose = "pages"
    ) -> Sequence[bool | None]:
        """Whether each key is new; ``None`` if it, or its payload, was rejected."""
        if not tickets:
            return []
        work = [Work(each.key, _stored(each), each.version) for each in tickets]
        answers = await self._leased(purpose, AsyncLease.check_and_add, work)
        self.has_taken_pages |= purpose == "pages" and any(answers)
        for ticket in tickets:
            ticket.lease = self._leases[purpose].id
        return answers

    async def reclaim(self, limit: int) -> list[Ticket]:
        work = await self._leased("pages", AsyncLease.reclaim, limit)
        self.has_taken_pages |= bool(work)
        lease = self._leases["pages"].id
        # Another program may have put keys in the set.
        payloads = [each.payload if isinstance(each.payload, dict) else {} for each in work]
        return [
            Ticket(str(each.key), payload, each.version, lease, payload.pop(_LED_TO, []))
            for each, payload in zip(work, payloads, strict=True)
        ]

    async def ack(self, tickets: list[Ticket]) -> None:
        removed = {each.key for each in tickets if each.forget or is_temporary(each.key)}
        if work := [_work(each) for each in tickets if each.key not in removed]:
            await self.call(self.client.ack, work)
        await self.remove(list(removed))

    async def remove(self, keys: list[str]) -> None:
        for start in range(0, len(keys), _KEYS_PER_CALL):
            await self.call(self.client.remove, keys[start : start + _KEYS_PER_CALL])

    async def set_aside(self, failures: list[tuple[Ticket, str]]) -> None:
        """A page whose lease has ended is left alone. It is reclaimed, and has another try."""
        groups = defaultdict(list)
        for ticket, reason in failures:
            if ticket.lease is not None:
                groups[ticket.lease, reason].append(_work(ticket))
        for (lease, reason), work in groups.items():
            await self.call(self._fail, lease, work, reason)

    async def replace_lease(self) -> None:
        """Gives up the pages that it holds. A worker always has a lease, which shows it to run."""
        old = self._leases.get("pages")
        self._leases["pages"] = await self.call(self.client.lease, self.lease_seconds)
        self.has_taken_pages = False
        if old is not None:
            await self.call(old.release)

    async def release(self) -> None:
        while self._leases:
            await self.call(self._leases.popitem()[1].release)

    async def call(self, method: Callable[..., Awaitable[T]], *args: Any, **options: Any) -> T:
        """A key that is rejected has ``None`` for its answer."""
        pauses = backoff()
        failures = 0
        while True:
            try:
                result = await method(*args, **options)
            except KeysRejected as error:
                result = error.answers
            except Unavailable as error:
                self.paused = True
                failures += 1
                # A single failure is usually a connection that the server closed as idle.
                if failures == 2:
                    logger.warning("Pausing until firstseen is back (FIRSTSEEN_SERVER): %s", error)
                    self._count("pauses")
                await asyncio.sleep(next(pauses))
                continue
            if failures >= 2:
                logger.info("firstseen is back")
            self.paused, self.last_answer = False, time.monotonic()
            return result

    async def _fail(self, lease: str, work: list[Work], reason: str) -> int:
        """Under any worker's lease, which the public client has no call for."""
        batch = Batch(work).to_report(None)
        return await self.client._run(self.client._set.fail(lease, batch, reason, 0, False))

    async def _leased(self, purpose: Purpose, method: Callable[..., Awaitable[T]], what: Any) -> T:
        """Every try under one lease has one idempotency key, so a lost answer is given again.

        If the lease lapses after a try has landed, that try's keys come back as duplicates here,
        and as work from a later reclaim.
        """
        repeatable = partial(method, idempotency_key=secrets.token_hex(16))
        while True:
            if purpose not in self._leases:
                self._leases[purpose] = await self.call(self.client.lease, self.lease_seconds)
            try:
                return await self.call(repeatable, self._leases[purpose], what)
            except LeaseLapsed:
                logger.warning("The lease lapsed, so some pages may be fetched twice")
                self._count("leases_lapsed")
                del self._leases[purpose]


def _stored(ticket: Ticket) -> Payload:
    return ticket.payload | {_LED_TO: ticket.led_to} if ticket.led_to else ticket.payload


def _work(ticket: Ticket) -> Work:
    return Work(ticket.key, None, ticket.version)
