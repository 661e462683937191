"""The spiders that the tests' workers run."""

import asyncio
import os
import signal
from urllib.parse import urlsplit

from scrapy import Field, Item, Request, signals
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import CloseSpider, DontCloseSpider
from scrapy.http import JsonRequest
from scrapy.linkextractors import LinkExtractor
from scrapy.loader import ItemLoader
from scrapy.spiders import CrawlSpider, Rule, SitemapSpider
from scrapy_redis.spiders import RedisSpider

from harness.crawl import Follow


def path_of(message):
    return urlsplit(message.url).path


class CopiesMeta(Follow):
    def parse(self, response):
        yield {"path": path_of(response)}
        yield from response.follow_all(css="a", meta=response.meta)


class Raises(Follow):
    def parse(self, response):
        yield from super().parse(response)
        raise RuntimeError("after the links")


class Errback(Follow):
    def parse(self, response):
        yield {"path": path_of(response)}
        yield from response.follow_all(css="a", errback=self.fall_back)

    def fall_back(self, failure):
        yield {"path": f"failed {path_of(failure.request)}"}
        yield Request(self.start_urls[0] + "fallback")


class RetriesInErrback(Errback):
    def fall_back(self, failure):
        yield failure.request.replace(dont_filter=True)


class Unfiltered(Follow):
    """Asks twice for each link of the start page."""

    def parse(self, response):
        yield {"path": path_of(response)}
        if path_of(response) == "/":
            for _ in range(2):
                yield from response.follow_all(css="a", dont_filter=True)


class LogsIn(Follow):
    async def start(self):
        yield Request(self.start_urls[0], dont_filter=True)


class Posts(Follow):
    def parse(self, response):
        for body in ("a", "b", "a", ""):
            yield response.follow("/form", self.done, method="POST", body=body)
        for link in ("/form", "/form#top", "/q?b=2&a=%7e", "/q?a=~&b=2"):
            yield response.follow(link, self.done)

    def done(self, response):
        pass


class Detailed(Follow):
    def parse(self, response):
        yield JsonRequest(
            response.urljoin("/api?b=2&a=1"),
            data={"q": "é"},
            headers={"X-Mine": "yes"},
            callback=self.detail,
            cb_kwargs={"label": "kept"},
            meta={"mine": {"n": [1, None]}, "pair": ("a", {1})},
        )

    def detail(self, response, label):
        request = response.request
        yield {
            "class": type(request).__name__,
            "header": request.headers["X-Mine"].decode(),
            "label": label,
            "meta": repr([response.meta[name] for name in ("mine", "pair", "depth")]),
        }


class AsksAgain(Follow):
    """Asks for its page again with the same `meta`, and yields a link only after that has ended."""

    stall = False

    async def start(self):
        yield Request(self.start_urls[0], errback=self.failed)

    def parse(self, response):
        return self.ask_again(response.request)

    def failed(self, failure):
        return self.ask_again(failure.request)

    async def ask_again(self, request):
        yield request.replace(callback=self.done, errback=self.done, dont_filter=True)
        if self.stall:
            # Whatever is acknowledged by the time of this stat has reached the service.
            while not self.crawler.stats.get_value("firstseen/acked"):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            os.kill(os.getpid(), signal.SIGKILL)
        yield Request(self.child, self.done)

    def done(self, _):
        pass


class RetriesItself(Follow):
    handle_httpstatus_list = (418,)

    def parse(self, response):
        if response.status == 418:
            yield get_retry_request(response.request, spider=self)
        else:
            yield from super().parse(response)


class SchedulesWhenIdle(Follow):
    """Schedules the same requests whenever it is idle, and stays open for `visits` items."""

    visits = 0

    @classmethod
    def from_crawler(cls, crawler, **arguments):
        spider = super().from_crawler(crawler, **arguments)
        crawler.signals.connect(spider.idle, signals.spider_idle)
        return spider

    def idle(self):
        for path in ("", "last", "last"):
            self.crawler.engine.crawl(Request(self.start_urls[0] + path))
        if self.crawler.stats.get_value("item_scraped_count", 0) < self.visits:
            raise DontCloseSpider


class Awkward(Follow):
    """Yields requests that do not fit in a payload, and one that does not fit in a key."""

    def parse(self, response):
        yield response.follow("/lambda", lambda reply: self.done(reply))
        for _ in range(2):
            yield response.follow("/large", self.done, meta={"large": "x" * 100_000})
            yield response.follow("/long?" + "x" * 20_000, self.done)

    def done(self, response):
        yield {"path": path_of(response)}


class Closes(Follow):
    def parse(self, response):
        if path_of(response) == "/banned":
            raise CloseSpider("banned")
        yield from super().parse(response)


class ClosesInErrback(Follow):
    def parse(self, response):
        yield {"path": path_of(response)}
        yield from response.follow_all(css="a", errback=self.give_up)

    def give_up(self, failure):
        raise CloseSpider("banned")
        yield


class AsksForStartAgain(Follow):
    def parse(self, response):
        yield Request(response.url, self.again)

    def again(self, response):
        yield {"path": path_of(response)}


