"""The values that calls take and return."""

import math
import re
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = str | int

Duration: TypeAlias = float | timedelta | str
"""Seconds, a ``timedelta``, or text with its unit, such as ``"7d"``."""

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"(\d+(?:\.\d+)?) *(ms|s|m|h|d) *"


class Work(NamedTuple):
    """An unfinished key, spelled as first sent."""

    key: Key
    payload: Any


class SetAside(NamedTuple):
    """A key that had all its attempts."""

    key: Key
    payload: Any
    attempts: int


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
