"""A call's place in a merged request, and the idempotency key that carries it."""

import base64
import hashlib
import json
import zlib
from typing import NamedTuple

from ._http import Call

PREFIX = "firstseen-merged:"


class Seat(NamedTuple):
    """The call's keys are those from ``start`` to ``stop``, of ``total``."""

    call: Call
    start: int
    stop: int
    total: int


def to_key(seat: Seat, own_key: str, alone: Call) -> str:
    """A retry needs the whole request, and may be made by another process, so the key holds it."""
    fields = [own_key, _digest(alone), seat.call.idempotency_key, seat.call.body, *seat[1:]]
    return PREFIX + base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode())).decode()


def from_key(key: str, alone: Call) -> tuple[Seat, str]:
    """The seat, and the key that the call has when it goes alone."""
    try:
        fields = json.loads(zlib.decompress(base64.urlsafe_b64decode(key.removeprefix(PREFIX))))
        own_key, digest, shared_key, body, start, stop, total = fields
    except (ValueError, TypeError, zlib.error):
        raise ValueError("idempotency_key is damaged: pass the error's key whole") from None
    if digest != _digest(alone):
        raise ValueError("idempotency_key is that of a call with another set or other arguments")
    return Seat(Call("POST", alone.path, body, shared_key), start, stop, total), own_key


def _digest(call: Call) -> str:
    return hashlib.sha256(f"{call.path} {call.body}".encode()).hexdigest()
