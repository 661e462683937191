"""The keys of one call, as the bodies of its requests."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from json.encoder import encode_basestring_ascii
from operator import add
from typing import Any

from ._types import Key, Work

BATCH_BYTES = 4 << 20

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Batch:
    """Keys and their columns as JSON, encoded at the outset so that a bad one stops the whole call.

    A ``Work`` among the keys brings its payload and its version, for a call that has such columns.
    """

    def __init__(self, keys: Iterable[Key | Work]) -> None:
        if isinstance(keys, str | bytes | Work):
            raise TypeError("keys must be a list of keys: write [key] for a single one")
        sent: list[Any] = list(keys)
        self._work: dict[int, Work] = {}
        try:
            # Keys are nearly always all text, for which this is several times faster.
            self.keys = list(map(encode_basestring_ascii, sent))
        except TypeError:
            self._work = {at: each for at, each in enumerate(sent) if isinstance(each, Work)}
            self.keys = [_encode(each.key if isinstance(each, Work) else each) for each in sent]
        self.columns = {"keys": self.keys}

    @classmethod
    def join(cls, batches: list["Batch"]) -> "Batch":
        """The batches have the same columns."""
        joined = cls(())
        for name in batches[0].columns:
            column = joined.columns.setdefault(name, [])
            column += chain.from_iterable(each.columns[name] for each in batches)
        return joined

    def to_claim(
        self,
        payloads: Iterable[Any] | None = None,
        versions: Iterable[str | None] | None = None,
        version: str | None = None,
    ) -> "Batch":
        work = self._work.values()
        if payloads is None and any(each.payload is not None for each in work):
            payloads = self._column("payload")
        if version is not None:
            if versions is not None:
                raise ValueError("pass versions or version, not both")
            versions = [version] * len(self.keys)
        elif versions is None and any(each.version is not None for each in work):
            versions = self._column("version")
        return self._add("payloads", payloads)._add("versions", versions)

    def to_hold(
        self,
        payloads: Iterable[Any] | None,
        versions: Iterable[str | None] | None,
        version: str | None,
    ) -> "Batch":
        """Like ``to_claim``, for keys that the caller will go on to acknowledge."""
        if self._work and (versions is not None or version is not None):
            raise TypeError("give each Work its own version, or `ack` would not match it")
        return self.to_claim(payloads, versions, version)

    def to_report(self, versions: Iterable[str | None] | None) -> "Batch":
        """With the versions that an acknowledgement or a failure is about."""
        if versions is None and self._work:
            if len(self._work) < len(self.keys):
                raise TypeError("pass either plain keys or Work, whose versions must match")
            versions = self._column("version")
        return self._add("versions", versions)

    def spans(self, most_keys: int) -> Iterator[range]:
        sizes = list(map(len, self.keys))
        for column in self.columns.values():
            if column is not self.keys:
                sizes = list(map(add, sizes, map(len, column)))
        offsets = [0, *accumulate(sizes)]
        start = 0
        while start < len(sizes):
            fits = bisect_right(offsets, offsets[start] + BATCH_BYTES) - 1
            stop = max(start + 1, min(fits, start + most_keys))
            yield range(start, stop)
            start = stop

    def body(self, span: range, terms: dict[str, Any]) -> str:
        fields = [f'"{name}":{to_json(value)}' for name, value in terms.items()]
        for name, column in self.columns.items():
            fields.append(f'"{name}":[{",".join(column[span.start : span.stop])}]')
        return "{" + ",".join(fields) + "}"

    def _column(self, name: str) -> list[Any]:
        return [getattr(self._work.get(at), name, None) for at in range(len(self.keys))]

    def _add(self, name: str, values: Iterable[Any] | None) -> "Batch":
        if isinstance(values, str) and name == "versions":
            raise TypeError("versions must be a list, with one for each key")
        if values is not None:
            column = self.columns[name] = [to_json(each) for each in values]
            if len(column) != len(self.keys):
                raise ValueError(f"{len(self.keys)} keys, but {len(column)} {name}")
        return self


def _encode(key: Key) -> str:
    if isinstance(key, str):
        return to_json(key)
    if isinstance(key, bytes):
        key = {"hex": key.hex()}
    is_hex = isinstance(key, dict) and key.keys() == {"hex"}
    if isinstance(key, bool) or not (isinstance(key, int) or is_hex):
        raise TypeError(f"a key must be a str, an int or bytes, not {type(key).__name__}")
    return to_json(key)
