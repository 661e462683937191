"""Checks on successful answers, so that nothing a stray server says can read as "duplicate"."""

import json
from typing import Any, TypeVar

from ._errors import FirstseenError, KeysRejected

T = TypeVar("T")


def unexpected(what: str) -> FirstseenError:
    return FirstseenError(f"the answer {what}: check that the address is that of firstseen")


def field(answer: Any, name: str, kind: type[T]) -> T:
    if not isinstance(answer, dict) or type(answer.get(name)) is not kind:
        raise unexpected(f"has no {kind.__name__} named {name!r}")
    value: T = answer[name]
    return value


def column(answer: Any, name: str, kinds: tuple[type, ...], length: int | None = None) -> list[Any]:
    values: list[Any] = field(answer, name, list)
    if length is not None:
        _check_length(values, name, length)
    if not all(issubclass(kind, kinds) for kind in set(map(type, values))):
        raise unexpected(f"has a value of the wrong type in {name!r}")
    return values


def rejections(answer: Any, length: int) -> dict[int, str]:
    if not isinstance(answer, dict) or "rejected" not in answer:
        return {}
    listed = field(answer, "rejected", list)
    reasons = {field(each, "index", int): field(each, "detail", str) for each in listed}
    if not all(0 <= index < length for index in reasons):
        raise unexpected("rejects a key that was not sent")
    return reasons


def per_key(answer: Any, name: str, length: int, rejected: dict[int, str]) -> list[Any]:
    """Outside a lookup, only a rejected key's answer may be null."""
    if name == "entries":
        return column(answer, name, (dict, type(None)), length)
    values = column(answer, name, (bool, type(None)), length)
    if values.count(None) != sum(values[index] is None for index in rejected):
        raise unexpected(f"has a null in {name!r} for a key that it does not reject")
    return values


def nth(answer: Any, index: int, total: int) -> Any:
    """One claim's answer, from that to ``total`` merged claims."""
    answers = field(answer, "answers", list)
    _check_length(answers, "answers", total)
    return answers[index]


def share(answer: Any, span: range, total: int) -> Any:
    """What the answer about ``total`` keys says of those in ``span``."""
    if not isinstance(answer, dict):
        return answer
    own = dict(answer)
    for name, values in answer.items():
        if name == "rejected":
            own[name] = [
                {"index": index - span.start, "detail": detail}
                for index, detail in rejections(answer, total).items()
                if index in span
            ]
        elif isinstance(values, list):
            _check_length(values, name, total)
            own[name] = values[span.start : span.stop]
    return own


def _check_length(values: list[Any], name: str, length: int) -> None:
    if len(values) != length:
        raise unexpected(f"has {len(values)} values in {name!r}, not {length}")


class Parts:
    """The answers to the parts of one list of keys."""

    def __init__(self) -> None:
        # A key that was too large to send has no answer.
        self._parts: list[tuple[list[Any], int, dict[int, str]]] = []

    def add(self, answer: Any, length: int) -> None:
        self._parts.append(([answer], length, rejections(answer, length)))

    def add_too_large(self, detail: str) -> None:
        self._parts.append(([], 1, {0: detail}))

    def count(self, name: str) -> int:
        return sum(field(each, name, int) for answer, _, _ in self._parts for each in answer)

    def per_key(self, name: str) -> list[Any]:
        values: list[Any] = []
        for answer, length, rejected in self._parts:
            values += per_key(answer[0], name, length, rejected) if answer else [None]
        return values

    def result(self, answers: T) -> T:
        """Returns the call's answers, or raises them with the keys that were rejected."""
        rejected: dict[int, str] = {}
        sent = 0
        for _, length, details in self._parts:
            rejected |= {sent + index: detail for index, detail in details.items()}
            sent += length
        if rejected:
            index, detail = next(iter(rejected.items()))
            message = f"{len(rejected)} of {sent} keys rejected; at {index}: {detail}"
            raise KeysRejected(message, rejected, answers)
        return answers


class Export:
    """Splits a stream at line feeds alone, since a key may hold U+2028."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> list[Any]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        try:
            keys = list(map(json.loads, lines))
        except ValueError:
            raise unexpected("has a line that is not JSON") from None
        if not all(type(key) in (str, int) or field(key, "hex", str) for key in keys):
            raise unexpected("has a line that is not a key")
        return keys

    def end(self) -> None:
        if self._rest:
            raise unexpected("ends within a line")
