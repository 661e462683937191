"""The task that claims, acknowledges and reclaims on behalf of the scheduler.

No page is lost because of one rule: a key is acknowledged only after every request that its page
led to has been claimed, with its payload, under a lease.
"""

import asyncio
import logging
import math
import time
from collections import deque

from scrapy import Request, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler

from .. import Work
from ._claims import Candidate, Claims
from ._engine import Engine
from ._flights import Flights
from ._keys import Keys
from ._outcomes import Flight
from ._payload import Unrestorable, restore
from ._service import Service
from ._ticket import META_KEY, Ticket, issue

logger = logging.getLogger("firstseen.scrapy")

# How long links wait for the rest of their page, and how often an idle worker looks for work.
LINGER_SECONDS = 1.0
POLL_SECONDS = 0.5


class Worker:
    def __init__(self, crawler: Crawler, queue: BaseScheduler, keys: Keys) -> None:
        assert crawler.spider is not None
        assert crawler.stats is not None
        self._crawler = crawler
        self._spider = crawler.spider
        self._stats = crawler.stats
        self._queue = queue
        self._keys = keys
        self.engine = Engine(crawler)
        self.service = Service(crawler, self.count)
        self.flights = Flights(crawler, self.engine, self.count)
        self._claims = Claims(self.service, keys, self._spider, self.count)
        self._most_reclaims = crawler.settings.getint("CONCURRENT_REQUESTS") or 100
        self._patience = crawler.settings.getfloat(
            "FIRSTSEEN_IDLE_SECONDS", self.service.lease_seconds
        )
        self._log_duplicates = crawler.settings.getbool("DUPEFILTER_DEBUG")
        self.waiting: list[Candidate] = []
        """Not yet claimed."""
        self.local: deque[Flight] = deque()
        """Claimed, and to be fetched by this worker ahead of the queue."""
        self.hungry = False
        """Whether the engine's last call for a request found the queue empty."""
        self.crawl_over = False
        self._stopping = False
        self._wanted = asyncio.Event()
        self._waiting_since = 0.0
        self._page_ended = False
        self._next_reclaim = self._next_census = 0.0
        self._stalled_since = 0.0
        self._fewest_unfinished = math.inf

    def count(self, name: str, count: int = 1) -> None:
        self._stats.inc_value(f"firstseen/{name}", count)

    def offer(self, candidate: Candidate) -> None:
        if not self.waiting:
            self._waiting_since = time.monotonic()
            self._wanted.set()
        self.waiting.append(candidate)
        self.note_activity()

    def note_activity(self) -> None:
        self.crawl_over = False
        self._next_census = 0.0
        self._fewest_unfinished = math.inf

    def sweep(self) -> None:
        if self.flights.sweep():
            self._page_ended = True
            self._wanted.set()

    def enqueue(self, request: Request, ticket: Ticket) -> None:
        """Hands a claimed request to the wrapped scheduler."""
        request.meta[META_KEY] = ticket
        self.hungry = False
        try:
            accepted = self._queue.enqueue_request(request)
        except Exception:
            logger.exception("The scheduler could not take %s, so it is fetched here", request)
            self.local.append(Flight(request, ticket))
            return
        if not accepted:
            self.flights.finished.append(ticket)
            self._announce_drop(request)

    def stop(self) -> None:
        self._stopping = True
        self._wanted.set()

    async def run(self) -> None:
        await self.service.open_set(self._keys)
        self.engine.wake()
        while not self._stopping:
            self._wanted.clear()
            self.sweep()
            await self._flush()
            if self.hungry and not self.waiting and not self.engine.closing:
                await self._reclaim()
                await self._take_census()
            self.engine.wake()
            timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
        self.sweep()
        self._page_ended = True
        await self._flush()
        await self.service.release()

    async def _flush(self) -> None:
        # Taken before the candidates are, so all that these pages led to is among them or claimed.
        finished = self.flights.finished[:]
        lingered = time.monotonic() - self._waiting_since >= LINGER_SECONDS
        due = self._page_ended or finished or lingered or not self.engine.scraping
        self._page_ended = False
        if self.waiting and due:
            candidates = self.waiting[:]
            await self._claims.settle(candidates)
            del self.waiting[: len(candidates)]
            self._waiting_since = time.monotonic()
            for each in candidates:
                self._admit(each)
            self.engine.wake()
            if self.waiting:
                self._wanted.set()
        if finished:
            await self.service.finish(
                [ticket["key"] for ticket in finished if not ticket["single_use"]],
                [ticket["key"] for ticket in finished if ticket["single_use"]],
            )
            del self.flights.finished[: len(finished)]
            self.count("acked", len(finished))

    def _admit(self, candidate: Candidate) -> None:
        request = candidate.request
        if candidate.new:
            self.count("claimed")
            self.enqueue(request, candidate.ticket)
            return
        self._stats.inc_value("dupefilter/filtered")
        if request.meta.get("is_start_request") and META_KEY not in request.meta:
            if not self._stats.get_value("firstseen/start_filtered"):
                logger.info("Skipping start requests that the set has seen, such as %s", request)
            self.count("start_filtered")
        elif self._log_duplicates:
            logger.debug("Filtered duplicate request: %s", request)
        self._announce_drop(request)

    def _announce_drop(self, request: Request) -> None:
        self._crawler.signals.send_catch_log(
            signals.request_dropped, request=request, spider=self._spider
        )

    async def _reclaim(self) -> None:
        """Takes only what can be fetched at once, since each reclaim costs a key an attempt.

        It begins with one page and takes more as they end, so that a page that kills its workers
        does not use up the attempts of many others.
        """
        window = min(1 + self.flights.reclaims_ended, self._most_reclaims)
        room = window - self.flights.reclaims_running() - len(self.local)
        if room <= 0 or time.monotonic() < self._next_reclaim:
            return
        work = await self.service.reclaim(room)
        if not work:
            self._next_reclaim = time.monotonic() + POLL_SECONDS
            return
        self._wanted.set()
        self.note_activity()
        # A shared queue may have given this worker the same page already.
        in_hand = self.flights.keys()
        for each in work:
            if each.key not in in_hand:
                self._take_over(each)

    def _take_over(self, work: Work) -> None:
        key = str(work.key)
        try:
            request = restore(work.payload, self._spider)
        except Unrestorable as reason:
            logger.error("Cannot take over %s, as %s. It will be set aside", key, reason)
            self.flights.abandoned.add(key)
            self.count("left_unfinished")
            return
        ticket = work.payload.get("ticket") or issue(
            request, [self._keys.of(request)], unfiltered=False
        )
        ticket["key"] = key
        lost_meta = "lost_meta" in work.payload
        self.local.append(Flight(request, ticket, reclaimed=True, lost_meta=lost_meta))
        self.count("reclaimed")

    def _idle(self) -> bool:
        busy = self.waiting or self.local or self.flights or self.flights.finished
        return self.hungry and not busy

    async def _take_census(self) -> None:
        """Finds out whether the crawl is over, or waits for keys that nobody is working on."""
        if not self._idle() or time.monotonic() < self._next_census:
            return
        params = await self.service.params()
        if not self._idle():
            return
        now, unfinished = time.monotonic(), params["unfinished"]
        self._next_census = now + POLL_SECONDS / 2
        self._stats.set_value("firstseen/set_aside", params["set_aside"])
        self.crawl_over = unfinished == 0
        if unfinished < self._fewest_unfinished:
            self._fewest_unfinished, self._stalled_since = unfinished, now
        # This lease may hold pages that another worker took from a shared queue and died with.
        stalled = now - self._stalled_since >= self._patience
        if unfinished and (stalled or unfinished <= len(self.flights.abandoned)):
            await self.service.release()
            self.count("leases_given_up")
            self.flights.abandoned.clear()
            self._stalled_since, self._next_reclaim = now, 0.0
            self._wanted.set()
