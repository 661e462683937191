"""Which key stands for a request."""

import hashlib
import json
import posixpath
import secrets
from urllib.parse import unquote, urlsplit

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.utils.request import RequestFingerprinter
from w3lib.url import canonicalize_url

# A `url` set keeps a fragment that starts with `!` under any settings.
_MARK = "#!firstseen:"


class Keys:
    """Makes keys in the way that ``FIRSTSEEN_KEYS`` asks for."""

    def __init__(self, crawler: Crawler) -> None:
        fingerprinter = crawler.request_fingerprinter
        assert fingerprinter is not None
        # A project's own fingerprinter may tell apart requests that have one URL.
        usual = "url" if type(fingerprinter) is RequestFingerprinter else "fingerprint"
        self.mode: str = crawler.settings.get("FIRSTSEEN_KEYS") or usual
        modes = {
            "url": _url_key,
            "fingerprint": lambda request: fingerprinter.fingerprint(request).hex(),
            "scrapy-redis": _scrapy_redis_key,
        }
        if self.mode not in modes:
            raise ValueError(f"FIRSTSEEN_KEYS is {self.mode!r}: use one of {', '.join(modes)}")
        self.of = modes[self.mode]
        # Scrapy's own fingerprints ignore the order of query parameters too.
        self.set_settings = (
            {"keys": "url", "sort_query": True} if self.mode == "url" else {"keys": "bytes"}
        )

    def may_be_equal(self, one: str, other: str) -> bool:
        """False only if the set's URL rules cannot make these two different strings one key."""
        return self.mode == "url" and _page(one) == _page(other)


def single_use(key: str) -> str:
    """A key that nobody has claimed, to track a request that must not be filtered."""
    return f"{key.partition('#')[0]}{_MARK}once:{secrets.token_hex(12)}"


def shortened(key: str) -> str:
    """Stands in for a key that is past the server's limit."""
    return f"firstseen:sha256:{_digest(key.encode())}"


def _url_key(request: Request) -> str:
    url = request.url
    verbatim = request.meta.get("verbatim_url") or _MARK in url
    if request.method == "GET" and not request.body and not verbatim:
        return url
    content = _digest(request.body) + (_digest(url.encode()) if verbatim else "")
    return f"{url.partition('#')[0]}{_MARK}{request.method}:{content}"


def _scrapy_redis_key(request: Request) -> str:
    """What scrapy-redis 0.9 keeps in its set, which is not Scrapy's own fingerprint."""
    parts = {
        "body": request.body.hex(),
        "method": request.method,
        "url": canonicalize_url(request.url),
    }
    return hashlib.sha1(json.dumps(parts).encode(), usedforsecurity=False).hexdigest()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _page(key: str) -> tuple[object, ...]:
    parts = urlsplit(key)
    path = unquote(parts.path).replace("\\", "/") or "/"
    folder = path.endswith(("/", "/.", "/.."))
    return parts.scheme, parts.hostname, posixpath.normpath(path), folder, key.partition(_MARK)[2]
