"""Requests as JSON: exact, or refused."""

import json
import sys
from collections import OrderedDict
from dataclasses import dataclass
from datetime import date, datetime, timezone
from decimal import Decimal
from enum import Enum

import attrs
import pytest
from scrapy import Request, Spider
from scrapy.http import JsonRequest
from scrapy.loader import ItemLoader

from firstseen.scrapy._copies import copy_of, restore
from firstseen.scrapy._values import NoCopy

from .spiders import Product

URL = "http://127.0.0.1/a?b=2&a=1#top"


class Methods(Spider):
    name = "methods"

    def page(self, response):
        pass

    def _hidden(self, failure):
        pass

    _hidden.__name__ = "renamed_by_a_decorator"


SPIDER = Methods()


@pytest.mark.parametrize(
    "original",
    [
        Request(URL),
        Request(URL, SPIDER.page, errback=SPIDER._hidden, priority=-3, flags=["x"]),
        Request(URL, method="PUT", body=bytes(range(256)), headers={"A": [b"\xff", b"2"]}),
        Request(URL, cookies={"a": "b"}, cb_kwargs={"n": 2**70}, meta={"é": [1.5, None]}),
        Request("http://127.0.0.1/a b", meta={"verbatim_url": True}, dont_filter=True),
        JsonRequest(URL, data={"q": "é"}, encoding="latin-1"),
    ],
)
def test_a_request_comes_back_equal(original):
    restored = restore(json.loads(json.dumps(copy_of(original, SPIDER))), SPIDER)
    assert type(restored) is type(original)
    for name in original.attributes:
        assert getattr(restored, name) == getattr(original, name)


@dataclass(frozen=True, slots=True)
class Price:
    cents: int

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)


@attrs.define
class Offer:
    _price: Price
    tags: list = attrs.field(converter=lambda text: text.split())


class Colour(str, Enum):
    RED = "red"


@pytest.mark.parametrize(
    "value",
    [
        Product(path="/", carried=[Product(), Offer(Price(3), "a b")]),
        [(1, ("a",)), {1, 2}, frozenset([b"\xff"]), {1: 2, (3,): None}, float("inf"), -0.0],
        [Decimal("1.50"), date(2027, 1, 2), datetime(2027, 1, 2, 3, 4, 5, 6, timezone.utc)],
        {"$firstseen": ["tuple", 1]},
    ],
)
def test_data_comes_back_with_its_types(value):
    payload = copy_of(Request(URL, meta={"a": value}), SPIDER)
    restored = restore(json.loads(json.dumps(payload, allow_nan=False)), SPIDER).meta["a"]
    assert restored == value
    assert repr(restored) == repr(value)


def uncopyable():
    @dataclass
    class Local:
        pass

    circle, shared, marked, deep = [], Product(), Product(), []
    circle.append(circle)
    marked._note = 1
    for _ in range(20):
        deep = [deep]
    others = ["\ud800", object(), Colour.RED, OrderedDict(), ItemLoader(), Local()]
    return [circle, [shared, shared], marked, deep, *others]


@pytest.mark.parametrize("value", uncopyable(), ids=lambda value: type(value).__name__)
def test_data_that_would_come_back_changed_has_no_copy(value):
    with pytest.raises(NoCopy):
        copy_of(Request(URL, cb_kwargs={"a": value}), SPIDER)


def test_an_attribute_that_its_class_does_not_list_has_no_copy():
    class Rendered(Request):
        pass

    request = Rendered(URL)
    request.wait = 5
    with pytest.raises(NoCopy, match="wait"):
        copy_of(request, SPIDER)


@pytest.mark.parametrize(
    "name", [("this", "s"), ("os", "getcwd"), ("pathlib", "Path"), (__name__, "Colour")]
)
def test_a_payload_can_name_nothing_but_a_loaded_item_class(name):
    meta = {"a": {"$firstseen": ["item", *name, {}]}}
    with pytest.raises(NoCopy, match="no item class"):
        restore(copy_of(Request(URL), SPIDER) | {"meta": meta}, SPIDER)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "change",
    [
        {"class": "os.getcwd"},
        {"callback": "__class__"},
        {"callback": "gone"},
        {"spider": "another"},
        {"url": "no scheme"},
        {"headers": 3},
        {"meta": {"a": {"$firstseen": ["item", __name__, "Price", {"__class__": 1}]}}},
        {"meta": {"a": {"$firstseen": ["Decimal", "x"]}}},
        {"inexact": ["meta['loader']"]},
    ],
)
def test_a_payload_that_does_not_fit_this_spider_is_refused(change):
    with pytest.raises(NoCopy):
        restore(copy_of(Request(URL), SPIDER) | change, SPIDER)
