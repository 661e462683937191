"""Decides which of the requests that wait for the scheduler are new."""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from scrapy import Request, Spider
from scrapy.settings import BaseSettings

from .. import FirstseenError
from ._copies import Payload, copy_of, stub
from ._flights import Flight
from ._keys import Keys, digest, short_key, start_key, temporary_key
from ._messages import RequestWarnings
from ._replays import Replays, recipe, step
from ._run import Run
from ._service import LIMITS_TOO_LOW, Service
from ._ticket import Ticket
from ._values import NoCopy

logger = logging.getLogger("firstseen.scrapy")

_VERSION_BYTES = 256


@dataclass(eq=False)
class Candidate:
    request: Request
    key: str
    """The key of its page, which its ticket may not have."""
    ticket: Ticket
    filtered: bool
    once_per: Literal["run", "crawl"] | None = None
    parent: Ticket | None = None
    occurrence: int | None = None
    """Which of its parent's requests for this key it is; ``None`` for a redirect."""
    new: bool = False
    is_dequeued: bool = False
    """It has been through the queue already."""
    identity: object = None
    """Of two candidates with one identity, the second is a duplicate."""


class Claims:
    def __init__(
        self, spider: Spider, service: Service, keys: Keys, run: Run, replays: Replays
    ) -> None:
        self._spider = spider
        self._service = service
        self._keys = keys
        self._run = run
        self._replays = replays
        self._revisit = _patterns(spider.settings)
        self._warnings = RequestWarnings()

    def candidate(
        self, request: Request, key: str, source: Flight | None, *, filtered: bool
    ) -> Candidate:
        """It has no payload until ``copy`` is called."""
        candidate = Candidate(request, key, Ticket(key, {}), filtered)
        is_from_start = source is None and request.meta.get("is_start_request")
        if source is not None:
            candidate.parent = source.ticket
            if request is not source.result:
                candidate.occurrence = source.asked[key]
            else:
                # If its source may be the site's error page, so may the redirect's target.
                candidate.ticket.forget = source.ticket.forget
        if not filtered:
            # Scrapy, not the spider, put dont_filter on start_urls, which all workers share.
            if is_from_start and type(self._spider).start is Spider.start:
                candidate.ticket.key, candidate.once_per = start_key(key, request.url), "run"
            else:
                candidate.ticket.key = temporary_key(key)
        elif (version := request.meta.get("firstseen_version")) is not None:
            text = str(version).encode(errors="backslashreplace")
            candidate.ticket.version = (
                text.decode() if len(text) <= _VERSION_BYTES else digest(text)
            )
        elif self._is_revisited(request):
            candidate.once_per = "run"
        elif source is not None and request is source.result:
            # A page that is fetched again must not stop at its redirect.
            candidate.ticket.version = source.ticket.version
        elif is_from_start:
            candidate.once_per = "crawl"
        candidate.identity = candidate.ticket.key, candidate.ticket.version, candidate.once_per
        return candidate

    def copy(self, candidate: Candidate) -> None:
        """At once, as the spider may go on to change an item that the request holds."""
        try:
            candidate.ticket.payload = copy_of(candidate.request, self._spider)
        except NoCopy as reason:
            logger.debug("%s has no copy, as %s", candidate.request, reason)
            candidate.ticket.payload = self._recipe(candidate)

    async def settle(self, candidates: list[Candidate]) -> None:
        """Marks as ``new`` the candidates that this worker now holds. Usually one call."""
        for each in candidates:
            if each.once_per:
                version = self._run.id if each.once_per == "run" else self._run.crawl
                each.ticket.version = version or None
        await self._claim(await self._not_stored_as_spelled(candidates))
        if self._service.drops_params:
            again = [each for each in candidates if not each.new and _only_changes_params(each)]
            for each in again:
                each.ticket.key = temporary_key(each.key)
            await self._claim(again)

    def _is_revisited(self, request: Request) -> bool:
        if not self._revisit:
            return False
        is_sitemap = getattr(request.callback, "__name__", None) == "_parse_sitemap"
        return is_sitemap or any(pattern.search(request.url) for pattern in self._revisit)

    def _recipe(self, each: Candidate) -> Payload:
        if each.parent is None:
            made = self._replays.root_recipe(each.request, each.key, filtered=each.filtered)
        elif each.occurrence is None:
            made = recipe(each.parent.payload)
        else:
            made = recipe(each.parent.payload, step(each.parent.payload, each.key, each.occurrence))
        return {"url": each.request.url} | made

    async def _not_stored_as_spelled(self, candidates: list[Candidate]) -> list[Candidate]:
        spellings = {
            each: spelling
            for each in candidates
            if each.filtered and each.ticket.version is None
            if (spelling := self._keys.as_spelled(each.request, each.key))
        }
        answers = await self._service.check(list(spellings.values()))
        stored = {each for each, is_stored in zip(spellings, answers, strict=True) if is_stored}
        return [each for each in candidates if each not in stored]

    async def _claim(self, candidates: list[Candidate]) -> None:
        while candidates:
            # One call takes one version for a key.
            firsts: dict[str, Candidate] = {}
            for each in candidates:
                firsts.setdefault(each.ticket.key, each)
            later = [each for each in candidates if firsts[each.ticket.key] is not each]
            answers = await self._service.claim([each.ticket for each in firsts.values()])
            for each, new in zip(firsts.values(), answers, strict=True):
                each.new = bool(new)
                if new:
                    self._replays.used.add(each.request)
            rejected = [c for c, new in zip(firsts.values(), answers, strict=True) if new is None]
            # A check rejects a key for its own length alone.
            checks = await self._service.check([each.ticket.key for each in rejected])
            for each, check in zip(rejected, checks, strict=True):
                self._shrink(each, key_fits=check is not None)
            candidates = rejected + later

    def _shrink(self, candidate: Candidate, *, key_fits: bool) -> None:
        """Puts a stand-in for whatever is past the server's limits."""
        ticket = candidate.ticket
        if not key_fits and ticket.key == candidate.key:
            ticket.key = short_key(ticket.key)
        elif not key_fits or ticket.payload.keys() == {"unrestorable"}:
            raise FirstseenError(LIMITS_TOO_LOW)
        elif "spider" in ticket.payload:
            ticket.payload = self._recipe(candidate)
        elif "url" in ticket.payload:
            del ticket.payload["url"]
        else:
            ticket.payload = stub("it is past the server's limit on a payload")
            self._warnings.warn(
                "If this worker stops before it has scraped %s, the page will be set aside, as "
                "the server's max_payload_bytes is too low to store how it was made",
                candidate.request,
            )


