"""The requests that the engine is working on, and the keys that they leave to be finished."""

from collections.abc import Callable
from typing import Any

from scrapy import Request, signals
from scrapy.crawler import Crawler
from scrapy.http import Response

from ._engine import Engine
from ._outcomes import Flight, callback_failed, download_failed
from ._ticket import META_KEY, Ticket, ticket_of


class Flights:
    def __init__(self, crawler: Crawler, engine: Engine, count: Callable[[str], None]) -> None:
        self._engine = engine
        self._count = count
        # By the identity of the ticket, which copies of a request's meta share with it.
        self._flights: dict[int, Flight] = {}
        self.finished: list[Ticket] = []
        """Ended for good, and not yet acknowledged."""
        self.abandoned: set[str] = set()
        """Keys that are left unfinished on purpose, for another lease to try."""
        self.reclaims_ended = 0
        crawler.signals.connect(self._on_response, signals.response_received)
        crawler.signals.connect(self._on_download_error, download_failed)
        crawler.signals.connect(self._on_callback_error, callback_failed)
        crawler.signals.connect(self._on_spider_error, signals.spider_error)
        crawler.signals.connect(self._on_item_error, signals.item_error)

    def __len__(self) -> int:
        return len(self._flights)

    def start(self, flight: Flight) -> None:
        flight.ticket = flight.request.meta[META_KEY] = flight.ticket.copy()
        self._flights[id(flight.ticket)] = flight

    def source_of(self, request: Request) -> Flight | None:
        """The flight of this request, or of the one that its ``meta`` was copied from."""
        return self._flights.get(id(ticket_of(request)))

    def keys(self) -> set[str]:
        tickets = [*self.finished, *(flight.ticket for flight in self._flights.values())]
        return {ticket["key"] for ticket in tickets}

    def reclaims_running(self) -> int:
        return sum(flight.reclaimed for flight in self._flights.values())

    def sweep(self) -> bool:
        """Settles the requests that the engine has let go of, and says whether there were any.

        By then all that a request led to has reached the scheduler, and its items have left the
        pipelines, whichever middleware, callback or errback had the last word.
        """
        ended = [each for each in self._flights.values() if not self._engine.holds(each.request)]
        for flight in ended:
            del self._flights[id(flight.ticket)]
            self.reclaims_ended += flight.reclaimed
            if flight.continued:
                continue
            if flight.deserves_another_try(closing=self._engine.closing):
                self.abandoned.add(flight.ticket["key"])
                self._count("left_unfinished")
                continue
            self.finished.append(flight.ticket)
            if failure := flight.failure():
                self._count("failed")
                self._count(f"failed/{failure}")
        return bool(ended)

    def _on_response(self, response: Response, request: Request) -> None:
        if flight := self._own(request):
            flight.status = response.status

    def _on_download_error(self, request: Request, exception: Exception) -> None:
        if flight := self._own(request):
            flight.download_error = exception

    def _on_callback_error(self, request: Request, exception: Exception) -> None:
        if flight := self.source_of(request):
            flight.callback_error = exception

    def _on_spider_error(self, failure: Any, response: Any) -> None:
        """Also hears of errbacks and of other middlewares, whose errors pass ours by."""
        if flight := self._behind(response):
            flight.callback_error = failure.value

    def _on_item_error(self, response: Any) -> None:
        if flight := self._behind(response):
            flight.pipeline_failed = True

    def _behind(self, response: Any) -> Flight | None:
        """An errback's response is a ``Failure``, and that of ``start`` is ``None``."""
        request = getattr(response, "request", None)
        return None if request is None else self.source_of(request)

    def _own(self, request: Request) -> Flight | None:
        """Once a page has its response, others with its ``meta`` are the callback's downloads."""
        flight = self.source_of(request)
        return flight if flight and flight.status is None else None
