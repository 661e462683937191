"""Decides which of the requests that wait for the scheduler are new."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from scrapy import Request, Spider

from .. import FirstseenError
from . import _payload
from ._keys import Keys, shortened, single_use
from ._service import Service
from ._ticket import Ticket

logger = logging.getLogger("firstseen.scrapy")


@dataclass
class Candidate:
    request: Request
    ticket: Ticket
    even_if_seen: bool = False
    """Its key is recorded as seen, but it is fetched either way."""
    new: bool = False

    @property
    def filtered(self) -> bool:
        """Whether its key alone decides if it is fetched."""
        return not self.even_if_seen and len(self.ticket["trail"]) == 1

    def make_single_use(self) -> None:
        self.ticket["key"] = single_use(self.ticket["trail"][-1])
        self.ticket["single_use"] = True


class Claims:
    def __init__(
        self, service: Service, keys: Keys, spider: Spider, count: Callable[[str], None]
    ) -> None:
        self._service = service
        self._keys = keys
        self._spider = spider
        self._count = count
        self._warned: set[str] = set()

    async def settle(self, candidates: list[Candidate]) -> None:
        """Marks as ``new`` the candidates that this worker now holds. Usually one call."""
        firsts: dict[str, Candidate] = {}
        for each in candidates:
            firsts.setdefault(each.ticket["key"], each)
        await self._claim(list(firsts.values()))
        wanted = [each for each in candidates if not each.new and await self._must_fetch(each)]
        for each in wanted:
            each.make_single_use()
        await self._claim(wanted)

    async def _must_fetch(self, candidate: Candidate) -> bool:
        """Whether a duplicate is unfiltered, or duplicates a page that redirected to it."""
        ticket = candidate.ticket
        if ticket["single_use"]:
            # Only our own try can have stored this key, under a lease that then lapsed.
            return False
        *earlier, key = ticket["trail"]
        if candidate.even_if_seen or key in earlier:
            return True
        # Only the server knows whether /a?utm=1 and /a are one key. If so they have one entry.
        alike = [each for each in earlier if self._keys.may_be_equal(each, key)]
        if not alike:
            return False
        entry, *entries = await self._service.lookup([key, *alike])
        return entry is None or any(
            each and each["first_seen"] == entry["first_seen"] for each in entries
        )

    async def _claim(self, candidates: list[Candidate]) -> None:
        """The server rejects a key or a payload for its size, so each gives way to a stand-in."""
        keys = {id(each): each.ticket["key"] for each in candidates}
        for short_key, form in product((False, True), ("whole", "url", "bare")):
            if not candidates:
                return
            if short_key:
                for each in candidates:
                    each.ticket["key"] = shortened(keys[id(each)])
            payloads = [self._payload(each, form) for each in candidates]
            answers = await self._service.claim([c.ticket["key"] for c in candidates], payloads)
            for each, payload, new in zip(candidates, payloads, answers, strict=True):
                each.new = bool(new)
                if new and "unrestorable" in payload:
                    self._warn(each.request, payload["unrestorable"])
            candidates = [c for c, new in zip(candidates, answers, strict=True) if new is None]
        if candidates:
            raise FirstseenError("the server's limits on keys and payloads are too low for Scrapy")

    def _payload(self, candidate: Candidate, form: str) -> dict[str, Any]:
        if form != "whole":
            reason = "it is past the server's limit on a payload"
            return _payload.stub(candidate.request, reason, with_url=form == "url")
        try:
            payload = _payload.describe(candidate.request, self._spider)
        except _payload.Unrestorable as reason:
            return _payload.stub(candidate.request, str(reason))
        ticket = candidate.ticket
        unusual = ticket["single_use"] or ticket["unfiltered"] or ticket["inexact"]
        if unusual or len(ticket["trail"]) > 1:
            payload["ticket"] = ticket
        return payload

    def _warn(self, request: Request, reason: str) -> None:
        self._count("unrestorable")
        if reason not in self._warned:
            self._warned.add(reason)
            logger.warning(
                "No other worker could take over %s, as %s. If this worker stops first, the page "
                "will be set aside. No more such requests will be logged",
                request,
                reason,
            )
