"""What the scheduler cannot see or hold back from where it stands."""

from collections.abc import AsyncIterator
from typing import Any, TypeVar

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response

from ._outcomes import callback_failed, download_failed
from ._scheduler import Scheduler

T = TypeVar("T", bound="_Middleware")


class _Middleware:
    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler
        self._send = crawler.signals.send_catch_log

    @classmethod
    def from_crawler(cls: type[T], crawler: Crawler) -> T:
        return cls(crawler)


class DownloaderMiddleware(_Middleware):
    def process_exception(self, request: Request, exception: Exception) -> None:
        self._send(download_failed, request=request, exception=exception)


class SpiderMiddleware(_Middleware):
    async def process_start(self, start: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """``start`` may pop its seeds from a queue, so it runs only once they can be claimed."""
        assert self._crawler.engine is not None
        scheduler = self._crawler.engine.scheduler
        assert isinstance(scheduler, Scheduler)
        await scheduler.set_opened.wait()
        async for each in start:
            yield each

    def process_spider_exception(self, response: Response, exception: Exception) -> None:
        self._send(callback_failed, request=response.request, exception=exception)
