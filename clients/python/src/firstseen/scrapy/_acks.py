"""Tells the service how pages have ended, once their items are safe.

A page whose feed is not yet stored moves to a temporary key under the worker's lease for feeds. So
it comes back if this worker dies, whichever worker claimed it, and at no other time.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from .. import FirstseenError
from ._feeds import Feed, Feeds
from ._keys import temporary_key
from ._service import Service
from ._ticket import Ticket


@dataclass
class Ended:
    ticket: Ticket
    failure: str | None = None
    feeds: frozenset[Feed] = frozenset()


class Acks:
    def __init__(self, service: Service, feeds: Feeds, count: Callable[[str, int], None]) -> None:
        self._service = service
        self._feeds = feeds
        self._count = count
        self._held: defaultdict[frozenset[Feed], set[str]] = defaultdict(set)
        self.ended: list[Ended] = []
        """Not yet reported."""

    def held(self) -> int:
        """How many pages wait for a feed."""
        return sum(map(len, self._held.values()))

    def hold_again(self, ticket: Ticket) -> bool:
        """Whether a reclaimed key is one that waits here, as after a lapse of its lease."""
        for feeds, keys in self._held.items():
            if ticket.key in keys:
                keys.remove(ticket.key)
                self.ended.append(Ended(ticket, None, feeds))
                return True
        return False

    async def report(self, count: int) -> None:
        """Reports the first ``count`` of ``ended``, whose links must all have been claimed."""
        failed = [(each.ticket, each.failure) for each in self.ended[:count] if each.failure]
        done = [each for each in self.ended[:count] if not each.failure]
        waiting = [each for each in done if not all(feed.safe for feed in each.feeds)]
        stored = [feeds for feeds in self._held if all(feed.safe for feed in feeds)]
        written = set[Feed]().union(*stored, *(each.feeds for each in done))
        await self._feeds.sync([feed for feed in written if feed.safe])
        await self._hold(waiting)
        await self._service.ack([each.ticket for each in done])
        await self._service.set_aside(failed)
        del self.ended[:count]
        self._count("acked", len(done) - len(waiting))
        for feeds in stored:
            keys = list(self._held[feeds])
            await self._service.remove(keys)
            del self._held[feeds]
            self._count("acked", len(keys))

    async def _hold(self, pages: list[Ended]) -> None:
        if not pages:
            return
        tickets = [Ticket(temporary_key(each.ticket.key), each.ticket.payload) for each in pages]
        if None in await self._service.claim(tickets, "feeds"):
            raise FirstseenError("the server's limits on keys and payloads are too low for Scrapy")
        for page, ticket in zip(pages, tickets, strict=True):
            self._held[page.feeds].add(ticket.key)
