"""Takes over the pages that other workers and earlier runs left unfinished."""

import logging
from collections.abc import Callable
from itertools import compress

from ._acks import STANDS_FOR, Acks, Ended
from ._flights import Flight, Flights
from ._frontier import Frontier, is_temporary_redirect
from ._replays import Replays
from ._service import Service
from ._ticket import Ticket
from ._values import NoCopy

logger = logging.getLogger("firstseen.scrapy")


class Takeover:
    def __init__(
        self,
        service: Service,
        flights: Flights,
        frontier: Frontier,
        replays: Replays,
        acks: Acks,
        count: Callable[[str], None],
    ) -> None:
        self._service = service
        self._flights = flights
        self._frontier = frontier
        self._replays = replays
        self._acks = acks
        self._count = count
        self.pages_ended = 0

    def room(self, most: int) -> int:
        """It begins with one page and takes more as they end, so that a page that kills its
        workers is soon found alone.
        """
        running = sum(flight.reclaimed for flight in self._flights.all())
        return min(1 + self.pages_ended, most) - running - len(self._replays.waiting())

    async def reclaim(self, limit: int) -> bool:
        """Says whether there were any pages."""
        tickets = await self._service.reclaim(limit)
        stand_ins = [each for each in tickets if STANDS_FOR in each.payload]
        is_claimed = await self._service.check([each.payload[STANDS_FOR] for each in stand_ins])
        needless = {each.key for each in compress(stand_ins, is_claimed)}
        # A lapse or a shared queue may have given this worker the same page already.
        in_hand = {(each.key, each.version): each for each in self._in_hand()}
        # Ancestors first, so that their descendants can wait for them.
        for ticket in sorted(tickets, key=lambda each: len(each.payload.get("steps", ()))):
            if ticket.key in needless:
                self._acks.ended.append(Ended(ticket))
            elif twin := in_hand.get((ticket.key, ticket.version)):
                twin.lease = ticket.lease
            elif not self._acks.hold_again(ticket):
                self._count("reclaimed")
                self._run(ticket)
        return bool(tickets)

    def on_end(self, flight: Flight) -> None:
        self.pages_ended += flight.reclaimed
        for ticket, is_nearer in self._replays.end(flight) if flight.remade else ():
            if is_nearer:
                self._run(ticket)
            else:
                self._refuse(ticket, f"{flight.request} has not led to it again", flight.failure)

    def _in_hand(self) -> list[Ticket]:
        holders: list[Flight | Ended] = [*self._flights.all(), *self._acks.ended]
        return [each.ticket for each in holders] + self._replays.waiting()

    def _run(self, ticket: Ticket) -> None:
        try:
            if flight := self._replays.flight_for(ticket):
                # It may be the site's error page. At the next outage it must be fetched again,
                # or the pages that redirect to it would be done.
                flight.ticket.forget = is_temporary_redirect(flight.request)
                self._frontier.push_first(flight)
        except NoCopy as cause:
            self._refuse(ticket, str(cause))

    def _refuse(self, ticket: Ticket, cause: str, failure: str | None = None) -> None:
        logger.error("Cannot take over %s, as %s", ticket.key, cause)
        self.pages_ended += 1
        self._acks.ended.append(Ended(ticket, failure or "not_restored"))
