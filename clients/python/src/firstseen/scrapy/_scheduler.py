"""The scheduler that stands in front of the project's own.

Links, start requests, redirects, retries, an errback's output and ``engine.crawl`` all arrive
here, and only after every filter has passed them. So nothing is claimed and then dropped, and
nothing gets by unclaimed.
"""

import asyncio
import logging
from collections.abc import Sized
from typing import Any

from scrapy import Request, Spider, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.exceptions import DontCloseSpider
from scrapy.utils.asyncio import is_asyncio_available
from scrapy.utils.defer import deferred_from_coro, maybe_deferred_to_future
from scrapy.utils.misc import build_from_crawler, load_object
from twisted.internet.defer import Deferred

from .. import FirstseenError
from ._claims import Candidate
from ._keys import Keys
from ._outcomes import Flight
from ._ticket import is_redirect, is_retry, issue, ticket_of
from ._worker import Worker

logger = logging.getLogger("firstseen.scrapy")

CLOSE_SECONDS = 10


class Scheduler(BaseScheduler):
    """Claims requests in batches, and queues the new ones in the scheduler that it wraps."""

    def __init__(self, crawler: Crawler, wrapped: BaseScheduler) -> None:
        self.wrapped = wrapped
        self.set_opened = asyncio.Event()
        self._crawler = crawler
        self._keys = Keys(crawler)
        self._worker: Worker | None = None
        self._task: asyncio.Task[None] | None = None
        self._failed = False
        self._closing: Deferred[None] | None = None

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> "Scheduler":
        if not is_asyncio_available():
            raise ValueError(
                "firstseen needs Scrapy's default asyncio reactor: unset TWISTED_REACTOR"
            )
        wrapped = load_object(crawler.settings["FIRSTSEEN_SCHEDULER"])
        return cls(crawler, build_from_crawler(wrapped, crawler))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __len__(self) -> int:
        held = len(self._worker.waiting) + len(self._worker.local) if self._worker else 0
        return held + (len(self.wrapped) if isinstance(self.wrapped, Sized) else 0)

    def open(self, spider: Spider) -> Deferred[None] | None:
        opened = self.wrapped.open(spider) if hasattr(self.wrapped, "open") else None
        self._worker = Worker(self._crawler, self.wrapped, self._keys)
        self._crawler.signals.connect(self._on_idle, signals.spider_idle)
        self._crawler.signals.connect(self._on_start, signals.engine_started)
        return opened

    def close(self, reason: str) -> Deferred[None]:
        return deferred_from_coro(self._close(reason))

    def has_pending_requests(self) -> bool:
        """Also true while the worker is busy, which holds back ``spider_idle``.

        Its handlers pop seeds, which are lost unless the service can take them, and may schedule
        requests without end, which must leave the worker time to reclaim and to see the end.
        """
        worker = self._open_worker()
        busy = not worker.resting or worker.waiting or worker.local
        return bool(busy) or self.wrapped.has_pending_requests()

    def enqueue_request(self, request: Request) -> bool:
        """Most duplicates are taken here, and reported later by ``request_dropped``."""
        worker = self._open_worker()
        key = self._keys.of(request)
        inherited, source = ticket_of(request), worker.flights.source_of(request)
        redirect = inherited is not None and is_redirect(request, inherited)

        if source is not None:
            again = key == source.ticket["trail"][-1] and (redirect or request.dont_filter)
            # A ticket has one holder at a time, so only a request that is over can hand it on.
            if not worker.engine.works_on(source.request):
                source.replaced = True
                if again and not source.continued:
                    source.continued = True
                    ticket = source.ticket.copy()
                    ticket["redirects"] = request.meta.get("redirect_times", 0)
                    worker.enqueue(request, ticket)
                    return True
            elif again and is_retry(request, source.request):
                source.replaced = True
                retry = Candidate(request, source.ticket.copy())
                retry.make_single_use()
                return worker.offer(retry)
            elif request is source.request:
                # The engine tells requests apart by identity.
                request = request.copy()

        if inherited is not None and redirect:
            trail = [*inherited["trail"], key]
            unfiltered, start = inherited["unfiltered"], inherited["start"]
        else:
            trail, unfiltered = [key], request.dont_filter
            start = inherited is None and bool(request.meta.get("is_start_request"))
        candidate = Candidate(request, issue(request, trail, unfiltered=unfiltered, start=start))
        if unfiltered and not start:
            candidate.make_single_use()
        elif unfiltered:
            # Scrapy, not the spider, put dont_filter on start_urls, which all workers share.
            own_start = type(self._crawler.spider).start is not Spider.start  # type: ignore[union-attr]
            candidate.even_if_seen = redirect or own_start
        return worker.offer(candidate)

    def next_request(self) -> Request | None:
        worker = self._open_worker()
        worker.sweep()
        if self._failed and self._closing is None:
            assert self._crawler.engine is not None
            closing = self._crawler.engine.close_spider_async(reason="firstseen_error")
            self._closing = deferred_from_coro(closing)
        if self._failed or worker.service.paused:
            return None
        flight = worker.local.popleft() if worker.local else self._dequeue()
        worker.hungry = flight is None
        if flight is None:
            return None
        worker.note_activity()
        worker.flights.start(flight)
        return flight.request

    def _dequeue(self) -> Flight | None:
        request = self.wrapped.next_request()
        if request is None:
            return None
        # One that was queued before the add-on was turned on has no ticket.
        ticket = ticket_of(request) or issue(
            request, [self._keys.of(request)], unfiltered=request.dont_filter
        )
        return Flight(request, ticket)

    def _open_worker(self) -> Worker:
        assert self._worker is not None
        return self._worker

    def _on_start(self) -> None:
        self._task = asyncio.get_event_loop().create_task(self._run())

    def _on_idle(self) -> None:
        worker = self._open_worker()
        if not worker.crawl_over:
            worker.resting = False
            raise DontCloseSpider

    async def _run(self) -> None:
        worker = self._open_worker()
        try:
            await worker.service.open_set(self._keys)
            self.set_opened.set()
            await worker.run()
        except Exception as error:
            unexpected = not isinstance(error, FirstseenError)
            logger.error("Stopping the crawl: %s", error, exc_info=unexpected)
            self._failed = True
            worker.engine.wake()

    async def _close(self, reason: str) -> None:
        if self._worker is None:
            return
        self._worker.stop()
        if self._task is not None:
            try:
                await asyncio.wait_for(self._task, CLOSE_SECONDS)
            except asyncio.TimeoutError:
                logger.warning("Closing without firstseen: unacknowledged pages stay unfinished")
        await self._worker.service.close()
        assert self._crawler.stats is not None
        if set_aside := self._crawler.stats.get_value("firstseen/set_aside"):
            logger.warning(
                "%d pages are set aside and were not crawled: see GET /sets/%s/set-aside",
                set_aside,
                self._worker.service.set_name,
            )
        if hasattr(self.wrapped, "close") and (closed := self.wrapped.close(reason)) is not None:
            await maybe_deferred_to_future(closed)
