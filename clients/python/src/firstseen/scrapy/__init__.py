"""The Scrapy add-on: ``ADDONS = {"firstseen.scrapy.Addon": 0}``."""

import traceback

from scrapy import Spider
from scrapy.dupefilters import BaseDupeFilter
from scrapy.exceptions import NotConfigured
from scrapy.settings import Settings
from scrapy.utils.misc import load_object

from ._middlewares import DownloaderMiddleware, SpiderMiddleware
from ._scheduler import Scheduler

__all__ = ["Addon", "DownloaderMiddleware", "NoDupeFilter", "Scheduler", "SpiderMiddleware"]

# These try a spider out. They must not mark pages as seen, nor take over a real crawl's pages.
_TRIAL_COMMANDS = {f"scrapy.commands.{name}" for name in ("check", "fetch", "parse", "shell")}


class Addon:
    """Puts firstseen in front of the project's scheduler, in place of its dupefilter."""

    def update_settings(self, settings: Settings) -> None:
        # Scrapy tells a component in no other way which command is running.
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if callers & _TRIAL_COMMANDS:
            raise NotConfigured
        if load_object(settings["SCHEDULER"]) is not Scheduler:
            settings.set("FIRSTSEEN_SCHEDULER", settings["SCHEDULER"], "addon")
        # These two only work as a pair, so neither may be overridden.
        settings.set("SCHEDULER", f"{__name__}.Scheduler", "cmdline")
        settings.set("DUPEFILTER_CLASS", f"{__name__}.NoDupeFilter", "cmdline")
        # One sees the errors that nobody handled, the other a callback's before anybody can.
        settings.setdefault_in_component_priority_dict(
            "DOWNLOADER_MIDDLEWARES", DownloaderMiddleware, 1
        )
        settings.setdefault_in_component_priority_dict("SPIDER_MIDDLEWARES", SpiderMiddleware, 9999)


class NoDupeFilter(BaseDupeFilter):
    """Lets every request into the wrapped scheduler, as each one has been claimed by then."""

    @classmethod
    def from_spider(cls, spider: Spider) -> "NoDupeFilter":
        """How scrapy-redis builds a dupefilter."""
        return cls()

    def clear(self) -> None:
        """What scrapy-redis calls to flush. One worker's start or end must not empty the set."""
