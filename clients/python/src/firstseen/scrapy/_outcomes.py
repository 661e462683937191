"""How a request ended. Whether it has ended is the engine's to say, not these middlewares'."""

from dataclasses import dataclass
from typing import TypeVar

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.http import Response
from scrapy.spidermiddlewares.httperror import HttpError

from ._ticket import Ticket

T = TypeVar("T", bound="_Reporter")

download_failed = object()
callback_failed = object()


@dataclass
class Flight:
    """A request from the moment that the engine takes it until the engine lets go of it."""

    request: Request
    ticket: Ticket
    reclaimed: bool = False
    lost_meta: bool = False
    """Restored without some of its ``meta``."""
    status: int | None = None
    download_error: Exception | None = None
    callback_error: Exception | None = None
    redirected: bool = False
    continued: bool = False
    """A retry, or a redirect to the same key, has taken over the ticket."""

    def failure(self) -> str | None:
        """The name under which it counts as having failed for good, if it has."""
        if self.download_error is not None:
            if isinstance(self.download_error, IgnoreRequest):
                return "robots_txt" if "robots.txt" in str(self.download_error) else "ignored"
            return "download_error"
        if self.status is None:
            return None if self.redirected else "ignored"
        if self.callback_error is not None and not isinstance(self.callback_error, HttpError):
            return "callback_error"
        return f"http_{self.status}" if self.status >= 400 else None

    def deserves_another_try(self, *, closing: bool) -> bool:
        """Whether its failure may be this worker's doing, not the page's."""
        if isinstance(self.callback_error, CloseSpider):
            return True
        failure = self.failure()
        return (closing and failure == "download_error") or (
            self.lost_meta and failure == "callback_error"
        )


class _Reporter:
    def __init__(self, crawler: Crawler) -> None:
        self._send = crawler.signals.send_catch_log

    @classmethod
    def from_crawler(cls: type[T], crawler: Crawler) -> T:
        return cls(crawler)


class DownloaderMiddleware(_Reporter):
    def process_exception(self, request: Request, exception: Exception) -> None:
        self._send(download_failed, request=request, exception=exception)


class SpiderMiddleware(_Reporter):
    def process_spider_exception(self, response: Response, exception: Exception) -> None:
        self._send(callback_failed, request=response.request, exception=exception)
