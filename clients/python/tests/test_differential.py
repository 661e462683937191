"""The same spiders with and without the add-on: first undisturbed, then under faults."""

import functools
import json
import random
import signal
import subprocess
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.feeds import feed_settings, read_feeds
from harness.processes import serving, wait_for

from .conftest import STOCK
from .random_site import SPIDERS, RandomSite

FAULTS = ["kill", "ctrl-c", "two ctrl-cs", "site outage", "service outage"]


def items_in(folder):
    """Whether a file was downloaded or found in place depends on the run."""
    items = read_feeds(folder)
    for file in (file for item in items for file in item.get("files", ())):
        del file["status"]
    return Counter(json.dumps(item, sort_keys=True) for item in items)


@pytest.fixture
def runner(crawl, enter, tmp_path):
    """Serves a site, and crawls it with stock Scrapy."""

    def prepare(spider, seed, pages):
        site = enter(serving(RandomSite(seed, pages)))

        def run(folder, feed, **settings):
            settings |= feed_settings(tmp_path / folder, feed) | {"ROBOTSTXT_OBEY": True}
            return crawl(f"tests.random_site.{spider}", [site.url + "/"], **settings)

        run("stock", "jsonl", **STOCK).wait()
        expected = items_in(tmp_path / "stock")
        assert len(expected) > pages / 2
        return site, run, expected

    return prepare


@pytest.mark.parametrize("spider", SPIDERS)
def test_the_fetches_and_the_items_are_those_of_stock_scrapy(runner, queue, spider, tmp_path):
    site, run, expected = runner(spider, f"{spider} {bool(queue)}", pages=60)
    stock_fetches, site.fetches = site.fetches, Counter()
    worker = run("ours", "jsonl", **queue)
    worker.wait()
    assert site.fetches == stock_fetches
    assert items_in(tmp_path / "ours") == expected
    assert "ERROR" not in worker.log
    assert "skip_dupefilter_once" not in worker.log


@pytest.mark.parametrize("spider", SPIDERS)
def test_no_item_is_lost_to_any_fault(runner, queue, spider, server, seen, tmp_path):
    seed = 2 * SPIDERS.index(spider) + bool(queue)
    rng, feed = random.Random(seed), ["jsonl", "gzip", "batches", "json", "jsonl"][seed % 5]
    site, run, expected = runner(spider, seed, pages=40 if spider == "Carries" else 120)
    settings = queue | {"CONCURRENT_REQUESTS": 4, "FIRSTSEEN_LEASE_SECONDS": 1.5}
    workers = []

    def is_stalled():
        if not (workers and workers[-1].running):
            assert len(workers) < 8, "the crawl ended before every fault had struck"
            workers.append(run("ours", feed, **settings))
        return site.reached.is_set()

    for fault in rng.sample(FAULTS, len(FAULTS)):
        site.stall_after(rng.randint(6, 14))
        wait_for(is_stalled, "the moment for a fault")
        strike(fault, workers[-1], site, server)
    if workers[-1].running:
        workers[-1].wait()
    site.failing = 0
    run("ours", feed, **settings).wait()
    assert not expected.keys() - items_in(tmp_path / "ours").keys()
    assert (seen.params()["unfinished"], seen.set_aside()) == (0, [])
    if spider != "Media":
        assert items_in(tmp_path / "ours").keys() <= expected.keys() | {'{"title": "/private "}'}


def strike(fault, worker, site, server):
    if fault == "kill":
        worker.kill()
    elif fault == "site outage":
        site.failing = 15
    elif fault == "service outage":
        server.kill()
        site.resume()
        site.stall_after(0)
        worker.wait_for_log("Pausing until firstseen is back")
        server.start()
    else:
        worker.process.send_signal(signal.SIGINT)
        worker.wait_for_log("Closing spider")
        if fault == "two ctrl-cs":
            worker.process.send_signal(signal.SIGINT)
            worker.wait_for_log("twice")
        site.resume()
        worker.process.wait(60)
    site.resume()


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_the_rust_book_and_the_nomicon(crawl, enter):
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    docs = Path(sysroot, "share/doc/rust/html")
    assert (docs / "nomicon").is_dir(), "run `rustup component add rust-docs`"
    handler = functools.partial(Quiet, directory=docs)
    site = enter(serving(ThreadingHTTPServer(("127.0.0.1", 0), handler)))
    urls = [
        f"http://127.0.0.1:{site.server_port}/{name}/index.html" for name in ("book", "nomicon")
    ]
    stock, ours = crawl("Books", urls, **STOCK), crawl("Books", urls)
    assert ours.wait()["downloader/request_count"] == stock.wait()["downloader/request_count"]
    assert sorted(ours.paths) == sorted(stock.paths)
    assert len(ours.paths) > 150
