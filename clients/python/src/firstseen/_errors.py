"""What calls raise. No failure is ever returned as a value that could read as "duplicate"."""

from typing import Any


class FirstseenError(Exception):
    """The base of every error in this package."""

    idempotency_key: str | None = None
    """Set by a claim or reclaim. Repeat the call with it to get the answers that were lost."""


class Unavailable(FirstseenError):
    """The service gave no answer in the time allowed. A write may or may not have landed."""


class Refused(FirstseenError):
    """The service answered with an error that a retry would not cure."""

    may_have_landed = False
    """Whether an earlier try of the same request got no answer, and may have been carried out."""

    def __init__(self, detail: str, status: int = 0, code: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code


class Unauthorized(Refused):
    """The token is missing or wrong, or may not do this."""


class UnknownSet(Refused):
    """The set does not exist."""


class Conflict(Refused):
    """The settings clash with those of the existing set."""


class LeaseLapsed(Refused):
    """The lease is over. Its unfinished keys can be reclaimed under another."""


class KeysRejected(FirstseenError):
    """Some keys were bad. All the others were dealt with, so their answers are here."""

    def __init__(self, message: str, rejected: Any = (), answers: Any = None) -> None:
        super().__init__(message)
        self.rejected: dict[int, str] = dict(rejected)
        """The reason for each rejected key, by its index in the call."""
        self.answers = answers
        """What the call would have returned; in a list, a rejected key's place holds ``None``."""
