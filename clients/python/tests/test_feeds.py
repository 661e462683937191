"""A page is not done until its items are safe in every feed."""

from collections import Counter

import pytest
import scrapy

from harness.feeds import feed_settings, read_feeds
from harness.processes import wait_for

from .conftest import SHORT, assert_nothing_left, killed_at

REMOTE = {"FEED_STORAGES": {"remote": "tests.components.Remote"}}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def exported(folder):
    return Counter(item["path"] for item in read_feeds(folder))


@pytest.mark.parametrize(
    ("kind", "server"),
    [("jsonl", "folder"), ("gzip", "folder"), ("gzip", "shared store")],
    indirect=["server"],
)
def test_the_survivor_exports_a_killed_workers_items(site, crawl, queue, seen, out, kind):
    site.generate(pages=200, links=10, delay=0.02)
    options = SHORT | queue | feed_settings(out, kind)
    gates = [site.hold(path) for path in ("/page/0", "/page/100")]
    victim, survivor = [crawl(start=[path], **options) for path in ("/page/0", "/page/100")]
    site.hold("/page/1")
    site.await_visit("/page/0", "/page/100")
    for gate in gates:
        gate.set()
    wait_for(lambda: len(victim.paths) >= 20 and site.visits["/page/1"], "the middle of the crawl")
    victim.kill()
    site.gates["/page/1"].set()
    survivor.wait()
    assert exported(out).keys() == set(site.paths)
    assert_nothing_left(seen)


@pytest.mark.parametrize("kind", ["gzip", "batches"])
def test_workers_that_wait_for_their_feeds_all_finish(site, crawl, queue, seen, out, kind):
    site.generate(pages=90, links=5, delay=0.02)
    starts = ["/page/0", "/page/30", "/page/60"]
    gates = [site.hold(path) for path in starts]
    options = {"FIRSTSEEN_IDLE_SECONDS": 3} | queue | feed_settings(out, kind)
    workers = [crawl(start=[path], **options) for path in starts]
    site.await_visit(*starts)
    for gate in gates:
        gate.set()
    for worker in workers:
        worker.wait()
    assert exported(out) == Counter(site.paths + starts)
    assert_nothing_left(seen)


@pytest.mark.parametrize("kind", ["csv", "json", "batches", "remote"])
def test_what_a_kill_takes_from_a_feed_is_scraped_again(site, crawl, seen, out, kind):
    for number in range(20):
        site.page(f"/{number}", f"/{number + 1}")
    site.hold("/20")
    out.mkdir()
    remote = REMOTE | {"FEEDS": {f"remote://{out}/%(batch_time)s.jsonl": {"format": "jsonlines"}}}
    options = SHORT | {"start": ["/0"]} | (remote if kind == "remote" else feed_settings(out, kind))
    victim = crawl(**options)
    site.await_visit("/20")
    # Before 2.18, Scrapy stores no batch until the end.
    batched = 7 if scrapy.version_info >= (2, 18) else 21
    unfinished = {"csv": 1, "batches": batched}.get(kind, 21)
    wait_for(lambda: "state" not in seen.lookup([site.url + "/19"])[0], "the last page's report")
    wait_for(lambda: seen.params()["unfinished"] == unfinished, "the stored pages to be done")
    victim.kill()
    assert crawl(**options).wait()["firstseen/reclaimed"] == unfinished
    assert exported(out).keys() == {f"/{number}" for number in range(21)}


@pytest.mark.parametrize("spider", ["UnfilteredPager", "Lambdas"])
def test_a_held_chain_is_not_scraped_again_for_each_of_its_pages(site, crawl, out, spider):
    for number in range(30):
        site.page(f"/{number}", f"/{number + 1}")
    killed_at(site, crawl, ["/30"], spider, start=["/0"], **feed_settings(out, "json"))
    site.visits.subtract(site.visits.keys() - {"/30"})
    crawl(spider, start=["/0"], **feed_settings(out, "json")).wait()
    assert len(exported(out)) == 31
    assert site.visits.total() < 100


def test_a_held_page_may_lead_elsewhere_on_its_second_try(site, crawl, out):
    site.page("/", "/a")
    site.page("/a", "/b")
    site.page("/b", "/c")
    killed_at(site, crawl, ["/c"], "ItemOrDetour", **feed_settings(out, "json"))
    site.page("/a", "/detour")
    crawl("ItemOrDetour", start=[], **feed_settings(out, "json")).wait()
    assert "/detour" in exported(out)


@pytest.mark.server_env(FIRSTSEEN_MAX_PAYLOAD_BYTES="1024")
def test_a_payload_at_the_servers_limit_can_be_held(site, crawl, out):
    for length in range(600, 1000, 10):
        site.page("/" + "a" * length, "/end")
    paths = list(site.scripts)
    crawl("UnfilteredPager", start=paths, **feed_settings(out, "json")).wait()
    assert exported(out).keys() == {*paths, "/end"}


