"""A request as JSON, so that another worker can make it again."""

import base64
import inspect
import math
from collections.abc import Iterator
from typing import Any

from scrapy import Request, Spider

from ._ticket import META_KEY

# Beyond this a value is taken to refer to itself; the server also limits nesting.
_MAX_DEPTH = 24

_ENCODED_APART = {"url", "callback", "errback", "headers", "body", "meta"}
_DEFAULTS = {
    "method": "GET",
    "encoding": "utf-8",
    "priority": 0,
    "dont_filter": False,
    "cookies": {},
    "flags": [],
    "cb_kwargs": {},
}


class Unrestorable(Exception):
    """The request cannot be written as JSON, or this worker cannot make it from its JSON."""


def describe(request: Request, spider: Spider) -> dict[str, Any]:
    """Leaves out defaults, and names in ``inexact`` what will be missing or changed."""
    payload: dict[str, Any] = {"spider": spider.name, "url": request.url}
    own = getattr(request, "__dict__", ())
    inexact = [name for name in own if name[0] != "_" and name not in request.attributes]
    if type(request) is not Request:
        payload["class"] = _class_name(type(request))
    for name in ("callback", "errback"):
        if (function := getattr(request, name)) is not None:
            payload[name] = _method_name(function, spider, name)
    if request.headers:
        payload["headers"] = {
            name.decode("latin-1"): [value.decode("latin-1") for value in values]
            for name, values in request.headers.items()
        }
    if request.body:
        payload["body"] = base64.b64encode(request.body).decode()
    for name, value in request.meta.items():
        if name == META_KEY:
            continue
        kept = isinstance(name, str) and _is_json(name) and _is_json(value)
        if kept:
            payload.setdefault("meta", {})[name] = value
        if not (kept and _keeps_its_types(name) and _keeps_its_types(value)):
            inexact.append(f"meta[{name!a}]")
    for name in request.attributes:
        if name in _ENCODED_APART:
            continue
        value = getattr(request, name)
        if name not in _DEFAULTS or value != _DEFAULTS[name]:
            if not _is_json(value):
                raise Unrestorable(f"its {name} cannot be written as JSON")
            payload[name] = value
            if not _keeps_its_types(value):
                inexact.append(name)
    if inexact:
        payload["inexact"] = inexact
    return payload


def stub(request: Request, reason: str, *, with_url: bool = True) -> dict[str, Any]:
    """Tells an operator which request it was, in place of a payload that cannot be stored."""
    return ({"url": request.url} if with_url else {}) | {"unrestorable": reason}


def restore(payload: Any, spider: Spider) -> Request:
    """Imports nothing and calls nothing that the payload names."""
    if not isinstance(payload, dict) or not payload.keys() & {"url", "unrestorable"}:
        raise Unrestorable("it was not claimed by this add-on")
    if "unrestorable" in payload:
        raise Unrestorable(payload["unrestorable"])
    if payload.get("spider") != spider.name:
        raise Unrestorable(f"it belongs to the spider {payload.get('spider')!r}")
    try:
        kind = _request_class(payload.get("class", _class_name(Request)))
        arguments = {name: payload[name] for name in kind.attributes if name in payload}
        for name in {"callback", "errback"} & arguments.keys():
            arguments[name] = getattr(spider, payload[name], None)
            if not inspect.ismethod(arguments[name]):
                raise Unrestorable(f"the spider has no method {payload[name]!r}")
        arguments["headers"] = {
            name.encode("latin-1"): [value.encode("latin-1") for value in values]
            for name, values in payload.get("headers", {}).items()
        }
        if "body" in payload:
            arguments["body"] = base64.b64decode(payload["body"])
        return kind(**arguments)
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        raise Unrestorable(f"its payload does not make a request: {error!r}") from error


def _method_name(function: Any, spider: Spider, role: str) -> str:
    if inspect.ismethod(function):
        if getattr(spider, function.__name__, None) == function:
            return function.__name__
        # A decorator or a private name hides what the spider calls it.
        for name, method in inspect.getmembers(spider, inspect.ismethod):
            if method == function:
                return name
    raise Unrestorable(f"its {role} is not a method of the spider")


def _is_json(value: Any, depth: int = 0) -> bool:
    if isinstance(value, str):
        # The server refuses half of a surrogate pair, and the whole batch with it.
        return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)
    if value is None or type(value) in (bool, int):
        return True
    if type(value) is float:
        return math.isfinite(value)
    if depth == _MAX_DEPTH:
        return False
    if type(value) in (list, tuple):
        return all(_is_json(each, depth + 1) for each in value)
    return type(value) is dict and all(
        isinstance(name, str) and _is_json(name) and _is_json(each, depth + 1)
        for name, each in value.items()
    )


def _keeps_its_types(value: Any) -> bool:
    """Of a value that is JSON: a tuple comes back as a list, and an enum of text as plain text."""
    if isinstance(value, str):
        # Every link that Scrapy extracts has its text in lxml's subclass, which nobody relies on.
        return type(value) is str or type(value).__module__ == "lxml.etree"
    if isinstance(value, dict):
        return all(map(_keeps_its_types, [*value, *value.values()]))
    if isinstance(value, list):
        return all(map(_keeps_its_types, value))
    return not isinstance(value, tuple)


def _class_name(kind: type[Request]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _request_class(name: str) -> type[Request]:
    def family(kind: type[Request]) -> Iterator[type[Request]]:
        yield kind
        for child in kind.__subclasses__():
            yield from family(child)

    for kind in family(Request):
        if _class_name(kind) == name:
            return kind
    raise Unrestorable(f"this worker has not imported the class {name}")
