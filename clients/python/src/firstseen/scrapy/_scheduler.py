"""The scheduler that stands in front of the project's own, and leads Scrapy's calls to a worker."""

from typing import Any

from scrapy import Request, Spider, signals
from scrapy.core.scheduler import BaseScheduler
from scrapy.crawler import Crawler
from scrapy.exceptions import DontCloseSpider
from scrapy.utils.asyncio import is_asyncio_available
from scrapy.utils.defer import deferred_from_coro, ensure_awaitable
from scrapy.utils.misc import build_from_crawler, load_object
from twisted.internet.defer import Deferred

from ._flights import current_flight
from ._worker import Worker


class Scheduler(BaseScheduler):
    supports_skip_dupefilter_once = True

    def __init__(self, crawler: Crawler, wrapped: BaseScheduler) -> None:
        self.wrapped = wrapped
        self.worker = Worker(crawler, wrapped)
        self._reason = ""
        crawler.signals.connect(self.worker.start, signals.engine_started)
        crawler.signals.connect(self._on_idle, signals.spider_idle)
        crawler.signals.connect(self._close_worker, signals.feed_exporter_closed)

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
        return len(self.worker.frontier)

    def open(self, spider: Spider) -> Deferred[None] | None:
        return self.wrapped.open(spider) if hasattr(self.wrapped, "open") else None

    def close(self, reason: str) -> Deferred[None]:
        return deferred_from_coro(self._close(reason))

    def has_pending_requests(self) -> bool:
        """Also true while the worker is busy, which holds back ``spider_idle``.

        Its handlers pop seeds, which are lost unless the service can take them, and may schedule
        requests without end, which must leave the worker time to reclaim and to see the end.
        """
        return self.worker.is_busy() or self.wrapped.has_pending_requests()

    def enqueue_request(self, request: Request) -> bool:
        try:
            return self.worker.frontier.push(request)
        except Exception as error:
            # Scrapy only logs it, and may drop the rest of the page's output.
            if flight := current_flight():
                flight.note_error("callback_error", error)
            raise

    def next_request(self) -> Request | None:
        return self.worker.flights.hand_out(self.worker.next_flight())

    def _on_idle(self) -> None:
        if not self.worker.may_close():
            raise DontCloseSpider

    async def _close(self, reason: str) -> None:
        """Scrapy stores the feeds after this, and the worker has to outlast them."""
        self._reason = reason
        self.worker.frontier.is_queue_closed = True
        try:
            if hasattr(self.wrapped, "close"):
                await ensure_awaitable(self.wrapped.close(reason))
        finally:
            if self.worker.feeds.exporter is None:
                await self._close_worker()

    async def _close_worker(self) -> None:
        await self.worker.close(self._reason)


def worker_of(crawler: Crawler) -> Worker:
    assert crawler.engine is not None
    assert crawler.engine._slot is not None
    scheduler = crawler.engine._slot.scheduler
    assert isinstance(scheduler, Scheduler)
    return scheduler.worker
