"""The requests on their way to the engine: first to be claimed, then in the project's scheduler.

Links, start requests, redirects, retries, an errback's output and ``engine.crawl`` all arrive
here, and only after every filter has passed them. So nothing is claimed and then dropped, and
nothing gets by unclaimed.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sized
from contextlib import suppress
from itertools import islice

from scrapy import Request, signals
from scrapy.core.scheduler import BaseScheduler, Scheduler
from scrapy.crawler import Crawler

from ._acks import Acks, Ended
from ._claims import Candidate, Claims
from ._copies import copy_of, restore
from ._flights import Flight, current_flight
from ._keys import Keys, digest, is_start
from ._messages import RequestWarnings
from ._replays import step
from ._ticket import Ticket, attach, detach
from ._values import NoCopy

logger = logging.getLogger("firstseen.scrapy")

# How long links wait for the rest of their page.
LINGER_SECONDS = 1.0
# More than a login takes. The rest of a long list of start URLs is shared through the queue.
OPENING_REQUESTS = 16


def is_temporary_redirect(request: Request) -> bool:
    """Whether any redirect that led to it was temporary."""
    return any(reason not in (301, 308) for reason in request.meta.get("redirect_reasons", ()))


class Frontier:
    def __init__(
        self,
        crawler: Crawler,
        queue: BaseScheduler,
        keys: Keys,
        claims: Claims,
        acks: Acks,
        wake_worker: Callable[[], None],
    ) -> None:
        assert crawler.spider is not None
        assert crawler.stats is not None
        self._signals = crawler.signals
        self._spider = crawler.spider
        self._stats = crawler.stats
        self._queue = queue
        self._keys = keys
        self._claims = claims
        self._acks = acks
        self._wake_worker = wake_worker
        # To `isinstance`, any object with a scheduler's methods is a `Scheduler`.
        is_in_memory = Scheduler in type(queue).__mro__ and not crawler.settings["JOBDIR"]
        self._queue_copies = not is_in_memory
        self._log_duplicates = crawler.settings.getbool("DUPEFILTER_DEBUG")
        self._waiting: dict[object, Candidate] = {}
        self._waiting_since = 0.0
        self._just_seen: set[object] = set()
        self._first: deque[Flight] = deque()
        self._warnings = RequestWarnings()
        self._opening_requests = 0
        self.opening_deadline = 0.0
        self.has_started = False
        """Whether ``start`` has yielded anything, or ended."""
        self.is_drained = False
        """Whether the engine last found the queue empty, and nothing has been put in it since."""
        self.is_queue_closed = False
        self.has_found_new = False
        """Whether it has fetched anything but the requests that every run begins with."""
        self.events = 0
        """Grows with each request that arrives or leaves."""

    def __len__(self) -> int:
        queued = len(self._queue) if isinstance(self._queue, Sized) else 0
        return len(self._waiting) + len(self._first) + queued

    def has_pending(self) -> bool:
        """Apart from those in the project's scheduler."""
        return bool(self._waiting or self._first)

    def push(self, request: Request) -> bool:
        """Most duplicates are taken here, and reported later by ``request_dropped``."""
        filtered = not (request.meta.pop("skip_dupefilter_once", False) or request.dont_filter)
        key, source = self._keys.of(request), current_flight()
        if source is None:
            return self._offer(self._claims.candidate(request, key, None, filtered=filtered))
        if request is source.result and (not filtered or source.remade):
            self._continue(source, request)
            return True
        source.asked[key] += 1
        if source.remade:
            source.outputs[step(source.ticket.payload, key, source.asked[key])] = request
        is_retry = not filtered and key == self._keys.of(source.request)
        source.retried |= is_retry
        if not filtered:
            name = digest(f"{key} {source.asked[key]}".encode())[:12]
            source.led_to.append(name)
            # An earlier try has claimed it, and no key would stop its twin.
            if source.is_replay or (name in source.ticket.led_to and not is_retry):
                return True
        candidate = self._claims.candidate(request, key, source, filtered=filtered)
        is_detour = request is source.result and is_temporary_redirect(request)
        if is_detour and not self._is_in_own_chain(request, key):
            source.target = candidate.ticket
        return self._offer(candidate)

    def push_first(self, flight: Flight) -> None:
        """For a claimed request that this worker is to fetch, ahead of the queue."""
        self.events += 1
        self._first.append(flight)

    def pop(self, *, has_flights: bool) -> Flight | None:
        if self._first:
            return self._first.popleft()
        if self._is_opening(has_flights=has_flights):
            return None
        request = self._queue.next_request()
        self.is_drained = request is None
        if request is None:
            return None
        self.events += 1
        self._just_seen.clear()
        ticket = detach(request)
        if ticket is not None and ticket.payload:
            self.has_found_new |= not request.meta.get("is_start_request")
            return Flight(request, ticket)
        # It was queued before the add-on was turned on or upgraded, and is claimed now.
        request.meta.pop("is_start_request", None)
        candidate = self._claims.candidate(request, self._keys.of(request), None, filtered=False)
        candidate.is_dequeued = self.has_found_new = True
        self._offer(candidate)
        if ticket is not None:
            self._acks.ended.append(Ended(ticket))
        return None

    async def claim(self, *, may_wait: bool) -> bool:
        """Claims the requests that wait, and says whether there were any."""
        if not self._waiting:
            # Keys expire and are removed, so an old answer must not refuse a request.
            self._just_seen.clear()
            return False
        if may_wait and time.monotonic() - self._waiting_since < LINGER_SECONDS:
            return False
        candidates = list(self._waiting.values())
        self._stats.inc_value("firstseen/claim_calls")
        await self._claims.settle(candidates)
        self._waiting = dict(islice(self._waiting.items(), len(candidates), None))
        self._waiting_since = time.monotonic()
        for each in candidates:
            self._admit(each)
        if self._waiting:
            self._wake_worker()
        return True

    def _offer(self, candidate: Candidate) -> bool:
        """Scrapy closes only when ``spider_idle`` leaves nothing pending, so a handler that keeps
        scheduling a seen request has to be refused on the spot.
        """
        identity = candidate.identity
        if identity in self._waiting or identity in self._just_seen:
            self._note_duplicate(candidate.request)
            return False
        self._claims.copy(candidate)
        if not self._waiting:
            self._waiting_since = time.monotonic()
            self._wake_worker()
        self._waiting[identity] = candidate
        self.events += 1
        return True

    def _admit(self, candidate: Candidate) -> None:
        request = candidate.request
        if not candidate.new:
            if candidate.parent is None:
                self._just_seen.add(candidate.identity)
            elif request.method == "POST" and is_start(candidate.parent.key):
                self._warnings.warn(
                    "Dropped %s as seen. If it logs in, give it dont_filter=True", request
                )
            self._note_duplicate(request)
            self._announce_drop(request)
            return
        self._stats.inc_value("firstseen/claimed")
        if candidate.is_dequeued or (not candidate.filtered and self._takes_to_open()):
            self.push_first(Flight(request, candidate.ticket))
        else:
            self._enqueue(self._as_offered(candidate), candidate.ticket)

    def _as_offered(self, candidate: Candidate) -> Request:
        """A queue that copies requests would have done so before the spider changed their data."""
        payload = candidate.ticket.payload
        if self._queue_copies and "spider" in payload:
            with suppress(NoCopy):
                if copy_of(candidate.request, self._spider) != payload:
                    return restore(payload, self._spider)
        return candidate.request

    def _is_in_own_chain(self, request: Request, key: str) -> bool:
        """Such a redirect is dropped, as in stock Scrapy, so there is no target to wait for."""
        urls = request.meta.get("redirect_urls", ())
        return any(self._keys.of(request.replace(url=url)) == key for url in urls)

    def _continue(self, source: Flight, request: Request) -> None:
        """The ticket stays, so that another try would begin with the first request again."""
        source.continued = True
        if source.remade or source.reclaimed or self._takes_to_open():
            self.push_first(source.followed_by(request))
        else:
            self._enqueue(request, source.ticket)

    def _is_opening(self, *, has_flights: bool) -> bool:
        """A worker's first unfiltered requests may log it in, so the queue waits for them."""
        if time.monotonic() < self.opening_deadline:
            is_claiming = any(not each.filtered for each in self._waiting.values())
            if has_flights or is_claiming or not self.has_started:
                return True
        self.opening_deadline = 0
        return False

    def _takes_to_open(self) -> bool:
        self._opening_requests += 1
        return bool(self.opening_deadline) and self._opening_requests <= OPENING_REQUESTS

    def _enqueue(self, request: Request, ticket: Ticket) -> None:
        if self.is_queue_closed:
            return
        self.is_drained = False
        request = attach(ticket, request)
        try:
            is_accepted = self._queue.enqueue_request(request)
        except Exception as error:
            self._warnings.warn(
                "The scheduler refused %s (%r), so it is fetched here", request, error
            )
            detach(request)
            self.has_found_new = True
            self.push_first(Flight(request, ticket))
            return
        if not is_accepted:
            self._acks.ended.append(Ended(ticket))
            self._announce_drop(request)

    def _note_duplicate(self, request: Request) -> None:
        self._stats.inc_value("dupefilter/filtered")
        if request.meta.get("is_start_request") and "redirect_urls" not in request.meta:
            if not self._stats.get_value("firstseen/start_filtered"):
                logger.info("Skipping start requests that a worker has taken, such as %s", request)
            self._stats.inc_value("firstseen/start_filtered")
        elif self._log_duplicates:
            logger.debug("Filtered duplicate request: %s", request)

    def _announce_drop(self, request: Request) -> None:
        self._signals.send_catch_log(signals.request_dropped, request=request, spider=self._spider)
