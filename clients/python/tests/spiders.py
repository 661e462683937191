"""The spiders and components that the tests' workers run."""

import asyncio
import os
import signal
from pathlib import Path
from urllib.parse import urlsplit

from scrapy import Request, signals
from scrapy.downloadermiddlewares.retry import get_retry_request
from scrapy.exceptions import CloseSpider, DontCloseSpider, DropItem, IgnoreRequest
from scrapy.http import JsonRequest
from scrapy.linkextractors import LinkExtractor
from scrapy.spiders import CrawlSpider, Rule
from scrapy.utils.request import fingerprint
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
            meta={"mine": {"n": [1, None]}, "unsafe": {1, 2}},
        )

    def detail(self, response, label):
        request = response.request
        yield {
            "class": type(request).__name__,
            "header": request.headers["X-Mine"].decode(),
            "label": label,
            "meta": {name: response.meta.get(name) for name in ("mine", "unsafe", "depth")},
        }


class NeedsUnsafeMeta(Follow):
    def parse(self, response):
        yield response.follow("/api", self.detail, meta={"unsafe": {1}})

    def detail(self, response):
        yield {"path": str(response.meta["unsafe"])}


class NeedsTuple(Follow):
    def parse(self, response):
        yield response.follow("/api", self.detail, cb_kwargs={"pair": ("a", 1)})

    def detail(self, response, pair):
        yield {"path": {pair: "/api"}[pair]}


class PassesUnsafeMetaOn(NeedsUnsafeMeta):
    def detail(self, response):
        yield response.follow("/next", self.last, meta=response.meta)

    def last(self, response):
        yield from super().detail(response)


class ToleratesLostMeta(Follow):
    def parse(self, response):
        yield from response.follow_all(css="a", callback=self.done, meta={"unsafe": {1}})

    def done(self, response):
        yield {"path": path_of(response)}


class LongLambda(Follow):
    def parse(self, response):
        yield from response.follow_all(css="a", callback=lambda _: None)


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


class ByLanguage:
    def fingerprint(self, request):
        return fingerprint(request, include_headers=["Accept-Language"])


class Drops:
    """A downloader middleware that drops a request after it was claimed."""

    def process_request(self, request):
        if path_of(request) == "/dropped-early":
            raise IgnoreRequest

    def process_response(self, request, response):
        if path_of(request) == "/dropped-late":
            raise IgnoreRequest
        return response


class SendsBack:
    """A downloader middleware that acts as a consent page, which returns to where one came from."""

    def process_response(self, request, response):
        if path_of(request) != "/consent":
            return response
        return response.replace(status=302, headers={"Location": request.meta["redirect_urls"][0]})


class FailingPipeline:
    def process_item(self, item):
        if item["path"] == "/broken":
            raise ConnectionError("the database is down")
        if item["path"] == "/unwanted":
            raise DropItem("on purpose")
        return item


class StuckPipeline:
    async def process_item(self, item):
        if item["path"] == "/stuck":
            await asyncio.to_thread(Path("stuck").touch)
            await asyncio.Event().wait()
        return item
