"""What the workers of one set agree on, through three keys in it.

A *run* begins when a worker starts while no other has a lease. A *crawl* is a run together with the
runs that resume it, which are those that begin while pages are unfinished, unless the spider itself
had closed the last one.
"""

import asyncio
import secrets
import time

from ._service import Service

_RUN = "firstseen:run"
_JOINING = "firstseen:joining"
_BUSY = "firstseen:busy"

_JOIN_SECONDS = 10
_FOR_EVER = "36500d"


class Run:
    def __init__(self, service: Service, patience: float) -> None:
        self._service = service
        self._patience = patience
        self._beat_seconds = min(patience / 3, 2)
        self._next_beat = 0.0
        self.id = ""
        self.crawl = ""
        """Empty in a set's first crawl."""
        self.is_joined = False
        """Whether another worker began it."""
        self.is_first = False
        """Whether this worker found the set empty."""
        self._has_ended = False

    async def join(self) -> None:
        """One worker at a time, or two that start together would each begin a run."""
        service = self._service
        while not await self._write(_JOINING, None, _JOIN_SECONDS):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        params = await service.params()
        self.is_joined = await self._read() and params["leases"] > 0
        if not self.is_joined:
            self.is_first = params["count"] <= 1
            is_resumed = self.id and params["unfinished"] and not self._has_ended
            self.id = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())}-{secrets.token_hex(4)}"
            if not is_resumed:
                self.crawl = "" if self.is_first else self.id
            await self._write(_RUN, f"{self.id} {self.crawl} ", _FOR_EVER)
        await service.replace_lease()
        await service.remove([_JOINING])

    async def end_crawl(self) -> None:
        await self._write(_RUN, f"{self.id} {self.crawl} ended", _FOR_EVER)

    async def note_busy(self) -> None:
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + self._beat_seconds
            await self._write(
                _BUSY, secrets.token_hex(8), self._patience + 1.5 * self._beat_seconds
            )
            # A run may have begun while this worker was cut off. Two ids would undo each other.
            await self._read()

    async def is_quiet(self) -> bool:
        """Whether no worker has been busy for the time that a dead one's lease takes to lapse."""
        (is_busy,) = await self._service.check([_BUSY])
        return not is_busy

    async def _read(self) -> bool:
        (entry,) = await self._service.call(self._service.client.lookup, [_RUN])
        if entry is not None:
            self.id, self.crawl, ended, *_ = f"{entry.get('version', '')}  ".split(" ")
            self._has_ended = bool(ended)
        return entry is not None

    async def _write(self, key: str, version: str | None, ttl: float | str) -> bool:
        claim, once = self._service.client.check_and_add, secrets.token_hex(16)
        (new,) = await self._service.call(
            claim, [key], version=version, ttl=ttl, idempotency_key=once
        )
        return new
