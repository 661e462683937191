"""The requests that the engine is working on, and the evidence of how each one ended.

Scrapy has no signal for the end of a request, nor does it say which request an item, a link or an
error came from. So a few of the engine's methods are wrapped, and each request is handled in a
``contextvars`` context of its own, which every task that works on it inherits.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.exceptions import IgnoreRequest, StopDownload
from scrapy.http import Response
from scrapy.pipelines.media import MediaPipeline
from scrapy.spidermiddlewares.httperror import HttpError
from scrapy.utils.misc import arg_to_iter
from twisted.python.failure import Failure

from ._ticket import Ticket

FAILURES = [
    "callback_error",
    "download_error",
    "feed_error",
    "not_restored",
    "pipeline_error",
    *(f"http_{status}" for status in range(200, 600)),
]
"""The reasons for which the add-on sets a page aside."""

# These refuse the crawler, and say nothing of the page.
_REFUSALS = {401, 403, 407, 408, 429}
# The project has chosen not to download the page, or not all of it.
_CHOICES = IgnoreRequest, StopDownload

_current: ContextVar["Flight | None"] = ContextVar("firstseen_flight", default=None)


@dataclass(eq=False)
class Flight:
    """A request from the moment that the engine takes it until its output has been dealt with."""

    request: Request
    ticket: Ticket
    reclaimed: bool = False
    remade: bool = False
    """Its payload is a recipe, which stands for its redirects too."""
    outputs: dict[str, Request] | None = None
    """Set in a replay, which is scraped for its requests alone."""

    result: Request | Response | Failure | None = None
    """What the downloader made of it."""
    reached_callback: bool = False
    failure: str | None = None
    interrupted: bool = False
    """It is neither done nor to blame, and stays unfinished."""
    continued: bool = False
    """A retry or a redirect has taken over its ticket."""
    retried: bool = False
    """Its callback or errback has asked for it again."""
    ended: bool = False
    asked: Counter[str] = field(default_factory=Counter)
    """How often it has led to each key."""
    downloads: set[bytes] = field(default_factory=set)
    """The fingerprints of what its callback and its items' pipelines needed."""
    feeds: set[Any] = field(default_factory=set)
    """The feeds that took its items."""

    def note_error(self, reason: str, error: BaseException | None) -> None:
        if not isinstance(error, HttpError):
            self.failure = self.failure or reason


def current_flight() -> Flight | None:
    """The flight on whose behalf the calling code runs."""
    flight = _current.get()
    return None if flight is None or flight.ended else flight


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Has one object's method go through ``wrapper``, whose first argument is the original."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


