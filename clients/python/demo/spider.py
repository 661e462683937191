"""An ordinary spider. The `ADDONS` setting is all that firstseen needs."""

import random
from typing import ClassVar

import scrapy


class DemoSpider(scrapy.Spider):
    name = "demo"
    custom_settings: ClassVar = {
        "ADDONS": {"firstseen.scrapy.Addon": 0},
        # Shorter than the usual 30 seconds, so that a takeover is soon seen.
        "FIRSTSEEN_LEASE_SECONDS": 10,
        "COOKIES_ENABLED": False,
        "LOGSTATS_INTERVAL": 10,
    }

    site = "http://127.0.0.1:8000"
    pages = 2000

    async def start(self):
        # With Scrapy's own scheduler a worker crawls what it finds, so each starts somewhere else.
        for number in random.sample(range(int(self.pages)), 10):
            yield scrapy.Request(f"{self.site}/page/{number}")

    def parse(self, response):
        yield {"url": response.url}
        yield from response.follow_all(css="a")
