"""One Scrapy worker, which writes its items and stats into the working folder."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import scrapy
from itemadapter import ItemAdapter
from scrapy.crawler import AsyncCrawlerProcess
from scrapy.utils.misc import load_object


class Follow(scrapy.Spider):
    """Follows every link, and yields each page's path."""

    name = "site"

    def parse(self, response):
        yield {"path": urlsplit(response.url).path}
        yield from response.follow_all(css="a")


class WriteItems:
    def process_item(self, item):
        with open("items", "a") as items:
            items.write(json.dumps(ItemAdapter(item).asdict(), default=repr) + "\n")
        return item


SETTINGS = {
    # The cookie middleware would try to download a list of public suffixes.
    "COOKIES_ENABLED": False,
    "ITEM_PIPELINES": {WriteItems: 900},
    "LOG_LEVEL": "INFO",
    "REMOTE_CONTROL_ENABLED": False,
    "TELNETCONSOLE_ENABLED": False,
}


def crawl(spider, settings, arguments):
    pipelines = SETTINGS["ITEM_PIPELINES"] | settings.get("ITEM_PIPELINES", {})
    process = AsyncCrawlerProcess(SETTINGS | settings | {"ITEM_PIPELINES": pipelines})
    crawler = process.create_crawler(load_object(spider))
    process.crawl(crawler, **arguments)
    process.start()
    Path("stats").write_text(json.dumps(crawler.stats.get_stats(), default=str))
