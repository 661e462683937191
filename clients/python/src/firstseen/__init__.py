"""Clients for firstseen, an exact and durable dedup service."""

from ._async_client import AsyncClient, AsyncLease
from ._client import Client, Lease
from ._errors import (
    Conflict,
    FirstseenError,
    KeysRejected,
    LeaseLapsed,
    Refused,
    Unauthorized,
    Unavailable,
    UnknownSet,
)
from ._types import Claims, Duration, HostCount, Key, SetAside, Work, Worked
from ._worker import Failure

__all__ = [
    "AsyncClient",
    "AsyncLease",
    "Claims",
    "Client",
    "Conflict",
    "Duration",
    "Failure",
    "FirstseenError",
    "HostCount",
    "Key",
    "KeysRejected",
    "Lease",
    "LeaseLapsed",
    "Refused",
    "SetAside",
    "Unauthorized",
    "Unavailable",
    "UnknownSet",
    "Work",
    "Worked",
]
