"""The task that claims, acknowledges and reclaims on behalf of the scheduler.

No page is lost because of one rule: a key is acknowledged only after every request that its page
led to has been claimed, with its payload, under a lease.
"""

import asyncio
import logging
import time

from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler

from .. import FirstseenError
from ._acks import Acks, Ended
from ._claims import Claims
from ._feeds import Feeds
from ._flights import FAILURES, Flight, Flights
from ._frontier import Frontier
from ._keys import Keys
from ._messages import log_nothing_new, log_summary
from ._replays import Replays
from ._run import Run
from ._service import Service
from ._takeover import Takeover

logger = logging.getLogger("firstseen.scrapy")

POLL_SECONDS = 0.5
# How long a worker's own start may keep it from other pages, and the service may keep it open.
START_SECONDS = 10
CLOSE_SECONDS = 10
# It goes into a payload. A request that is left out is only fetched again.
_MOST_LED_TO = 100


class Worker:
    def __init__(self, crawler: Crawler, queue: BaseScheduler) -> None:
        assert crawler.spider is not None
        assert crawler.stats is not None
        settings = crawler.settings
        self._stats = crawler.stats
        self._keys = Keys(crawler)
        self._wanted = asyncio.Event()
        self._service = service = Service(crawler, self._count)
        self._run = Run(service, settings.getfloat("FIRSTSEEN_IDLE_SECONDS", service.lease_seconds))
        self._replays = Replays(crawler.spider)
        self.flights = Flights(crawler, self._on_end)
        self.feeds = Feeds(crawler, self._wanted.set, self._abort)
        self._acks = Acks(service, self.feeds, self._count)
        claims = Claims(crawler.spider, service, self._keys, self._run, self._replays)
        self.frontier = Frontier(crawler, queue, self._keys, claims, self._acks, self._wanted.set)
        self._takeover = Takeover(
            service, self.flights, self.frontier, self._replays, self._acks, self._count
        )
        self.ready = asyncio.Event()
        """Set once requests can be claimed."""
        self.start_deadline = 0.0
        self._most_reclaims = settings.getint("CONCURRENT_REQUESTS") or 100
        self._next_reclaim = self._next_follow = 0.0
        self._has_said_why = False
        self._has_been_idle = False
        self._resting = False
        self._over_at: int | None = None
        self._stopping = False
        self._task: asyncio.Task[None] | None = None
        self._aborting: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.get_event_loop().create_task(self._work())

    def next_flight(self) -> Flight | None:
        if self._aborting or self._service.paused or not self.ready.is_set():
            return None
        return self.frontier.pop(has_flights=bool(self.flights))

    def is_busy(self) -> bool:
        return not self._resting or self.frontier.has_pending()

    def may_close(self) -> bool:
        """Whether the crawl was over when last looked at, and nothing has happened since."""
        is_over = self._over_at == self.frontier.events
        self._resting = is_over
        return is_over

    async def close(self, reason: str) -> None:
        """Reports what is left to report, for as long as the service keeps answering."""
        self._stopping = True
        self._wanted.set()
        began = time.monotonic()
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task], timeout=POLL_SECONDS)
            if time.monotonic() - max(began, self._service.last_answer) > CLOSE_SECONDS:
                logger.error("Closing without firstseen: unacknowledged pages stay unfinished")
                self._stats.set_value("finish_reason_error", True)
                self._task.cancel()
                await asyncio.wait([self._task])
        await self._service.client.aclose()
        log_summary(self._stats.get_stats(), self._service.set_name)
        has_found_new = self.frontier.has_found_new or self._takeover.pages_ended
        if reason == "finished" and not has_found_new and not self._run.is_first:
            log_nothing_new(self._service.set_name, is_joined=self._run.is_joined)

    def _count(self, name: str, count: int = 1) -> None:
        if count:
            self._stats.inc_value(f"firstseen/{name}", count)

    def _abort(self, cause: str) -> None:
        if self._aborting is None:
            logger.critical("Stopping the crawl, as %s. Its pages stay unfinished", cause)
            self._stats.set_value("finish_reason_error", True)
            closing = self.flights.close_with_error("firstseen_error")
            self._aborting = asyncio.get_running_loop().create_task(closing)

    async def _work(self) -> None:
        try:
            await self._open()
            while not self._stopping:
                await self._round()
            await self._flush()
            await self._acks.follow_redirects()
            if self._acks.held():
                self._abort("a feed was not stored")
            if self.flights.is_closed_by_page:
                await self._run.end_crawl()
            params = await self._service.params()
            self._stats.set_value("firstseen/set_aside", params["set_aside"])
        except Exception as error:
            if not isinstance(error, FirstseenError):
                logger.exception("The firstseen add-on has failed")
            self._abort(str(error))
        try:
            await self._service.release()
        except FirstseenError as error:
            logger.debug("Could not release a lease: %s", error)

    async def _open(self) -> None:
        service = self._service
        await service.open_set(self._keys)
        await self._run.join()
        self.feeds.is_first_run = self._run.is_first
        await self.feeds.open()
        if requeued := await service.call(service.client.requeue, reasons=FAILURES):
            logger.info("Pages that failed before, and are tried again: %d", requeued)
            self._count("requeued", requeued)
        self.start_deadline = self.frontier.opening_deadline = time.monotonic() + START_SECONDS
        self.ready.set()

    async def _round(self) -> None:
        self._wanted.clear()
        has_ended_pages = bool(self._acks.ended)
        await self._flush()
        # After the claims, since an idle handler's duplicates are no work.
        if has_ended_pages or not self._is_idle():
            await self._run.note_busy()
        if self.flights.is_stalled():
            self._replays.forget()
        # What `start` asks for comes first, as it may log in.
        self._has_been_idle |= self._is_idle() and time.monotonic() >= self.start_deadline
        if self._is_idle() or time.monotonic() >= self._next_follow:
            self._next_follow = time.monotonic() + POLL_SECONDS
            await self._acks.follow_redirects()
        if self._has_been_idle and self._has_room():
            await self._reclaim()
            await self._take_census()
        self._resting = True
        self.flights.wake_engine()
        timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._wanted.set)
        await self._wanted.wait()
        timer.cancel()
        self._resting = False

    async def _flush(self) -> None:
        # Counted before the claims are made, so all that these pages led to is among them.
        ended = len(self._acks.ended)
        if await self.frontier.claim(may_wait=not ended and bool(self.flights.scraping)):
            self.flights.wake_engine()
        await self._acks.report(ended)

    def _on_end(self, flight: Flight) -> None:
        self._wanted.set()
        if flight.interrupted:
            self._count("left_unfinished")
        if flight.interrupted or flight.continued:
            return
        if flight.is_replay:
            self._count("replayed")
        else:
            flight.ticket.led_to = flight.led_to[:_MOST_LED_TO]
            feeds = frozenset(flight.feeds)
            self._acks.ended.append(Ended(flight.ticket, flight.failure, feeds, flight.target))
        self._takeover.on_end(flight)

    async def _reclaim(self) -> None:
        """Takes only what can be fetched at once, which leaves the rest to other workers."""
        room = self._takeover.room(self._most_reclaims)
        if room <= 0 or time.monotonic() < self._next_reclaim:
            return
        if await self._takeover.reclaim(room):
            self._wanted.set()
        else:
            self._next_reclaim = time.monotonic() + POLL_SECONDS

    def _has_room(self) -> bool:
        frontier = self.frontier
        return frontier.is_drained and not frontier.has_pending() and not self.flights.closing

    def _is_idle(self) -> bool:
        return self._has_room() and not self.flights and not self._acks.ended

    async def _take_census(self) -> None:
        """Finds out whether the crawl is over, or waits for keys that nobody is working on."""
        events = self.frontier.events
        if not self._is_idle():
            return
        params, held = await self._service.params(), self._acks.held()
        self._over_at = None
        if params["unfinished"] <= held and not params["reclaimable"]:
            self._over_at = events
        elif await self._run.is_quiet() and self._is_idle():
            if self._acks.give_up_redirects():
                self._wanted.set()
            elif self._service.has_taken_pages:
                # It may hold pages that another worker took from a shared queue and died with.
                await self._service.replace_lease()
                self._count("leases_given_up")
                self._next_reclaim = 0.0
                self._wanted.set()
            elif held and not params["reclaimable"]:
                # The other workers' pages wait for their feeds too, which closing stores.
                self._over_at = events
        elif not self._has_said_why and not params["reclaimable"]:
            self._has_said_why = True
            logger.info(
                "Waiting while other workers have unfinished pages (%d). If one has died, they are "
                "taken over when its lease lapses",
                params["unfinished"] - held,
            )
