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
        self.resting = False
        """Whether it is between two rounds of calls, the last of which went well."""
        self._just_seen: set[str] = set()
        self._warned_inexact: set[str] = set()
        self._stopping = False
        self._wanted = asyncio.Event()
        self._waiting_since = 0.0
        self._page_ended = False
        self._next_reclaim = self._next_census = 0.0
        self._stalled_since = 0.0
        self._fewest_unfinished = math.inf

    def count(self, name: str, count: int = 1) -> None:
        self._stats.inc_value(f"firstseen/{name}", count)

    def offer(self, candidate: Candidate) -> bool:
        """Takes a request to be claimed, unless the service has only just called it a duplicate.

        Scrapy closes only when ``spider_idle`` leaves nothing pending, so a handler that keeps
        scheduling a seen request has to be refused on the spot.
        """
        if candidate.filtered and candidate.ticket["key"] in self._just_seen:
            self._note_duplicate(candidate.request)
            return False
        if not self.waiting:
            self._waiting_since = time.monotonic()
            self._wanted.set()
        self.waiting.append(candidate)
        self.crawl_over = False
        self._next_census = 0.0
        return True

    def note_activity(self) -> None:
        self.crawl_over = False
        self._next_census = 0.0
        self._fewest_unfinished = math.inf
        self._just_seen.clear()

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
        while not self._stopping:
            self._wanted.clear()
            if not self.waiting:
                # Keys expire and are removed, so an old answer must not refuse a request.
                self._just_seen.clear()
            self.sweep()
            await self._flush()
            if self.hungry and not self.waiting and not self.engine.closing:
                await self._reclaim()
                await self._take_census()
            self.resting = True
            self.engine.wake()
            timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._wanted.set)
            await self._wanted.wait()
            timer.cancel()
            self.resting = False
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
            self.note_activity()
            self.enqueue(request, candidate.ticket)
            return
        ticket = candidate.ticket
        if not (self.flights or ticket["start"] or ticket["single_use"]):
            self._just_seen.add(ticket["trail"][-1])
        self._note_duplicate(request)
        self._announce_drop(request)

    def _note_duplicate(self, request: Request) -> None:
        self._stats.inc_value("dupefilter/filtered")
        if request.meta.get("is_start_request") and META_KEY not in request.meta:
            if not self._stats.get_value("firstseen/start_filtered"):
                logger.info("Skipping start requests that the set has seen, such as %s", request)
            self.count("start_filtered")
        elif self._log_duplicates:
            logger.debug("Filtered duplicate request: %s", request)

    def _announce_drop(self, request: Request) -> None:
        self._crawler.signals.send_catch_log(
            signals.request_dropped, request=request, spider=self._spider
        )

    async def _reclaim(self) -> None:
        """Takes only what can be fetched at once, which leaves the rest to other workers.

        It begins with one page and takes more as they end, so that a page that kills its workers
        is soon found alone.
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
        if changed := work.payload.get("inexact"):
            ticket["inexact"] = True
            self._warn_inexact(request, ", ".join(changed))
        self.local.append(Flight(request, ticket, reclaimed=True))
        self.count("reclaimed")

    def _warn_inexact(self, request: Request, changed: str) -> None:
        self.count("inexact")
        if changed not in self._warned_inexact:
            self._warned_inexact.add(changed)
            logger.warning(
                "Took over %s, but its copy lost or changed %s. If its callback or a pipeline "
                "raises, the page will be set aside. No more such requests will be logged",
                request,
                changed,
            )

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
            await self.service.fail(list(self.flights.abandoned), "not_taken_over")
            await self.service.release()
            self.count("leases_given_up")
            self.flights.abandoned.clear()
            self._stalled_since, self._next_reclaim = now, 0.0
            self._wanted.set()
