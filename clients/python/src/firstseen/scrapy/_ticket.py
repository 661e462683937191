"""What a request carries in ``meta`` about its claim, through queues and to other workers."""

from typing import TypedDict

from scrapy import Request

META_KEY = "firstseen"


class Ticket(TypedDict):
    """Plain JSON, so that any queue's serialiser can take it."""

    key: str
    """The key that is unfinished for as long as this request is."""
    single_use: bool
    """Whether that key was made up for this request, and is removed at its end."""
    unfiltered: bool
    """Whether it began with ``dont_filter``, which Scrapy also sets on every retry."""
    start: bool
    """Whether it is a start request, or where one was redirected to."""
    inexact: bool
    """Whether it, or a request that its ``meta`` came from, was restored with changes."""
    trail: list[str]
    """The keys of the redirects that led here, and last the request's own."""
    redirects: int
    """``redirect_times`` when the ticket was issued."""


def ticket_of(request: Request) -> Ticket | None:
    """The request's ticket, or that of the request whose ``meta`` it was copied from."""
    ticket: Ticket | None = request.meta.get(META_KEY)
    return ticket


def issue(request: Request, trail: list[str], *, unfiltered: bool, start: bool = False) -> Ticket:
    inherited = ticket_of(request)
    return Ticket(
        key=trail[-1],
        single_use=False,
        unfiltered=unfiltered,
        start=start,
        inexact=inherited is not None and inherited["inexact"],
        trail=trail,
        redirects=request.meta.get("redirect_times", 0),
    )


def is_redirect(request: Request, inherited: Ticket) -> bool:
    """Tells a redirect from a link that was given a copy of its page's ``meta``."""
    return bool(request.meta.get("redirect_times", 0) > inherited["redirects"])


def is_retry(request: Request, source: Request) -> bool:
    return bool(request.meta.get("retry_times", 0) > source.meta.get("retry_times", 0))
