"""A seeded site with awkward URLs, and one spider of each kind for it.

What a page holds depends on its canonical URL alone, so a crawl's items do not depend on the order
in which it meets the spellings of a URL.
"""

import random
import threading
from collections import Counter
from dataclasses import dataclass, field
from html import escape
from typing import ClassVar
from urllib.parse import urlsplit

import scrapy
from scrapy.linkextractors import LinkExtractor
from scrapy.loader import ItemLoader
from scrapy.spiders import CrawlSpider, Rule, SitemapSpider
from w3lib.url import canonicalize_url

from demo.website import Website

# Within a row Scrapy sees one page. It tells the rows apart.
SPELLINGS = [
    ["/p/{}", "/p/{}#top", "/p/{}#!", "/p/{}#/cart", "/p/{}?", "/%70/{}"],
    ["/p/{}/"],
    ["/q/{}?a=1&b=2", "/q/{}?b=2&a=1", "/q/{}?&a=1&&&b=2&"],
    ["/q/{}?size=1&size=2", "/q/{}?size=2&size=1"],
    ["/q/{}?q=green+tea", "/q/{}?q=green%20tea", "/q/{}?q=green tea"],
    ["/q/{}?to=/cart", "/q/{}?to=%2Fcart", "/q/{}?to=%2fcart"],
    ["/q/{}?flag", "/q/{}?flag="],
    ["/é/{}", "/%C3%A9/{}", "/%c3%a9/{}"],
    ["/a,b/{}", "/a%2Cb/{}"],
    ["/a%2Fb/{}"],
    ["/a/b/{}"],
    ["/m/{};v=~"],
    ["/m/{};v=%7E"],
]


def canonical(url):
    parts = urlsplit(canonicalize_url(url))
    return parts.path + (f"?{parts.query}" if parts.query else "")


class RandomSite(Website):
    def __init__(self, seed, pages):
        super().__init__()
        self.seed = seed
        rng = random.Random(seed)
        self.pages = [[each.format(n // 3) for each in rng.choice(SPELLINGS)] for n in range(pages)]
        self.fetches = Counter()
        self.failing = 0
        """How many of the next requests get a 503."""
        self.reached = threading.Event()
        self._open = threading.Event()
        self.resume()

    def stall_after(self, requests):
        self.reached.clear()
        self._open.clear()
        self._allowed = requests

    def resume(self):
        self._allowed = float("inf")
        self._open.set()

    def respond(self, method, path, body):
        page = canonical(self.url + path)
        with self.lock:
            self.fetches[method, page, body] += 1
            self._allowed -= 1
            is_stalled = self._allowed < 0
        if is_stalled:
            self.reached.set()
            self._open.wait()
        with self.lock:
            self.failing -= 1
            if self.failing >= 0:
                return 503, {}, "down"
        return self._answer(page, body)

    def _answer(self, page, body):
        rng = random.Random(f"{self.seed} {page} {body}")
        kind, _, name = page[1:].partition("/")
        if page == "/robots.txt":
            return 200, {}, f"User-agent: *\nDisallow: /private\nSitemap: {self.url}/map/index"
        if page == "/map/index":
            return self._sitemap("sitemapindex", "sitemap", [f"/map/{n}" for n in range(3)])
        if kind == "map":
            links = [rng.choice(each) for each in self.pages[int(name) :: 3] * 2]
            return self._sitemap("urlset", "url", [*links, self._odd_link(rng), "/moved/1"])
        if kind == "moved":
            return rng.choice([301, 302, 307]), {"Location": self._ascii_link(rng)}, ""
        if kind == "search" and rng.random() < 0.5:
            return 303, {"Location": self._ascii_link(rng)}, ""
        if kind == "gone":
            return 404, {}, "gone"
        if kind == "file":
            return 200, {"Content-Type": "text/plain"}, f"the file {name}"
        links = [rng.choice(rng.choice(self.pages)) for _ in range(5)] + [self._odd_link(rng)]
        return (
            200,
            {"Content-Type": "text/html; charset=utf-8"},
            (
                f"<html><h1>{escape(page)} {body.decode()}</h1>"
                f'<img src="/file/{rng.randrange(len(self.pages) // 2)}.txt">'
                f'<form action="/search"><input value="{rng.randrange(len(self.pages) // 3)}">'
                + "".join(f'<a href="{escape(link)}">link</a>' for link in links)
            ),
        )

    def _ascii_link(self, rng):
        links = [each for page in self.pages for each in page if each.isascii() and " " not in each]
        return rng.choice([*links, "/", f"/moved/{rng.randrange(8)}"])

    def _odd_link(self, rng):
        return rng.choice(
            ["/", "/private", f"/moved/{rng.randrange(8)}", f"/gone/{rng.randrange(4)}"]
        )

    def _sitemap(self, outer, inner, links):
        entries = (f"<{inner}><loc>{escape(self.url + link)}</loc></{inner}>" for link in links)
        return 200, {"Content-Type": "text/xml"}, f"<{outer}>{''.join(entries)}</{outer}>"


def title(response):
    return response.css("h1::text").get()


class Links(scrapy.Spider):
    name = "site"

    def parse(self, response):
        yield {"title": title(response)}
        yield from response.follow_all(css="a")


class Rules(CrawlSpider):
    name = "site"
    rules = (Rule(LinkExtractor(), callback="page", follow=True),)

    def page(self, response):
        yield {"title": title(response)}


class Sitemaps(SitemapSpider):
    name = "site"

    def __init__(self, start_urls):
        super().__init__(sitemap_urls=[start_urls[0] + "robots.txt"])

    def parse(self, response):
        yield {"title": title(response)}


class Forms(Links):
    def parse(self, response):
        yield from super().parse(response)
        body = f"q={response.css('input::attr(value)').get()}"
        yield response.follow(response.css("form").attrib["action"], method="POST", body=body)


class Media(Links):
    custom_settings: ClassVar = {
        "ITEM_PIPELINES": {"scrapy.pipelines.files.FilesPipeline": 1},
        "FILES_STORE": "files",
    }

    def parse(self, response):
        yield {
            "title": title(response),
            "file_urls": [response.urljoin(response.css("img").attrib["src"])],
        }
        yield from response.follow_all(css="a")


class Product(scrapy.Item):
    title = scrapy.Field()
    stock = scrapy.Field()
    reviews = scrapy.Field()


@dataclass
class Review:
    title: str
    seen: list = field(default_factory=list)


class Carries(Links):
    """Finishes each page's item on further pages: through copies, and through what has none."""

    def parse(self, response):
        yield from response.follow_all(css="a")
        more = f"/more/{title(response).encode().hex()}"
        yield response.follow(more + "/a", self.copied, cb_kwargs={"item": Review(title(response))})
        loader = ItemLoader(Product(title=title(response)))
        yield response.follow(more + "/b", self.loaded, meta={"loader": loader})

    def copied(self, response, item):
        item.seen.append(title(response))
        yield item

    def loaded(self, response):
        loader = response.meta["loader"]
        loader.add_value("stock", title(response))

        def last(reply):
            loader.add_value("reviews", title(reply))
            yield loader.load_item()

        yield response.follow(response.url + "/c", last)


SPIDERS = ["Links", "Rules", "Sitemaps", "Forms", "Media", "Carries"]
