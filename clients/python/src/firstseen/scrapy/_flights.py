"""The requests that the engine is working on, and the evidence of how each one ended.

Scrapy has no signal for the end of a request, nor does it say which request an item, a link or an
error came from. So a few of the engine's methods are wrapped, and each request is handled in a
``contextvars`` context of its own, which every task that works on it inherits.
"""

import inspect
import weakref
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
from scrapy.utils.defer import deferred_from_coro
from scrapy.utils.misc import arg_to_iter
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from ._ticket import Ticket

FAILURES = [
    "callback_error",
    "download_error",
    "feed_error",
    "not_restored",
    "pipeline_error",
    "redirect_failed",
    "retries_used_up",
    *(f"http_{status}" for status in range(200, 600)),
]
"""The reasons for which the add-on sets a page aside."""

# These refuse the crawler, and say nothing of the page.
_REFUSALS = {401, 403, 407, 408, 429}
# The project has chosen not to download the page, or not all of it.
_CHOICES = IgnoreRequest, StopDownload

# Weak, as a connection keeps the context that opened it, and Scrapy limits the responses alive.
_current: ContextVar["weakref.ref[Flight] | None"] = ContextVar("firstseen_flight", default=None)


@dataclass(eq=False)
class Flight:
    """A request from the moment that the engine takes it until its output has been dealt with."""

    request: Request
    ticket: Ticket
    reclaimed: bool = False
    remade: bool = False
    """Its payload is a recipe, which stands for its redirects too."""
    is_replay: bool = False
    """It is scraped for its requests alone."""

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
    target: Ticket | None = None
    """Where a temporary redirect has sent it."""
    has_run_out: bool = False
    """Something wanted to retry it, and had no retries left."""
    ended: bool = False
    outputs: dict[str, Request] = field(default_factory=dict)
    """If it was remade, the requests that it has led to, by their steps."""
    asked: Counter[str] = field(default_factory=Counter)
    """How often it has led to each key."""
    led_to: list[str] = field(default_factory=list)
    """Names its unfiltered requests."""
    downloads: set[bytes] = field(default_factory=set)
    """The fingerprints of what its callback and its items' pipelines needed."""
    feeds: set[Any] = field(default_factory=set)
    """The feeds that took its items."""

    def followed_by(self, request: Request) -> "Flight":
        """The flight of its retry or redirect, under the same ticket."""
        return Flight(request, self.ticket, self.reclaimed, self.remade, self.is_replay)

    def note_error(self, reason: str, error: BaseException | None) -> None:
        if not isinstance(error, HttpError):
            self.failure = self.failure or reason


def current_flight() -> Flight | None:
    """The flight on whose behalf the calling code runs."""
    reference = _current.get()
    flight = None if reference is None else reference()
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
        self.is_closed_by_page = False
        self._takes_error = "error" in inspect.signature(engine.close_spider_async).parameters
        wrap(engine, "_handle_downloader_output", self._handle)
        wrap(engine, "close_spider_async", self._close)
        wrap(engine, "download_async", self._download)
        wrap(engine.scraper, "start_itemproc_async", self._process_item)
        for pipeline in engine.scraper.itemproc.middlewares:
            if isinstance(pipeline, MediaPipeline):
                wrap(pipeline, "get_media_requests", self._media_requests)
                if (store := getattr(pipeline, "store", None)) is not None:
                    wrap(store, "persist_file", self._persist_file)
        wrap(crawler.stats, "inc_value", self._count)
        # Scrapy 2.16 looks for the method here first.
        vars(crawler.stats)["_cached_inc_value"] = vars(crawler.stats)["inc_value"]
        crawler.signals.connect(self._on_spider_error, signals.spider_error)
        crawler.signals.connect(self._on_item_error, signals.item_error)

    def __len__(self) -> int:
        return len(self._downloading) + len(self.scraping)

    def all(self) -> list[Flight]:
        return [*self._downloading.values(), *self.scraping]

    def hand_out(self, flight: Flight | None) -> Request | None:
        """For ``next_request``: the download that the engine begins next inherits the context."""
        if flight is None:
            _current.set(None)
            return None
        _current.set(weakref.ref(flight))
        if flight.request in self._downloading:
            flight.request = flight.request.copy()
        self._downloading[flight.request] = flight
        return flight.request

    def wake_engine(self) -> None:
        """Makes the engine ask the scheduler now, not at its next heartbeat five seconds on."""
        if not self.closing and self._engine._slot is not None:
            self._engine._slot.nextcall.schedule()

    def is_stalled(self) -> bool:
        """Whether the engine holds back with nothing in hand, as it does for memory."""
        return not self and self._engine.needs_backout()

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
        context.run(_current.set, weakref.ref(flight))
        return context.run(handle, result, request).addBoth(self._end, flight)

    def _end(self, outcome: Any, flight: Flight) -> Any:
        self.scraping.remove(flight)
        flight.ended = True
        if isinstance(outcome, Failure):
            flight.note_error("download_error", outcome.value)
        failure = None if flight.retried else self._failure(flight.result, flight.reached_callback)
        flight.failure = failure or flight.failure
        if flight.has_run_out and not flight.retried:
            flight.note_error("retries_used_up", None)
        if not flight.downloads.isdisjoint(self._failed_downloads):
            flight.note_error("download_error", None)
        # A download that fails while the engine closes may have been cancelled.
        flight.interrupted |= self.closing and flight.failure == "download_error"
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
            flight.interrupted = self.is_closed_by_page = True
        return close(reason=reason, **rest)

    async def _download(self, download: Callable[..., Any], request: Request) -> Any:
        """Media pipelines swallow a failed download, and export the item without its file."""
        flight, reference = current_flight(), _current.get()
        # Its retries are not the page's.
        _current.set(None)
        result = None
        try:
            result = await download(request)
        except Exception:
            result = Failure()  # type: ignore[no-untyped-call]
            raise
        finally:
            _current.set(reference)
            if flight and flight.result is not None and not request.meta.get("dont_obey_robotstxt"):
                fingerprint = self._fingerprint(request)
                flight.downloads.add(fingerprint)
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

    def _persist_file(self, persist: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        flight = current_flight()

        def note(failure: Failure) -> Failure:
            if flight:
                flight.note_error("pipeline_error", failure.value)
                self._failed_downloads |= flight.downloads
            return failure

        try:
            result = deferred_from_coro(persist(*arguments, **options))
        except Exception:
            note(Failure())  # type: ignore[no-untyped-call]
            raise
        return result.addErrback(note) if isinstance(result, Deferred) else result

    def _count(self, inc_value: Callable[..., None], key: str, *rest: Any, **options: Any) -> None:
        """This stat is all that ``get_retry_request`` leaves when it gives up."""
        if key.endswith("/max_reached") and (flight := current_flight()):
            flight.has_run_out = True
        inc_value(key, *rest, **options)

    async def _process_item(self, process: Callable[..., Any], item: Any, *, response: Any) -> None:
        """The items of a page that is replayed have been exported before."""
        flight = current_flight()
        if flight is None or not flight.is_replay:
            await process(item, response=response)

    def _on_spider_error(self, failure: Failure) -> None:
        if flight := current_flight():
            flight.note_error("callback_error", failure.value)

    def _on_item_error(self, failure: Failure) -> None:
        if flight := current_flight():
            flight.note_error("pipeline_error", failure.value)
