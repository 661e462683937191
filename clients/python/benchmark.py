"""Crawls one generated site with stock scrapy-redis and with firstseen, two workers each.

Run it in the environment that `check` makes, with FIRSTSEEN_BIN naming a release build.
"""

import argparse
import itertools
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path

from demo.website import Website
from harness.feeds import feed_settings, read_feeds
from harness.processes import Firstseen, Redis, Worker, scrapy_redis_settings, serving, wait_for
from harness.proxy import Proxy

PAGES, LINKS = 234, 76
OUTAGE_SECONDS = 10
SETUPS = ["scrapy-redis", "firstseen+scrapy-redis", "firstseen"]


class GatedSite(Website):
    def __init__(self, delay):
        super().__init__(pages=PAGES, links=LINKS, delay=delay)
        self.opened = threading.Event()
        self.is_down = False

    def respond(self, *request):
        self.opened.wait()
        answer = super().respond(*request)
        return (503, {}, "down") if self.is_down else answer


def crawl(setup, *, latency=0.0, page_delay=0.0, fault=None):
    with ExitStack() as stack:
        enter = stack.enter_context
        folder = Path(enter(tempfile.TemporaryDirectory()))
        site = enter(serving(GatedSite(page_delay)))
        settings, proxies = {}, {}
        if "scrapy-redis" in setup:
            redis = enter(Redis(folder / "redis"))
            proxy = proxies["redis"] = enter(serving(Proxy(redis.port, latency)))
            settings |= scrapy_redis_settings(f"redis://127.0.0.1:{proxy.port}")
        if "firstseen" in setup:
            service = enter(Firstseen(folder / "firstseen"))
            proxy = proxies["firstseen"] = enter(serving(Proxy(service.port, latency)))
            settings |= {"ADDONS": {"firstseen.scrapy.Addon": 0}, "FIRSTSEEN_SERVER": proxy.url}
            if fault == "kill":
                settings["FIRSTSEEN_LEASE_SECONDS"] = 3
        workers = []

        def start_worker(path):
            home = folder / f"worker-{len(workers)}"
            options = settings | feed_settings(folder / "feeds" / home.name, "jsonl")
            worker = Worker(home, "harness.crawl.Follow", options, start_urls=[site.url + path])
            workers.append(enter(worker))
            return worker

        # A stock worker closes when it finds the queue empty, so each waits on a page of its own.
        for path in ("/page/0", f"/page/{PAGES // 2}"):
            start_worker(path)
            wait_for(lambda path=path: site.visits[path], "a worker's first request")
        start = datetime.now(timezone.utc)
        site.opened.set()
        if fault:
            wait_for(lambda: len(workers[0].paths) >= PAGES // 6, "a sixth of the pages")
            if fault == "kill":
                workers[0].kill()
            else:
                site.is_down = True
                time.sleep(OUTAGE_SECONDS)
                site.is_down = False
        stats = [worker.wait() for worker in workers[1 if fault == "kill" else 0 :]]
        if fault:
            start_worker("/page/0").wait()
        feeds = (folder / "feeds").iterdir()
        items = Counter(item["path"] for feed in feeds for item in read_feeds(feed))
        if fault:
            return {"items lost": PAGES - len(items), "items repeated": items.total() - len(items)}
        end = max(datetime.fromisoformat(each["finish_time"]) for each in stats)
        return {
            "items": items.total(),
            "seconds": round((end - start).total_seconds(), 1),
            "dedup calls": sum(
                proxy.count(b"SADD") + proxy.count(b'"payloads"') for proxy in proxies.values()
            ),
        } | {f"round trips to {name}": len(proxy.requests) for name, proxy in proxies.items()}


MEASURES = {
    "plain": {},
    "latency": {"latency": 0.002},
    "kill": {"page_delay": 0.1, "fault": "kill"},
    "outage": {"page_delay": 0.1, "fault": "outage"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    for measure, setup, _ in itertools.product(options.measure, options.setup, range(options.runs)):
        print(f"{measure:8}{setup:24}{crawl(setup, **MEASURES[measure])}", flush=True)
