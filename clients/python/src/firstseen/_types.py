"""The values that calls take and return."""

import math
import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeAlias

Key: TypeAlias = str | int | bytes | dict[str, str]
"""Bytes that are not UTF-8 come back as ``{"hex": "..."}``, which is a key too."""

Duration: TypeAlias = float | timedelta | str
"""Seconds, a ``timedelta``, or text with its unit, such as ``"7d"``."""

State: TypeAlias = Literal["unfinished", "set_aside"]

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *"


class _Pair(NamedTuple):
    key: Key
    payload: Any


class Work(_Pair):
    """A key with its payload and its version. It unpacks as ``key, payload``."""

    version: str | None = None

    def __new__(cls, key: Key, payload: Any = None, version: str | None = None) -> "Work":
        work = super().__new__(cls, key, payload)
        work.version = version
        return work

    def _replace(self, **changes: Any) -> "Work":
        return Work(**{**self._asdict(), "version": self.version, **changes})

    def __repr__(self) -> str:
        return f"Work({self.key!r}, {self.payload!r}, {self.version!r})"


class _Triple(NamedTuple):
    key: Key
    payload: Any
    attempts: int


class SetAside(_Triple):
    """A key that failed for good. It unpacks as ``key, payload, attempts``."""

    version: str | None = None
    reason: str | None = None


class HostCount(NamedTuple):
    """A host, and the number of its keys over all schemes and ports."""

    host: str
    count: int  # type: ignore[assignment]  # The API's name for it hides `tuple.count`.


class Claims(list[bool]):
    """Whether each key is new."""

    changed: list[bool]
    """Whether each is new because it was stored with another version."""


@dataclass
class Worked:
    """What one call of ``work`` did."""

    finished: int = 0
    failed: int = 0
    """Attempts, of which a key may have several."""
    rejected: int = 0
    """Links that could not be queued."""
    set_aside: int = 0
    """The set's keys that were set aside when the work ended, by any worker."""


def seconds(duration: Duration) -> float:
    if isinstance(duration, str):
        if not re.fullmatch(f"(?:{_TERM})+", duration):
            raise ValueError(f'{duration!r} is not a time such as "30s": use ms, s, m, h or d')
        return sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(_TERM, duration))
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def duration_text(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    return f"{math.ceil(seconds(duration) * 1000)}ms"