class PostsLogin(AsksForStartAgain):
    def parse(self, response):
        yield response.follow("/session", self.again, method="POST", body="user=me")


class TwoHandlers(AsksForStartAgain):
    def parse(self, response):
        for meta in ({}, {"download_handler": "http"}, {"download_handler": "https"}):
            yield response.follow("/a", self.again, meta=meta)


class FiltersStart(Follow):
    async def start(self):
        for url in self.start_urls:
            yield Request(url)


class FiltersStartAndCloses(FiltersStart, Closes):
    pass


class Versions(Follow):
    """A link's fragment is its version."""

    def parse(self, response):
        yield {"path": path_of(response)}
        for link in response.css("a::attr(href)").getall():
            yield response.follow(link, meta={"firstseen_version": link.partition("#")[2]})


class Sitemaps(SitemapSpider):
    name = "site"
    parse = Follow.parse

    def __init__(self, start_urls):
        super().__init__(sitemap_urls=start_urls)


class Product(Item):
    path = Field()
    carried = Field()


class CarriesItem(Follow):
    def parse(self, response):
        for link in response.css("a::attr(href)").getall():
            yield response.follow(link, self.detail, **self.carry(link))

    def carry(self, link):
        return {"meta": {"item": Product(carried=link)}}

    def detail(self, response, item=None):
        item = item or response.meta.get("item")
        item["path"] = path_of(response)
        yield item


class PassesItem(CarriesItem):
    def carry(self, link):
        return {"cb_kwargs": {"item": Product(carried=link)}}


class CarriesLoader(CarriesItem):
    def carry(self, link):
        loader = ItemLoader(Product())
        loader.add_value("carried", link)
        return {"meta": {"loader": loader}}

    def detail(self, response):
        (carried,) = response.meta["loader"].get_collected_values("carried")
        yield Product(path=path_of(response), carried=carried)


class Lambdas(Follow):
    """No request of it has a copy. Each item has the paths that led to it."""

    async def start(self):
        yield Request(self.start_urls[0], lambda reply: self.visit(reply, ""), dont_filter=True)

    def visit(self, response, trail):
        trail += path_of(response)
        yield {"path": trail}
        yield from response.follow_all(css="a", callback=lambda reply: self.visit(reply, trail))


class SameUrlTwice(Follow):
    def parse(self, response):
        for name in ("one", "two"):
            yield response.follow("/api", lambda _, name=name: {"path": name}, dont_filter=True)


class ReusesDict(Follow):
    async def parse(self, response):
        data = {}
        for data["path"] in ("/a", "/b"):
            yield response.follow(data["path"], self.done, cb_kwargs={"data": data})
            await asyncio.sleep(0.05)

    def done(self, response, data):
        yield data


class Session(Follow):
    """Logs in with two requests. Each item says whether that had been done."""

    is_logged_in = False

    async def start(self):
        yield Request(self.start_urls[0] + "login", self.form, dont_filter=True)

    def form(self, response):
        yield response.follow("/session", self.enter, method="POST", dont_filter=True)

    def enter(self, response):
        self.is_logged_in = True
        yield response.follow("/")

    def parse(self, response):
        yield {"path": path_of(response), "is_logged_in": self.is_logged_in}
        yield from response.follow_all(css="a")


class UnfilteredPager(Follow):
    def parse(self, response):
        yield {"path": path_of(response)}
        yield from response.follow_all(css="a", dont_filter=True)


class ItemOrDetour(Follow):
    def parse(self, response):
        if not response.css("a[href='/detour']"):
            yield {"path": path_of(response)}
        yield from response.follow_all(css="a", dont_filter=True)


class Files(Follow):
    def parse(self, response):
        yield {"path": path_of(response), "file_urls": [response.urljoin("file.txt")]}
        yield from response.follow_all(css="a")


class Unexportable(Follow):
    def parse(self, response):
        yield {"path": path_of(response), "odd": object() if path_of(response) == "/odd" else 1}
        yield from response.follow_all(css="a")


class Dies(Follow):
    def parse(self, response):
        if path_of(response) == "/poison":
            os.kill(os.getpid(), signal.SIGKILL)
        yield from super().parse(response)


class Rules(CrawlSpider):
    name = "site"
    rules = (Rule(LinkExtractor(), callback="parse_page", follow=True),)

    def parse_page(self, response):
        yield {"path": path_of(response)}


class Books(CrawlSpider):
    name = "site"
    allowed_domains = ("127.0.0.1",)
    rules = (Rule(LinkExtractor(allow=r":\d+/(book|nomicon)/"), "parse_page", follow=True),)
    parse_page = Rules.parse_page


class FedByRedis(RedisSpider):
    name = "site"
    parse = Follow.parse


class PopsAtStart(FedByRedis):
    async def start(self):
        for request in self.next_requests():
            yield request


class Languages(Follow):
    def parse(self, response):
        if path_of(response) == "/":
            for language in ("en", "fr", "en"):
                yield response.follow("/text", headers={"Accept-Language": language})
