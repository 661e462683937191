"""What a request carries about its claim, through queues and to other workers."""

import json
from dataclasses import dataclass, field

from scrapy import Request

from ._copies import Payload

_META_KEY = "firstseen"


@dataclass
class Ticket:
    key: str
    """The key that is unfinished for as long as this request is."""
    payload: Payload
    """How to make the request again, as it was before any callback could change its data."""
    version: str | None = None
    lease: str | None = None
    """The lease that holds the key, which with a shared queue may be another worker's."""
    led_to: list[str] = field(default_factory=list)
    """Names the unfiltered requests that an earlier try has claimed."""
    forget: bool = False
    """Whether its key is removed when it is done."""


def attach(ticket: Ticket, request: Request) -> Request:
    """As text, which is small and which any queue's serialiser can take."""
    if _META_KEY in request.meta:
        # The spider gave one object twice.
        request = request.copy()
    # An empty version is a version, which the acknowledgement has to match.
    fields = {name: value for name, value in vars(ticket).items() if value not in (None, [], False)}
    request.meta[_META_KEY] = json.dumps(fields, separators=(",", ":"))
    return request


def detach(request: Request) -> Ticket | None:
    """``None`` for a request that was queued without this add-on. No callback sees a ticket."""
    stored = request.meta.pop(_META_KEY, None)
    if isinstance(stored, dict):
        # 0.1.0 queued it. Its claim has the payload.
        return Ticket(stored["key"], {})
    return None if stored is None else Ticket(**json.loads(stored))
