"""The values that calls take and return."""

import math
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = str | int

Duration: TypeAlias = float | timedelta | str
"""Seconds, a ``timedelta``, or text with its unit, such as ``"7d"``."""


class Work(NamedTuple):
    """An unfinished key, spelled as first sent."""

    key: Key
    payload: Any


class SetAside(NamedTuple):
    """A key that had all its attempts."""

    key: Key
    payload: Any
    attempts: int


def seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def duration_text(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    return f"{math.ceil(seconds(duration) * 1000)}ms"
