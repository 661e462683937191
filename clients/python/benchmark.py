"""Crawls one generated site with stock scrapy-redis and with firstseen, two workers each.

Run it in the environment that `check` makes, with FIRSTSEEN_BIN naming a release build.
"""

import argparse
import itertools
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack
from datetime import datetime, timezone
from pathlib import Path

from demo.website import Website
from harness.processes import Firstseen, Redis, Worker, scrapy_redis_settings, serving, wait_for
from harness.proxy import Proxy

PAGES, LINKS = 234, 76
SETUPS = ["scrapy-redis", "firstseen+scrapy-redis", "firstseen"]


class GatedSite(Website):
    def __init__(self, delay):
        super().__init__(pages=PAGES, links=LINKS, delay=delay)
        self.opened = threading.Event()

    def respond(self, *request):
        self.opened.wait()
        return super().respond(*request)


def crawl(setup, *, latency=0.0, page_delay=0.0, kill=False):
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
            if kill:
                settings["FIRSTSEEN_LEASE_SECONDS"] = 3
        # A stock worker closes when it finds the queue empty, so each waits on a page of its own.
        workers = []
        for path in ("/page/0", f"/page/{PAGES // 2}"):
            home, urls = folder / f"worker-{len(workers)}", [site.url + path]
            workers.append(enter(Worker(home, "harness.crawl.Follow", settings, start_urls=urls)))
            wait_for(lambda path=path: site.visits[path], "a worker's first request")
        start = datetime.now(timezone.utc)
        site.opened.set()
        if kill:
            wait_for(lambda: len(workers[0].paths) >= PAGES // 6, "a sixth of the pages")
            workers[0].kill()
        stats = [worker.wait() for worker in workers[1 if kill else 0 :]]
        scraped = Counter(path for worker in workers for path in worker.paths)
        if kill:
            return {
                "lost": PAGES - len(scraped),
                "scraped twice": sum(count > 1 for count in scraped.values()),
            }
        end = max(datetime.fromisoformat(each["finish_time"]) for each in stats)
        return {
            "pages": [len(worker.paths) for worker in workers],
            "seconds": round((end - start).total_seconds(), 1),
            "dedup calls": sum(
                proxy.count(b"SADD") + proxy.count(b"/check-and-add") for proxy in proxies.values()
            ),
        } | {f"round trips to {name}": len(proxy.requests) for name, proxy in proxies.items()}


MEASURES = {
    "plain": {},
    "latency": {"latency": 0.002},
    "kill": {"page_delay": 0.1, "kill": True},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--setup", nargs="+", choices=SETUPS, default=SETUPS)
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    for measure, setup, _ in itertools.product(options.measure, options.setup, range(options.runs)):
        print(f"{measure:8}{setup:24}{crawl(setup, **MEASURES[measure])}", flush=True)
