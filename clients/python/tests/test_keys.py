"""Two requests have one key in the server exactly when they have one fingerprint."""

import random
from contextlib import suppress
from types import SimpleNamespace

import pytest
from scrapy import Request
from scrapy.settings import Settings
from scrapy.utils.request import RequestFingerprinter, fingerprint
from scrapy_redis.dupefilter import RFPDupeFilter

from firstseen.scrapy._keys import Keys

HOSTS = ["a.test", "A.test", "a.test:80", "a.test:080", "a.test:", "a.test.", "u@a.test", "@a.test"]
HOSTS += ["127.0.0.1", "127.1", "0x7f.0.0.1", "127.0.0.01", "[::1]", "[0::1]", "é.test", "%61.test"]
PIECES = [
    *"/./;?&=#!+ '|^\\`a~é%",
    "..",
    "%2e",
    "%2F",
    "%2f",
    "%25",
    "%7E",
    "%61",
    "%20",
    "%3B",
    "%5C",
]
META = [{}, {}, {}, {"verbatim_url": True}, {"download_handler": "http"}, {"download_handler": "b"}]


def keys_for(mode):
    settings = Settings({"FIRSTSEEN_KEYS": mode})
    return Keys(SimpleNamespace(settings=settings, request_fingerprinter=RequestFingerprinter()))


def requests(rng):
    for _ in range(20_000):
        host = rng.choice(HOSTS) if rng.random() < 0.3 else HOSTS[0]
        url = f"http://{host}/" + "".join(rng.choices(PIECES, k=rng.randrange(4)))
        method, body = rng.choice([("GET", "")] * 6 + [("POST", ""), ("POST", "a"), ("GET", "a")])
        with suppress(ValueError):
            yield Request(url, method=method, body=body, meta=rng.choice(META))


def test_the_server_tells_apart_what_scrapy_does(seen):
    keys, sent = keys_for("url"), list(requests(random.Random(13)))
    seen.put_set(**keys.set_settings)
    fingerprints = set()
    versions = [fingerprint(request).hex() for request in sent]
    claims = seen.check_and_add(map(keys.of, sent), versions=versions)
    assert not any(claims.changed)
    for request, new in zip(sent, claims, strict=True):
        assert new == (fingerprint(request) not in fingerprints), (request, request.meta)
        fingerprints.add(fingerprint(request))
    assert 3000 < len(fingerprints) < len(sent) / 2
    spelled = {keys.as_spelled(each, keys.of(each)): fingerprint(each).hex() for each in sent}
    del spelled[None]
    for (key, version), entry in zip(spelled.items(), seen.lookup(spelled), strict=True):
        assert entry is None or entry["version"] == version, key


@pytest.mark.parametrize(
    "url", ["https://shop.example/a%20b/%C3%A9?a=1&b=x+y", "http://127.0.0.1:8000/a;b/.c/"]
)
def test_an_ordinary_url_is_its_own_key(url):
    assert keys_for("url").of(Request(url)) == url


def test_a_link_cannot_pose_as_a_post():
    keys = keys_for("url")
    post = keys.of(Request("http://a.test/", method="POST"))
    link = Request(post)
    assert post not in (keys.of(link), keys.as_spelled(link, keys.of(link)))


@pytest.mark.parametrize("options", [{}, {"method": "POST", "body": b"\xff"}])
def test_scrapy_redis_keys_are_those_of_scrapy_redis(options):
    sent = Request("http://a.test/?b=2&a=1#top", **options)
    assert keys_for("scrapy-redis").of(sent) == RFPDupeFilter(None, "").request_fingerprint(sent)


def test_a_dropped_parameter_spares_what_follows_its_semicolon(seen):
    keys = keys_for("url")
    seen.put_set(**keys.set_settings, drop_params=["sid"])
    queries = ["sid=9f;topic=1", "sid=9f;topic=2", "sid=00;topic=2"]
    sent = [keys.of(Request(f"http://a.test/?{query}")) for query in queries]
    assert list(seen.check_and_add(sent)) == [True, True, False]
