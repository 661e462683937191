"""Requests as JSON, and the keys that stand for them."""

import json
from enum import Enum

import pytest
from scrapy import FormRequest, Request, Spider
from scrapy_redis.dupefilter import RFPDupeFilter

from firstseen.scrapy._keys import _scrapy_redis_key, _url_key
from firstseen.scrapy._payload import Unrestorable, describe, restore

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
        FormRequest(URL, formdata={"q": "é"}, encoding="latin-1"),
    ],
)
def test_a_request_comes_back_equal(original):
    restored = restore(json.loads(json.dumps(describe(original, SPIDER))), SPIDER)
    assert restored.to_dict(spider=SPIDER) == original.to_dict(spider=SPIDER)
    assert "inexact" not in describe(original, SPIDER)


def test_meta_that_json_would_change_is_left_out_and_named():
    circle = []
    circle.append(circle)
    unsafe = {"a": b"x", "b": {1: 2}, "c": float("nan"), "d": circle, "e": "\ud800", "f": object()}
    payload = describe(Request(URL, meta=unsafe | {"kept": 1}), SPIDER)
    assert payload["meta"] == {"kept": 1}
    assert payload["inexact"] == [f"meta['{name}']" for name in unsafe]


def test_whatever_comes_back_changed_is_named():
    class Colour(str, Enum):
        RED = "red"

    class Rendered(Request):
        wait = 0

    request = Rendered(URL, meta={"a": [{"b": (1,)}], "c": Colour.RED}, cb_kwargs={"d": (1,)})
    request.wait = 5
    assert describe(request, SPIDER)["inexact"] == ["wait", "meta['a']", "meta['c']", "cb_kwargs"]


@pytest.mark.parametrize(
    "change",
    [
        {"class": "os.getcwd"},
        {"callback": "__class__"},
        {"callback": "gone"},
        {"spider": "another"},
        {"url": "no scheme"},
        {"headers": 3},
    ],
)
def test_a_payload_that_does_not_fit_this_spider_is_refused(change):
    with pytest.raises(Unrestorable):
        restore(describe(Request(URL), SPIDER) | change, SPIDER)


@pytest.mark.parametrize("sent", [Request(URL), Request(URL, method="POST", body=b"\xff")])
def test_scrapy_redis_keys_are_those_of_scrapy_redis(sent):
    assert _scrapy_redis_key(sent) == RFPDupeFilter(None, "").request_fingerprint(sent)


def test_a_link_cannot_pose_as_a_post():
    post = _url_key(Request(URL, method="POST"))
    assert _url_key(Request(post)) != post
