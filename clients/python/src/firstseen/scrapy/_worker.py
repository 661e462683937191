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
from ._replays import Replays
from ._run import Run
from ._service import Service
from ._summary import log_nothing_new, log_summary
from ._ticket import Ticket
from ._values import NoCopy

logger = logging.getLogger("firstseen.scrapy")

POLL_SECONDS = 0.5
# How long `start` may keep a worker from taking pages over, and the service may keep it open.
START_SECONDS = 5
CLOSE_SECONDS = 10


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
        self.ready = asyncio.Event()
        """Set once requests can be claimed."""
        self.start_deadline = 0.0
        self._most_reclaims = settings.getint("CONCURRENT_REQUESTS") or 100
        self._reclaims_ended = 0
        self._next_reclaim = 0.0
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
        return self.frontier.pop()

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
                logger.warning("Closing without firstseen: unacknowledged pages stay unfinished")
                self._task.cancel()
                await asyncio.wait([self._task])
        await self._service.client.aclose()
        log_summary(self._stats.get_stats(), self._service.set_name)
        is_fruitless = not self.frontier.has_found_new and not self._reclaims_ended
        if (
            reason == "finished"
            and is_fruitless
            and (self._run.is_joined or not self._run.is_first)
        ):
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
            self._stats.set_value(
                "firstseen/set_aside", (await self._service.params())["set_aside"]
            )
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
        await self.feeds.open(is_first_run=self._run.is_first)
        if requeued := await service.call(service.client.requeue, reasons=FAILURES):
            logger.info("Trying again the %d pages that failed before", requeued)
            self._count("requeued", requeued)
        self.start_deadline = time.monotonic() + START_SECONDS
        self.ready.set()

    async def _round(self) -> None:
        self._wanted.clear()
        if not self._is_idle():
            await self._run.note_busy()
        await self._flush()
        # What `start` asks for comes first, as it may log in.
        self._has_been_idle |= self._is_idle() and time.monotonic() >= self.start_deadline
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
        self._reclaims_ended += flight.reclaimed and not flight.continued
        if flight.interrupted:
            self._count("left_unfinished")
        elif flight.continued:
            return
        elif flight.outputs is not None:
            self._count("replayed")
            for ticket, is_nearer in self._replays.end(flight):
                if is_nearer:
                    self._take_over(ticket)
                else:
                    self._refuse(
                        ticket, f"{flight.request} has not led to it again", flight.failure
                    )
        else:
            self._end(flight.ticket, flight.failure, flight)

    def _end(self, ticket: Ticket, failure: str | None, flight: Flight | None = None) -> None:
        self._acks.ended.append(Ended(ticket, failure, frozenset(flight.feeds if flight else ())))
        if failure:
            self._count("failed")
            self._count(f"failed/{failure}")

    async def _reclaim(self) -> None:
        """Takes only what can be fetched at once, which leaves the rest to other workers.

        It begins with one page and takes more as they end, so that a page that kills its workers
        is soon found alone.
        """
        running = sum(flight.reclaimed for flight in self.flights.all())
        running += sum(1 for _ in self._replays.waiting())
        room = min(1 + self._reclaims_ended, self._most_reclaims) - running
        if room <= 0 or time.monotonic() < self._next_reclaim:
            return
        tickets = await self._service.reclaim(room)
        if not tickets:
            self._next_reclaim = time.monotonic() + POLL_SECONDS
            return
        self._wanted.set()
        # A lapse or a shared queue may have given this worker the same page already.
        in_hand = {
            (each.key, each.version): each
            for each in (
                *(flight.ticket for flight in self.flights.all()),
                *(ended.ticket for ended in self._acks.ended),
                *self._replays.waiting(),
            )
        }
        for ticket in tickets:
            if twin := in_hand.get((ticket.key, ticket.version)):
                twin.lease = ticket.lease
            elif not self._acks.hold_again(ticket):
                self._count("reclaimed")
                self._take_over(ticket)

    def _take_over(self, ticket: Ticket) -> None:
        try:
            if flight := self._replays.flight_for(ticket):
                self.frontier.push_first(flight)
        except NoCopy as cause:
            self._refuse(ticket, str(cause))

    def _refuse(self, ticket: Ticket, cause: str, failure: str | None = None) -> None:
        logger.error("Cannot take over %s, as %s", ticket.key, cause)
        self._reclaims_ended += 1
        self._end(ticket, failure or "not_restored")

    def _has_room(self) -> bool:
        frontier = self.frontier
        return frontier.is_drained and not frontier.has_pending() and not self.flights.closing

    def _is_idle(self) -> bool:
        return self._has_room() and not self.flights.all() and not self._acks.ended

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
            if self._service.has_taken_pages:
                # It may hold pages that another worker took from a shared queue and died with.
                await self._service.replace_lease()
                self._count("leases_given_up")
                self._next_reclaim = 0.0
                self._wanted.set()
            elif held and not params["reclaimable"]:
                # The other workers' pages wait for their feeds too, which closing stores.
                self._over_at = events
