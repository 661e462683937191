"""The middlewares, pipelines and other components that the tests put in settings."""

import asyncio
from pathlib import Path
from urllib.parse import urlsplit

from scrapy.exceptions import CloseSpider, DropItem, IgnoreRequest
from scrapy.extensions.feedexport import BlockingFeedStorage
from scrapy.utils.request import fingerprint

from .spiders import path_of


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


class Bans:
    def process_response(self, request, response):
        if response.status == 404:
            raise CloseSpider("banned")
        return response


class SwallowsErrors:
    def process_spider_exception(self, response, exception):
        return []


class Remote(BlockingFeedStorage):
    """Uploads to a folder, if that exists."""

    def __init__(self, uri, *, feed_options=None):
        self.path = Path(urlsplit(uri).path)

    def _store_in_thread(self, file):
        file.seek(0)
        self.path.write_bytes(file.read())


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
