"""Python values as JSON, exactly or not at all.

What JSON has no form for is written as ``{"$firstseen": [kind, ...]}``.
"""

import base64
import dataclasses
import math
import sys
from collections.abc import Callable
from datetime import date, datetime, timezone
from decimal import Decimal
from typing import Any

from scrapy import Item

_TAG = "$firstseen"

# Each level takes up to four of the 64 that the server allows in a payload.
_MAX_DEPTH = 14

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "bytes": base64.b64decode,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "Decimal": Decimal,
    "float": float,
}


class NoCopy(Exception):
    """A value cannot be written as JSON, or this worker cannot make it from its JSON."""


def encode(value: Any) -> Any:
    return _encode(value, set(), 0)


def decode(value: Any) -> Any:
    """Imports nothing, and runs no code of the classes that ``value`` names."""
    if type(value) is list:
        return list(map(decode, value))
    if type(value) is not dict:
        return value
    if _TAG not in value:
        return {name: decode(each) for name, each in value.items()}
    kind, *parts = decode(value[_TAG])
    if kind == "item":
        return _make_item(*parts)
    if kind == "dict":
        return dict(parts)
    return _COLLECTIONS[kind](parts) if kind in _COLLECTIONS else _FROM_TEXT[kind](*parts)


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _encode(value: Any, met: set[int], depth: int) -> Any:
    kind = type(value)
    # Every link that Scrapy extracts has its text in lxml's subclass, which nobody relies on.
    if kind is str or (kind.__module__ == "lxml.etree" and isinstance(value, str)):
        if not value.isascii() and any("\ud800" <= char <= "\udfff" for char in value):
            raise NoCopy("it holds text with half of a surrogate pair")
        return str(value)
    if value is None or kind in (int, bool) or (kind is float and math.isfinite(value)):
        return value
    if kind is bytes:
        return {_TAG: ["bytes", base64.b64encode(value).decode()]}
    has_fixed_zone = kind is datetime and (value.tzinfo is None or type(value.tzinfo) is timezone)
    if kind in (float, Decimal, date) or has_fixed_zone:
        return {_TAG: [kind.__name__, str(value)]}

    if depth == _MAX_DEPTH:
        raise NoCopy("its data is nested too deeply")
    if kind not in (tuple, frozenset):
        # Two copies of one object would not see each other's changes.
        if id(value) in met:
            raise NoCopy(f"it holds one {kind.__name__} in two places")
        met.add(id(value))

    def inner(each: Any) -> Any:
        return _encode(each, met, depth + 1)

    if kind is list:
        return list(map(inner, value))
    if kind in (tuple, set, frozenset):
        return {_TAG: [kind.__name__, *map(inner, value)]}
    if kind is not dict:
        fields = {name: inner(each) for name, each in _item_fields(value).items()}
        return {_TAG: ["item", kind.__module__, kind.__qualname__, fields]}
    if all(type(name) is str and name != _TAG for name in value):
        return {inner(name): inner(each) for name, each in value.items()}
    return {_TAG: ["dict", *([inner(name), inner(each)] for name, each in value.items())]}


def _item_fields(item: Any) -> dict[str, Any]:
    kind = type(item)
    names = _field_names(kind)
    if names is None:
        raise NoCopy(f"it holds a {class_name(kind)}")
    if _loaded(kind.__module__, kind.__qualname__) is not kind:
        raise NoCopy(f"the class {class_name(kind)} cannot be found by its name")
    stored = {"_values"} if isinstance(item, Item) else set(names)
    if extra := set(getattr(item, "__dict__", ())) - stored:
        raise NoCopy(f"its {kind.__name__} has the attribute {min(extra)!r}, which is no field")
    if isinstance(item, Item):
        return item._values
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def _make_item(module: str, name: str, fields: dict[str, Any]) -> Any:
    kind = _loaded(module, name)
    names = _field_names(kind)
    if names is None:
        raise NoCopy(f"this worker has imported no item class {module}.{name}")
    if unknown := fields.keys() - names:
        raise NoCopy(f"{module}.{name} has no field {min(unknown)!r}")
    # A constructor would convert or check the values for a second time.
    item = object.__new__(kind)
    for field, value in ({"_values": fields} if issubclass(kind, Item) else fields).items():
        object.__setattr__(item, field, value)
    return item


def _field_names(kind: Any) -> list[str] | None:
    """``None`` for anything but an item class whose fields are all of its state."""
    if not isinstance(kind, type):
        return None
    if issubclass(kind, Item):
        return list(kind.fields)
    if kind.__new__ is not object.__new__:
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    attributes = getattr(kind, "__attrs_attrs__", None)
    return None if attributes is None else [each.name for each in attributes]


def _loaded(module: str, name: str) -> Any:
    """Reads ``__dict__``, since ``getattr`` could run a module's lazy import."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
