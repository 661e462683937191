"""Tells the service how pages have ended, once that is certain."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from ._feeds import Feed, Feeds
from ._keys import is_temporary, temporary_key
from ._service import Service
from ._ticket import Ticket

STANDS_FOR = "stands_for"
"""In the payload of a page that has given up its key, that key."""

_TARGETS_PER_LOOKUP = 1000


@dataclass
class Ended:
    ticket: Ticket
    failure: str | None = None
    feeds: frozenset[Feed] = frozenset()
    target: Ticket | None = None
    """Where a temporary redirect has sent it."""


class Acks:
    def __init__(self, service: Service, feeds: Feeds, count: Callable[[str, int], None]) -> None:
        self._service = service
        self._feeds = feeds
        self._count = count
        self._held: defaultdict[frozenset[Feed], set[str]] = defaultdict(set)
        self._redirected: dict[str, list[Ticket]] = {}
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
        failed, done, unsafe = [], [], []
        for each in self.ended[:count]:
            if each.failure:
                failed.append((each.ticket, each.failure))
            elif each.target:
                self._redirected.setdefault(each.target.key, []).append(each.ticket)
            elif all(feed.safe for feed in each.feeds):
                done.append(each)
            else:
                unsafe.append(each)
        stored = [feeds for feeds in self._held if all(feed.safe for feed in feeds)]
        await self._feeds.sync(set[Feed]().union(*stored, *(each.feeds for each in done)))
        await self._ack([each.ticket for each in done])
        await self._hold(unsafe)
        await self._set_aside(failed)
        del self.ended[:count]
        for feeds in stored:
            keys = list(self._held[feeds])
            await self._service.remove(keys)
            del self._held[feeds]
            self._count("acked", len(keys))

    async def follow_redirects(self) -> None:
        """A page ends as its target does, which may be the error page of a site that is down."""
        if not (targets := list(islice(self._redirected, _TARGETS_PER_LOOKUP))):
            return
        entries = await self._service.call(self._service.client.lookup, targets)
        done, failed = [], []
        for target, entry in zip(targets, entries, strict=True):
            tickets, state = self._redirected.pop(target), entry and entry.get("state")
            if state == "set_aside":
                failed += [(ticket, "redirect_failed") for ticket in tickets]
            elif state:
                self._redirected[target] = tickets
            else:
                done += tickets
        await self._ack(done)
        await self._set_aside(failed)

    def drop_redirects(self) -> bool:
        """For pages that redirect to each other. Says whether any were waiting."""
        redirected, self._redirected = self._redirected, {}
        self.ended += [Ended(ticket) for tickets in redirected.values() for ticket in tickets]
        return bool(redirected)

    async def _ack(self, tickets: list[Ticket]) -> None:
        await self._service.ack(tickets)
        self._count("acked", len(tickets))

    async def _hold(self, pages: list[Ended]) -> None:
        """Moves each page to a temporary key under this worker's lease for feeds.

        So it comes back if this worker dies, whichever worker claimed it, and at no other time.
        """
        holds = [
            Ticket(temporary_key(each.ticket.key), each.ticket.payload, has_led_on=True)
            for each in pages
        ]
        await self._service.claim_stand_ins(holds, "feeds")
        await self._service.ack([each.ticket for each in pages])
        for page, hold in zip(pages, holds, strict=True):
            self._held[page.feeds].add(hold.key)

    async def _set_aside(self, failures: list[tuple[Ticket, str]]) -> None:
        """A page that cannot be made again gives its key up, so that a link can claim it afresh."""
        freed, stand_ins = [], []
        for index, (ticket, reason) in enumerate(failures):
            self._count("failed", 1)
            self._count(f"failed/{reason}", 1)
            is_ours = ticket.payload.keys() & {"spider", "steps", "unrestorable"}
            if reason == "not_restored" and is_ours and not is_temporary(ticket.key):
                payload = ticket.payload | {STANDS_FOR: ticket.key}
                stand_in = replace(ticket, key=temporary_key(ticket.key), payload=payload)
                failures[index] = stand_in, reason
                freed.append(ticket.key)
                stand_ins.append(stand_in)
        await self._service.claim_stand_ins(stand_ins, "pages")
        await self._service.remove(freed)
        await self._service.set_aside(failures)
