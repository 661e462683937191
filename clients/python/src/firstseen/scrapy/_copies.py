"""A request as JSON, so that another worker can make it again, exactly."""

import base64
import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias

from scrapy import Request, Spider

from ._values import NoCopy, class_name, decode, encode

Payload: TypeAlias = dict[str, Any]

_ENCODED_APART = {"url", "callback", "errback", "headers", "body"}
_DEFAULTS = {
    "method": "GET",
    "encoding": "utf-8",
    "priority": 0,
    "dont_filter": False,
    "cookies": {},
    "flags": [],
    "meta": {},
    "cb_kwargs": {},
    "parent_id": None,
}


def copy_of(request: Request, spider: Spider) -> Payload:
    """Leaves out defaults."""
    for name in getattr(request, "__dict__", ()):
        if name[0] != "_" and name not in request.attributes:
            raise NoCopy(f"its class does not list {name!r} in `attributes`")
    values = {"spider": spider.name, "url": request.url}
    for name in request.attributes:
        if name not in _ENCODED_APART:
            value = getattr(request, name)
            if name not in _DEFAULTS or value != _DEFAULTS[name]:
                values[name] = value
    payload: Payload = encode(values)
    if type(request) is not Request:
        payload["class"] = class_name(type(request))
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
    return payload


def stub(reason: str) -> Payload:
    """Tells an operator why there is no copy."""
    return {"unrestorable": reason}


def restore(payload: Payload, spider: Spider) -> Request:
    if not payload.keys() & {"url", "unrestorable"}:
        raise NoCopy("it was not claimed by this add-on")
    if "unrestorable" in payload:
        raise NoCopy(payload["unrestorable"])
    if payload.get("spider") != spider.name:
        raise NoCopy(f"it belongs to the spider {payload.get('spider')!r}")
    try:
        if payload.get("inexact") or payload.get("ticket", {}).get("inexact"):
            raise NoCopy("firstseen 0.1.0 stored only a part of it")
        kind = _request_class(payload.get("class", class_name(Request)))
        arguments = {name: decode(payload[name]) for name in kind.attributes if name in payload}
        for name in {"callback", "errback"} & arguments.keys():
            arguments[name] = getattr(spider, payload[name], None)
            if not inspect.ismethod(arguments[name]):
                raise NoCopy(f"the spider has no method {payload[name]!r}")
        arguments["headers"] = {
            name.encode("latin-1"): [value.encode("latin-1") for value in values]
            for name, values in payload.get("headers", {}).items()
        }
        if "body" in payload:
            arguments["body"] = base64.b64decode(payload["body"])
        return kind(**arguments)
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        raise NoCopy(f"its payload does not make a request: {error!r}") from error


def _method_name(function: Any, spider: Spider, role: str) -> str:
    if inspect.ismethod(function):
        if getattr(spider, function.__name__, None) == function:
            return function.__name__
        # A decorator or a private name hides what the spider calls it.
        for name, method in inspect.getmembers(spider, inspect.ismethod):
            if method == function:
                return name
    raise NoCopy(f"its {role} is not a method of the spider")


def _request_class(name: str) -> type[Request]:
    def family(kind: type[Request]) -> Iterator[type[Request]]:
        yield kind
        for child in kind.__subclasses__():
            yield from family(child)

    for kind in family(Request):
        if class_name(kind) == name:
            return kind
    raise NoCopy(f"this worker has not imported the class {name}")
