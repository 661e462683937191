"""How a request ended. Whether it has ended is the engine's to say."""

from dataclasses import dataclass

from scrapy import Request
from scrapy.exceptions import CloseSpider, IgnoreRequest
from scrapy.spidermiddlewares.httperror import HttpError

from ._ticket import Ticket

download_failed = object()
callback_failed = object()


@dataclass
class Flight:
    """A request from the moment that the engine takes it until the engine lets go of it."""

    request: Request
    ticket: Ticket
    reclaimed: bool = False
    status: int | None = None
    download_error: Exception | None = None
    callback_error: Exception | None = None
    pipeline_failed: bool = False
    replaced: bool = False
    """A redirect or a retry follows it, so its download has not failed for good."""
    continued: bool = False
    """A retry, or a redirect to the same key, has taken over the ticket."""

    def failure(self) -> str | None:
        """The name under which it counts as having failed for good, if it has."""
        if self.replaced:
            return self._spider_failure()
        if self.download_error is not None:
            if isinstance(self.download_error, IgnoreRequest):
                return "robots_txt" if "robots.txt" in str(self.download_error) else "ignored"
            return "download_error"
        if self.status is None:
            return "ignored"
        return self._spider_failure() or (f"http_{self.status}" if self.status >= 400 else None)

    def deserves_another_try(self, *, closing: bool) -> bool:
        """Whether its failure may be this worker's doing, not the page's."""
        return (
            isinstance(self.callback_error, CloseSpider)
            or (closing and self.failure() == "download_error")
            or (self.ticket["inexact"] and self._spider_failure() is not None)
        )

    def _spider_failure(self) -> str | None:
        if self.callback_error is not None and not isinstance(self.callback_error, HttpError):
            return "callback_error"
        return "pipeline_error" if self.pipeline_failed else None
