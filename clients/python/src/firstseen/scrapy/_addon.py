"""Puts the add-on's components into a project's settings."""

import traceback

from scrapy import Spider
from scrapy.dupefilters import BaseDupeFilter
from scrapy.exceptions import NotConfigured
from scrapy.settings import Settings
from scrapy.utils.misc import load_object
from scrapy.utils.python import global_object_name

from ._middleware import SpiderMiddleware
from ._scheduler import Scheduler

# These try a spider out. They must not mark pages as seen, nor take over a real crawl's pages.
_TRIAL_COMMANDS = {f"scrapy.commands.{name}" for name in ("check", "fetch", "parse", "shell")}

# These filter by fingerprint and by nothing else, so replacing them changes no request's fate.
_REPLACEABLE = {
    "scrapy.dupefilters.DiskDupeFilter",
    "scrapy.dupefilters.RFPDupeFilter",
    "scrapy_redis.dupefilter.RFPDupeFilter",
}


class Addon:
    """Puts firstseen in front of the project's scheduler, in place of its dupefilter."""

    def update_settings(self, settings: Settings) -> None:
        # Scrapy tells a component in no other way which command is running.
        callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if callers & _TRIAL_COMMANDS:
            raise NotConfigured
        if load_object(settings["SCHEDULER"]) is Scheduler:
            return
        dupefilter = global_object_name(load_object(settings["DUPEFILTER_CLASS"]))
        if dupefilter not in _REPLACEABLE:
            raise ValueError(
                f"DUPEFILTER_CLASS is {dupefilter}, whose rules firstseen would ignore. Remove "
                "that setting. To say which requests are the same, set "
                "REQUEST_FINGERPRINTER_CLASS; to exempt a request, give it dont_filter=True"
            )
        settings.set("FIRSTSEEN_SCHEDULER", settings["SCHEDULER"], "addon")
        # These two only work as a pair, so neither may be overridden.
        settings.set("SCHEDULER", global_object_name(Scheduler), "cmdline")
        settings.set("DUPEFILTER_CLASS", global_object_name(NoDupeFilter), "cmdline")
        settings.setdefault_in_component_priority_dict("SPIDER_MIDDLEWARES", SpiderMiddleware, 9999)


class NoDupeFilter(BaseDupeFilter):
    """Lets every request into the wrapped scheduler, as each one has been claimed by then."""

    @classmethod
    def from_spider(cls, spider: Spider) -> "NoDupeFilter":
        """How scrapy-redis builds a dupefilter."""
        return cls()

    def clear(self) -> None:
        """What scrapy-redis calls to flush. One worker's start or end must not empty the set."""
