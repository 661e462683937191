"""The spider middleware that stands nearest to the spider."""

from collections.abc import AsyncIterator
from typing import Any

from scrapy.crawler import Crawler
from scrapy.http import Response

from ._flights import current_flight
from ._scheduler import worker_of


class SpiderMiddleware:
    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> "SpiderMiddleware":
        return cls(crawler)

    async def process_start(self, start: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """``start`` may pop its seeds from a queue, so it runs only once they can be claimed."""
        worker = worker_of(self._crawler)
        await worker.ready.wait()
        try:
            async for each in start:
                worker.frontier.has_started = True
                yield each
        finally:
            worker.frontier.has_started = True
            worker.start_deadline = 0

    def process_spider_input(self, response: Response) -> None:
        if flight := current_flight():
            flight.reached_callback = True

    def process_spider_exception(self, response: Response | None, exception: Exception) -> None:
        """Hears of a callback's error before another middleware can swallow it."""
        if flight := current_flight():
            flight.note_error("callback_error", exception)