class Flights:
    def __init__(self, crawler: Crawler, on_end: Callable[[Flight], None]) -> None:
        assert crawler.engine is not None
        assert crawler.request_fingerprinter is not None
        self._engine = engine = crawler.engine
        self._fingerprint = crawler.request_fingerprinter.fingerprint
        self._retry_codes = set(map(int, crawler.settings.getlist("RETRY_HTTP_CODES")))
        self._on_end = on_end
        self._downloading: dict[Request, Flight] = {}
        self._failed_downloads: set[bytes] = set()
        self.scraping: set[Flight] = set()
        self.closing = False
        self._takes_error = "error" in inspect.signature(engine.close_spider_async).parameters
        wrap(engine, "_handle_downloader_output", self._handle)
        wrap(engine, "close_spider_async", self._close)
        wrap(engine, "download_async", self._download)
        wrap(engine.scraper, "start_itemproc_async", self._process_item)
        for pipeline in engine.scraper.itemproc.middlewares:
            if isinstance(pipeline, MediaPipeline):
                wrap(pipeline, "get_media_requests", self._media_requests)
        crawler.signals.connect(self._on_spider_error, signals.spider_error)
        crawler.signals.connect(self._on_item_error, signals.item_error)

    def all(self) -> list[Flight]:
        return [*self._downloading.values(), *self.scraping]

    def hand_out(self, flight: Flight | None) -> Request | None:
        """For ``next_request``: the download that the engine begins next inherits the context."""
        _current.set(flight)
        if flight is None:
            return None
        if flight.request in self._downloading:
            flight.request = flight.request.copy()
        self._downloading[flight.request] = flight
        return flight.request

    def wake_engine(self) -> None:
        """Makes the engine ask the scheduler now, not at its next heartbeat five seconds on."""
        if not self.closing and self._engine._slot is not None:
            self._engine._slot.nextcall.schedule()

    async def close_with_error(self, reason: str) -> None:
        _current.set(None)
        if not self.closing:
            options: dict[str, Any] = {"error": True} if self._takes_error else {}
            await self._engine.close_spider_async(reason=reason, **options)

    def _handle(self, handle: Callable[..., Any], result: Any, request: Request) -> Any:
        flight = self._downloading.pop(request)
        flight.result = result
        self.scraping.add(flight)
        context = copy_context()
        context.run(_current.set, flight)
        return context.run(handle, result, request).addBoth(self._end, flight)

    def _end(self, outcome: Any, flight: Flight) -> Any:
        self.scraping.remove(flight)
        flight.ended = True
        if isinstance(outcome, Failure):
            flight.note_error("download_error", outcome.value)
        failure = None if flight.retried else self._failure(flight.result, flight.reached_callback)
        if not flight.downloads.isdisjoint(self._failed_downloads):
            failure = failure or "download_error"
        # A download that fails while the engine closes may have been cancelled.
        flight.interrupted |= self.closing and failure == "download_error"
        flight.failure = failure or flight.failure
        flight.result = None
        self._on_end(flight)
        return outcome

    def _failure(self, result: Any, is_wanted: bool) -> str | None:
        """Why a download is no evidence of what the page holds, if it is not."""
        if isinstance(result, Response):
            is_refusal = result.status in _REFUSALS or result.status >= 500
            has_failed = result.status in self._retry_codes or (is_refusal and not is_wanted)
            return f"http_{min(result.status, 599)}" if has_failed else None
        if isinstance(result, Failure) and not isinstance(result.value, _CHOICES):
            return "download_error"
        return None

    def _close(self, close: Callable[..., Any], *, reason: str = "cancelled", **rest: Any) -> Any:
        """A page that closes the spider, as by ``CloseSpider``, has not been scraped to its end."""
        self.closing = True
        is_bystander = reason == "shutdown" or str(reason).startswith("closespider_")
        if (flight := current_flight()) and not is_bystander:
            flight.interrupted = True
        return close(reason=reason, **rest)

    async def _download(self, download: Callable[..., Any], request: Request) -> Any:
        """Media pipelines swallow a failed download, and export the item without its file."""
        flight = current_flight()
        if flight is None or flight.result is None or request.meta.get("dont_obey_robotstxt"):
            return await download(request)
        fingerprint = self._fingerprint(request)
        flight.downloads.add(fingerprint)
        result = None
        try:
            result = await download(request)
        except Exception:
            result = Failure()  # type: ignore[no-untyped-call]
            raise
        finally:
            if result is None or self._failure(result, False):
                self._failed_downloads.add(fingerprint)
            else:
                self._failed_downloads.discard(fingerprint)
        return result

    def _media_requests(self, get: Callable[..., Any], *arguments: Any) -> list[Request]:
        """Items that share a file share its one download."""
        requests = list(arg_to_iter(get(*arguments)))
        if flight := current_flight():
            flight.downloads.update(map(self._fingerprint, requests))
        return requests

    async def _process_item(self, process: Callable[..., Any], item: Any, *, response: Any) -> None:
        """The items of a page that is replayed have been exported before."""
        flight = current_flight()
        if flight is None or flight.outputs is None:
            await process(item, response=response)

    def _on_spider_error(self, failure: Failure) -> None:
        if flight := current_flight():
            flight.note_error("callback_error", failure.value)

    def _on_item_error(self, failure: Failure) -> None:
        if flight := current_flight():
            flight.note_error("pipeline_error", failure.value)