def test_two_workers_cannot_overwrite_one_file(site, crawl, out):
    feeds = {str(out / "items.jsonl"): {"format": "jsonlines", "overwrite": True}}
    gate = site.hold("/")
    first = crawl(FEEDS=feeds)
    site.await_visit("/")
    second = crawl(FEEDS=feeds)
    second.wait("firstseen_error")
    assert "another worker is writing to it" in second.log
    gate.set()
    first.wait()
    assert exported(out) == {"/": 1}


def test_an_idle_handler_lets_workers_that_wait_for_their_feeds_finish(site, crawl, out):
    gate = site.hold("/a/")
    options = SHORT | feed_settings(out, "json")
    workers = [crawl("SchedulesWhenIdle", start=[path], **options) for path in ("/a/", "/b/")]
    site.await_visit("/a/", "/b/")
    gate.set()
    for worker in workers:
        worker.wait()
    assert exported(out).keys() == {"/a/", "/b/", "/a/last", "/b/last"}


@pytest.mark.parametrize(("kind", "overwrite"), [("jsonl", True), ("json", False)])
def test_an_earlier_runs_file_is_neither_erased_nor_spoilt(site, crawl, out, kind, overwrite):
    site.page("/", "/a")
    for _ in range(2):
        crawl(FEEDS={str(out / f"items.{kind}"): {"format": kind, "overwrite": overwrite}}).wait()
    assert exported(out) == {"/": 2, "/a": 1}
    assert "/a" not in (out / f"items.{kind}").read_text()


def test_no_item_is_joined_to_a_torn_line(crawl, out):
    out.mkdir()
    (out / "items.jsonl").write_text('{"pa\0')
    crawl(**feed_settings(out, "jsonl")).wait()
    assert (out / "items.jsonl").read_text() == '{"pa\0\n{"path": "/"}\n'


def test_held_pages_outlast_a_lapse_without_a_second_fetch(site, crawl, proxy, seen, out):
    site.page("/", "/a")
    site.page("/a", "/b")
    gate = site.hold("/b")
    worker = crawl(FIRSTSEEN_SERVER=proxy.url, **SHORT, **feed_settings(out, "json"))
    site.await_visit("/b")
    proxy.cut_off = True
    wait_for(lambda: seen.params()["leases"] == 0, "the leases to lapse")
    proxy.cut_off = False
    gate.set()
    worker.wait()
    assert exported(out) == site.visits == {"/": 1, "/a": 1, "/b": 1}
    assert_nothing_left(seen)


UNWRITABLE = [
    ("file/items.jsonl", {}),
    ("file/items.jsonl", {"store_empty": False}),
    ("items.jsonl", {"format": "unknown"}),
]
if scrapy.version_info >= (2, 20):
    UNWRITABLE += [("file", {"mode": "create"}), ("file", {"mode": "create", "store_empty": False})]


@pytest.mark.parametrize(("name", "options"), UNWRITABLE)
def test_a_feed_that_cannot_be_opened_stops_the_crawl(site, crawl, tmp_path, name, options):
    site.page("/", "/a")
    (tmp_path / "file").write_text("mine")
    worker = crawl(FEEDS={str(tmp_path / name): {"format": "jsonlines"} | options})
    stats = worker.wait("firstseen_error")
    assert stats["finish_reason_error"]
    assert "firstseen/acked" not in stats
    assert "CRITICAL: Stopping the crawl" in worker.log
    assert (tmp_path / "file").read_text() == "mine"


def test_pages_of_a_feed_that_cannot_be_stored_are_left_for_the_next_run(site, crawl, out):
    site.page("/", "/a", "/b")
    options = REMOTE | {"FEEDS": {f"remote://me:secret@{out}/items.jsonl": {"format": "jsonlines"}}}
    first = crawl(**options)
    assert first.wait()["finish_reason_error"]
    (line,) = [line for line in first.log.splitlines() if "CRITICAL" in line]
    assert "could not be stored" in line
    assert "secret" not in line
    out.mkdir()
    second = crawl(**options)
    second.wait()
    assert exported(out).keys() == {"/", "/a", "/b"}
    assert "may replace an earlier run's items" in second.log


def test_an_item_that_cannot_be_exported_fails_its_page_alone(site, crawl, seen, out):
    site.page("/", "/odd", "/a")
    crawl("Unexportable", **feed_settings(out, "jsonl")).wait()
    assert [(each.key, each.reason) for each in seen.set_aside()] == [
        (site.url + "/odd", "feed_error")
    ]
    assert exported(out).keys() == {"/", "/a"}
