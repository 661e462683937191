"""A worker's decisions, without I/O, shared by both clients."""

import inspect
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

from ._batch import Batch
from ._errors import KeysRejected
from ._protocol import Operation, SetProtocol
from ._types import Duration, Key, Work, Worked, seconds

logger = logging.getLogger("firstseen")

Links = Iterable[Key | Work] | None

# An idle worker's pauses double from the first to the second.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


class Failure(Exception):
    """Raise it in a function that ``work`` calls, to say why a key failed and when to try again."""

    def __init__(self, reason: str, retry_after: Duration | None = None, retry: bool = True):
        super().__init__(reason)
        # Both forms of a Retry-After header are taken as they come.
        if isinstance(retry_after, str) and retry_after.isdecimal():
            retry_after = float(retry_after)
        elif isinstance(retry_after, str) and (date := parsedate_tz(retry_after)):
            retry_after = mktime_tz(date) - time.time()
        self.retry_after = None if retry_after is None else seconds(retry_after)
        self.retry = retry


@contextmanager
def deferring_sigterm(interrupt: Callable[[], object]) -> Iterator[None]:
    """Where SIGTERM would end the process at once, lets the block be interrupted and end first.

    Supervisors stop workers with that signal, and a stop must not pass for a crash.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = False

    def on_sigterm(*_: object) -> None:
        nonlocal received
        received = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        interrupt()

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)


def to_queue(links: Links) -> Batch:
    if isinstance(links, Mapping):
        raise TypeError("return the page's links, not a dict: save its items in the function")
    return Batch(() if links is None else links).to_claim()


class Worker:
    def __init__(
        self,
        protocol: SetProtocol,
        handle: Callable[..., object],
        concurrency: int,
        retry_after: Duration,
    ) -> None:
        # A function that no key can get through would have the whole queue set aside.
        try:
            inspect.signature(handle).bind(None)
        except TypeError:
            raise TypeError("handle must be a function that takes one argument, a Work") from None
        except ValueError:
            pass  # Some built-in functions have no signature.
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        self._set = protocol
        self._concurrency = concurrency
        self._retry_after = seconds(retry_after)
        self._counting = threading.Lock()
        self._traced: set[type] = {Failure}
        self.worked = Worked()
        self.pause = 0.0
        """How long to wait for the keys in hand before the next ``take``."""

    def take(self, lease: str, running: int) -> Operation[list[Work] | None]:
        """More keys for a worker with this many in hand, or ``None`` once nobody has any left."""
        room = self._concurrency - running
        taken = (yield from self._set.reclaim(lease, room, None)) if room else []
        self.pause = 0 if taken else min(max(2 * self.pause, SHORTEST_PAUSE), LONGEST_PAUSE)
        if taken or running:
            return taken
        params = yield from self._set.params()
        if params["unfinished"]:
            return []
        self.worked.set_aside = params["set_aside"]
        if params["set_aside"]:
            logger.warning("Keys set aside: %d. set_aside() lists them", params["set_aside"])
        return None

    def finish(self, work: Work, links: Batch) -> Operation[None]:
        rejected = 0
        try:
            yield from self._set.claim(links, None, None, queue=True)
        except KeysRejected as error:
            logger.warning("Some links of %r were not queued: %s", work.key, error)
            rejected = len(error.rejected)
        # Only now is the key done. A crash before this brings it back.
        yield from self._set.finish(Batch([work]).to_report(None))
        with self._counting:
            self.worked.finished += 1
            self.worked.rejected += rejected

    def fail(self, lease: str, work: Work, error: BaseException) -> Operation[None]:
        """Reasons select keys for a requeue, so that of a plain exception is its class alone."""
        failure = error if isinstance(error, Failure) else Failure(type(error).__name__)
        is_news = type(error) not in self._traced
        self._traced.add(type(error))
        logger.warning("%r failed: %r", work.key, error, exc_info=error if is_news else None)
        delay = self._retry_after if failure.retry_after is None else failure.retry_after
        batch = Batch([work]).to_report(None)
        yield from self._set.fail(lease, batch, str(failure), delay, failure.retry)
        with self._counting:
            self.worked.failed += 1
