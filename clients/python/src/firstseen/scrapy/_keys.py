"""Which key stands for a request."""

import hashlib
import json
import re
import secrets

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.utils.request import RequestFingerprinter
from w3lib.url import canonicalize_url

# A `url` set keeps a fragment that starts with `!`, and Scrapy's canonical URLs have none.
_MARK = "#!firstseen:"

# Two URLs of this form that Scrapy tells apart are also two keys to the server. It would merge
# others with their like: a default port, a dot segment, an IP address that is spelled oddly.
_PLAIN_URL = re.compile(
    r"""
    (?: http(?!://[^/]*:80/) | https(?!://[^/]*:443/) ) ://
    (?: (?:[a-z0-9_-]+\.)* [a-z][a-z0-9_-]* | (?:(?:0|[1-9]\d*)\.){3} (?:0|[1-9]\d*) )
    (?: :[1-9]\d* )?
    (?: / (?!\.\.?(?:[/?]|$))
        (?: [\w.~!$&'()*+,;=:@|\[\]-] | %(?!2[DE]|3\d|[46][1-9A-F]|[57][0-9A]|5F|7E)[0-9A-F]{2} )*
    )+
    (?: \?.+ )?
    """,
    re.ASCII | re.VERBOSE,
)

# Scrapy reads `?sid=9f;topic=1` as one value and escapes it, so `drop_params` would drop the topic
# too. It leaves no `;` in a query, so restoring these merges no two of its URLs.
_ESCAPED_PARAMETER = re.compile(r"%3B([\w.-]+)%3D", re.ASCII)

# All that Scrapy's own fingerprint may depend on beside the method, the URL and the body.
_FINGERPRINTED_META = ("download_handler", "verbatim_url")


class Keys:
    """Makes keys in the way that ``FIRSTSEEN_KEYS`` asks for."""

    def __init__(self, crawler: Crawler) -> None:
        assert crawler.request_fingerprinter is not None
        self._fingerprint = crawler.request_fingerprinter.fingerprint
        # A project's own fingerprinter may give two URLs one fingerprint.
        is_stock = type(crawler.request_fingerprinter) is RequestFingerprinter
        usual = "url" if is_stock else "fingerprint"
        self.mode: str = crawler.settings.get("FIRSTSEEN_KEYS") or usual
        modes = {
            "url": self._url_key,
            "fingerprint": lambda request: self._fingerprint(request).hex(),
            "scrapy-redis": _scrapy_redis_key,
        }
        if self.mode not in modes:
            raise ValueError(f"FIRSTSEEN_KEYS is {self.mode!r}: use one of {', '.join(modes)}")
        self.of = modes[self.mode]
        # With `sort_query`, an operator can look a URL up without sorting its parameters.
        self.set_settings = (
            {"keys": "url", "sort_query": True} if self.mode == "url" else {"keys": "bytes"}
        )

    def as_spelled(self, request: Request, key: str) -> str | None:
        """The other key that the request may be stored under: 0.1.0 kept a URL's spelling."""
        url, _, fragment = request.url.partition("#")
        canonical, mark, content = key.partition(_MARK)
        if self.mode != "url" or content != _content(request) or _MARK in request.url:
            return None
        if not content and fragment.startswith(("/", "!")):
            url = request.url
        return None if url == canonical else url + mark + content

    def _url_key(self, request: Request) -> str:
        url, content = canonicalize_url(request.url), _content(request)
        if not _PLAIN_URL.fullmatch(url) or self._depends_on_meta(request):
            content = self._fingerprint(request).hex()
        elif "%3B" in url:
            page, mark, query = url.partition("?")
            url = page + mark + _ESCAPED_PARAMETER.sub(r";\1=", query)
        return url + _MARK + content if content else url

    def _depends_on_meta(self, request: Request) -> bool:
        if not any(request.meta.get(name) for name in _FINGERPRINTED_META):
            return False
        bare = Request(request.url, method=request.method, body=request.body)
        return self._fingerprint(request) != self._fingerprint(bare)


def start_key(key: str, url: str) -> str:
    """The key of one of ``start_urls``, which a link to the same page must not collide with."""
    return _derived(key, f"start:{digest(url.encode())}")


def temporary_key(key: str) -> str:
    """A key that nobody has claimed, which is removed when its request is done."""
    return _derived(key, f"once:{secrets.token_hex(12)}")


def is_start(key: str) -> bool:
    return f"{_MARK}start:" in key


def is_temporary(key: str) -> bool:
    return f"{_MARK}once:" in key


def short_key(key: str) -> str:
    """Stands in for a key that is past the server's limit."""
    return f"firstseen:sha256:{digest(key.encode())}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _derived(key: str, tag: str) -> str:
    """The tag makes it unique. The start of the URL lets an operator find it with its site."""
    return key.partition("#")[0][:200] + _MARK + tag


def _content(request: Request) -> str:
    if request.method == "GET" and not request.body:
        return ""
    return f"{request.method}:{digest(request.body)}"


def _scrapy_redis_key(request: Request) -> str:
    """What scrapy-redis 0.9 keeps in its set, which is not Scrapy's own fingerprint."""
    parts = {
        "body": request.body.hex(),
        "method": request.method,
        "url": canonicalize_url(request.url),
    }
    return hashlib.sha1(json.dumps(parts).encode(), usedforsecurity=False).hexdigest()