def _patterns(settings: BaseSettings) -> list[re.Pattern[str]]:
    patterns: Any = settings["FIRSTSEEN_REVISIT"] or []
    with suppress(TypeError, ValueError, re.error):
        if not isinstance(patterns, str):
            return [re.compile(each) for each in patterns]
        # As given with `-s`: JSON, or a list whose commas are not those of `{1,3}` or `[,;]`.
        is_json = re.match(r"""\s*\[\s*["']""", patterns)
        texts = json.loads(patterns) if is_json else re.split(r",(?![^[{]*[]}])", patterns)
        return [re.compile(text.strip()) for text in texts if text.strip()]
    raise ValueError(f"FIRSTSEEN_REVISIT is {patterns!r}: give it a list of regular expressions")


def _only_changes_params(candidate: Candidate) -> bool:
    """Whether it is a redirect that ``drop_params`` may have given the key of its own source."""
    url, sources = candidate.request.url, candidate.request.meta.get("redirect_urls", ())
    if candidate.parent is None or candidate.occurrence is not None or url in sources:
        return False
    return _without_params(url) in map(_without_params, sources)


def _without_params(url: str) -> str:
    """Without its query, and without any ``;name=value`` in its path."""
    return re.sub(r";[^/]*", "", re.split(r"[?#]", url)[0])
