"""All that the add-on needs from inside Scrapy's engine, which offers no signal for it."""

from scrapy import Request
from scrapy.crawler import Crawler


class Engine:
    def __init__(self, crawler: Crawler) -> None:
        engine = crawler.engine
        assert engine is not None
        assert engine._slot is not None
        self._slot = engine._slot
        self._scraper = engine.scraper
        self._downloader = engine.downloader

    def holds(self, request: Request) -> bool:
        """True from the scheduler's handing it out until its callback's output is dealt with."""
        return request in self._slot.inprogress

    def works_on(self, request: Request) -> bool:
        """False of a held request only while what a downloader middleware returned is scheduled."""
        assert self._scraper.slot is not None
        return request in self._downloader.active or request in self._scraper.slot.active

    @property
    def scraping(self) -> bool:
        """Whether a callback may be part of the way through its links."""
        return self._scraper.slot is not None and bool(self._scraper.slot.active)

    @property
    def closing(self) -> bool:
        return self._slot.closing is not None

    def wake(self) -> None:
        """Makes the engine ask the scheduler now, not at its next heartbeat five seconds on."""
        if not self.closing:
            self._slot.nextcall.schedule()
