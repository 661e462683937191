"""Tells the service how pages have ended, once that is certain."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress, islice

from .. import FirstseenError
from ._feeds import Feed, Feeds
from ._keys import is_temporary, temporary_key
from ._service import LIMITS_TOO_LOW, Service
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
            state = entry.get("state") if entry and not self._leads_back(target) else None
            tickets = self._redirected.pop(target)
            if state == "set_aside":
                failed += [(ticket, "redirect_failed") for ticket in tickets]
            elif state:
                self._redirected[target] = tickets
            else:
                done += tickets
        await self._ack(done)
        await self._set_aside(failed)

    def give_up_redirects(self) -> bool:
        """For pages whose targets nobody is working on. Says whether any were waiting."""
        redirected, self._redirected = self._redirected, {}
        for tickets in redirected.values():
            self.ended += [Ended(ticket, "redirect_failed") for ticket in tickets]
        return bool(redirected)

    def _leads_back(self, target: str) -> bool:
        """Whether the target is among the pages that wait for it, directly or not."""
        keys, met = [target], set[str]()
        while keys:
            sources = {each.key for each in self._redirected.get(keys.pop(), ())} - met
            met |= sources
            keys += sources
        return target in met

    async def _ack(self, tickets: list[Ticket]) -> None:
        await self._service.ack(tickets)
        self._count("acked", len(tickets))

    async def _hold(self, pages: list[Ended]) -> None:
        """Moves each page to a temporary key under this worker's lease for feeds.

        So it comes back if this worker dies, whichever worker claimed it, and at no other time.
        """
        holds = [replace(each.ticket, key=temporary_key(each.ticket.key)) for each in pages]
        answers = await self._service.claim(holds, "feeds")
        # Without `led_to`, a payload is one that the server has taken before.
        too_large = [
            replace(h, led_to=[]) for h, new in zip(holds, answers, strict=True) if new is None
        ]
        if None in await self._service.claim(too_large, "feeds"):
            raise FirstseenError(LIMITS_TOO_LOW)
        await self._service.ack([each.ticket for each in pages])
        for page, hold in zip(pages, holds, strict=True):
            self._held[page.feeds].add(hold.key)

    async def _set_aside(self, failures: list[tuple[Ticket, str]]) -> None:
        """A page that cannot be made again gives its key up, so that a link can claim it afresh."""
        stand_ins = {}
        for ticket, reason in failures:
            self._count("failed", 1)
            self._count(f"failed/{reason}", 1)
            is_ours = ticket.payload.keys() & {"spider", "steps", "unrestorable"}
            if reason == "not_restored" and is_ours and not is_temporary(ticket.key):
                payload = ticket.payload | {STANDS_FOR: ticket.key}
                stand_ins[ticket.key] = Ticket(temporary_key(ticket.key), payload)
        answers = await self._service.claim(list(stand_ins.values()))
        freed = {key: stand_ins[key] for key in compress(stand_ins, answers)}
        await self._service.remove(list(freed))
        await self._service.set_aside([(freed.get(t.key, t), reason) for t, reason in failures])
