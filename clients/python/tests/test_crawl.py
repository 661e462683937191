"""Crawls in which nothing breaks: each page once, whichever way its request comes or ends."""

import json
import subprocess
import sys

import pytest
import scrapy
from redis import Redis

from firstseen import Client
from harness.processes import PACKAGE, Process, Worker, scrapy_redis_settings, wait_for

from .conftest import STOCK, assert_nothing_left, html, page_keys


def test_two_workers_fetch_every_page_exactly_once(site, crawl, queue, seen):
    site.generate(pages=120, links=12)
    gates = [site.hold(path) for path in ("/page/0", "/page/60")]
    workers = [crawl(start=[path], **queue) for path in ("/page/0", "/page/60")]
    for worker in workers:
        worker.wait_for_log("Using the set")
    site.await_visit("/page/0", "/page/60")
    for gate in gates:
        gate.set()
    stats = [worker.wait() for worker in workers]
    # As in stock Scrapy, a link to a start URL is followed.
    expected = sorted([*site.paths, "/page/0", "/page/60"])
    assert sorted(site.visits.elements()) == sorted(workers[0].paths + workers[1].paths) == expected
    assert sum(each.get("firstseen/acked", 0) for each in stats) == 122
    assert_nothing_left(seen)


def test_a_page_with_300_links_is_one_call(site, crawl, proxy):
    site.page("/", *(f"/a#{number}" for number in range(150)), *(f"/{n}" for n in range(150)))
    stats = crawl(FIRSTSEEN_SERVER=proxy.url).wait()
    assert len(site.visits) == 152
    # One is for the start URL.
    assert proxy.count(b'"payloads"') == stats["firstseen/claim_calls"] == 2
    assert stats["dupefilter/filtered"] == 149


def redirects(site):
    site.page("/", "/gate", "/b", "/flaky", "/out", "/chain", "/loop", "/d", "/d/", "/s?b=1&a=2")
    site.script("/gate", "/gate", 200)
    site.script("/flaky", 503, "/b")
    site.script("/out", "/cookie", 200)
    site.script("/cookie", "/out")
    site.script("/chain", "/chain2")
    site.script("/chain2", "/end")
    site.page("/end", "/chain2", "/end")
    site.script("/loop", "/loop")
    site.script("/d", "/d/")
    site.script("/s?b=1&a=2", "/s?a=2&b=1")


def own_retry(site):
    site.page("/", "/b", "/flaky", "/busy")
    site.script("/flaky", 418, "/b")
    site.script("/busy", 418, 200)


def login(site):
    site.script("/session", "/")


def growing_pager(site):
    def page(path):
        base, _, number = path.rpartition("&p=")
        return html(*(f"{base}&&p={n}" for n in (int(number) - 1, int(number) + 1) if 0 < n < 4))

    site.page("/", "/list?cat=tea&p=1")
    site.fallback = page


def facets(site):
    site.page("/", "/shop?all")
    site.fallback = lambda path: html(
        *(f"{path}&size={n}" for n in range(6) if f"={n}" not in path)
    )


def plain(site):
    site.page("/", "/a")


@pytest.mark.parametrize(
    ("spider", "build", "fetches"),
    [
        ("Follow", redirects, None),
        ("RetriesItself", own_retry, None),
        ("AsksForStartAgain", plain, 2),
        ("PostsLogin", login, 3),
        ("Follow", growing_pager, 4),
        ("Follow", facets, 65),
        # Before 2.20, the handler is no part of a fingerprint.
        ("TwoHandlers", plain, 3 if scrapy.version_info >= (2, 20) else 2),
    ],
)
def test_as_in_stock_scrapy(site, crawl, seen, spider, build, fetches):
    build(site)
    results = []
    for settings in (STOCK, {}):
        site.visits.clear()
        worker = crawl(spider, **settings)
        worker.wait()
        results.append((site.visits.total(), sorted(worker.paths)))
    assert results[0] == results[1]
    assert fetches in (None, site.visits.total())
    assert_nothing_left(seen)


def test_a_queue_that_copies_requests_has_each_as_it_was_yielded(crawl, redis):
    worker = crawl("ReusesDict", **scrapy_redis_settings(redis.url))
    worker.wait()
    assert sorted(worker.paths) == ["/a", "/b"]


def test_pages_that_redirect_to_each_other_end(site, crawl, seen):
    site.page("/", "/a", "/b")
    site.script("/a", "/b")
    site.script("/b", "/a")
    crawl().wait()
    assert site.visits == {"/": 1, "/a": 1, "/b": 1}
    assert_nothing_left(seen)


def test_the_projects_own_dupefilter_is_refused(site, crawl):
    worker = crawl(DUPEFILTER_CLASS="scrapy.dupefilters.BaseDupeFilter")
    worker.wait_for_log("DUPEFILTER_CLASS is .* set REQUEST_FINGERPRINTER_CLASS")
    worker.process.wait(60)
    assert not site.visits


def test_an_older_scrapy_is_refused():
    code = "import scrapy; scrapy.version_info = (2, 15, 2); import firstseen.scrapy"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs Scrapy 2.16 or later" in result.stderr


def test_start_urls_may_all_redirect_through_one_page(site, crawl, queue, seen):
    paths = ["/1", "/2", "/3"]
    for path in paths:
        site.script(path, "/consent", 200)
    options = {
        "start": paths,
        "DOWNLOADER_MIDDLEWARES": {"tests.components.SendsBack": 700},
    } | queue
    worker = crawl(**options)
    worker.wait()
    assert sorted(worker.paths) == paths
    assert_nothing_left(seen)


def test_a_redirect_that_only_drops_a_dropped_parameter_is_followed(site, crawl, seen):
    seen.put_set(keys="url", drop_params=["utm_*"])
    site.page("/", "/a?utm_source=x", "/a?utm_source=y")
    site.script("/a?utm_source=x", "/a")
    worker = crawl()
    worker.wait()
    assert worker.paths == ["/", "/a"]
    assert site.visits == {"/": 1, "/a?utm_source=x": 1, "/a": 1}


@pytest.mark.parametrize(("link", "target"), [("/a;sid=1", "/a"), ("/a/b", "/a;sid=1/b")])
def test_a_redirect_that_only_changes_a_dropped_path_parameter_is_followed(
    site, crawl, seen, link, target
):
    seen.put_set(keys="url", drop_params=["sid"])
    site.page("/", link)
    site.script(link, target)
    crawl().wait()
    assert seen.check([site.url + link.replace("/a", "/a;sid=2")]) == [True]
    assert site.visits == {"/": 1, link: 1, target: 1}


def test_links_that_filters_drop_are_never_claimed(site, crawl, seen):
    site.page("/", "/a", site.url.replace("127.0.0.1", "localhost") + "/off", "/" + "x" * 3000)
    site.page("/a", "/too-deep")
    crawl(DEPTH_LIMIT=1, allowed_domains=["127.0.0.1"]).wait()
    assert page_keys(seen) == [site.url + "/a"]


def test_an_errback_sees_failures_only_and_its_links_are_claimed(site, crawl, seen, refusing):
    site.page("/", "/404", refusing, "/moved", "/")
    site.script("/404", 404)
    site.script("/moved", "/")
    worker = crawl("Errback")
    worker.wait()
    assert sorted(worker.paths) == ["/", "/", "/fallback", "failed /404", "failed /refused"]
    assert [(each.key, each.reason) for each in seen.set_aside()] == [(refusing, "download_error")]


def test_an_idle_handler_that_schedules_seen_requests_lets_the_crawl_end(site, crawl, queue):
    crawl("SchedulesWhenIdle", **queue).wait()
    assert site.visits == {"/": 2, "/last": 1}


def test_an_idle_handler_gets_a_page_again_once_its_key_is_removed(site, crawl, seen):
    worker = crawl("SchedulesWhenIdle", visits=4, DUPEFILTER_DEBUG=True, LOG_LEVEL="DEBUG")
    worker.wait_for_log(r"(?s)(Filtered duplicate request: \S+ \S+/last.*){6}")
    seen.remove([site.url + "/last"])
    worker.wait()
    assert site.visits == {"/": 2, "/last": 2}


def test_copied_meta_does_not_pass_for_a_claim(site, crawl, seen):
    site.script("/", "/a")
    site.page("/a", "/", "/a", "/b")
    site.page("/b", "/", "/a", "/b")
    crawl("CopiesMeta").wait()
    assert site.visits == {"/": 2, "/a": 2, "/b": 1}
    assert_nothing_left(seen)


def test_dont_filter_is_honoured_and_leaves_no_key(site, crawl, queue, seen):
    site.page("/", "/a")
    crawl("Unfiltered", **queue).wait()
    assert site.visits == {"/": 1, "/a": 2}
    assert page_keys(seen) == []
    assert_nothing_left(seen)


@pytest.mark.parametrize("mode", ["url", "fingerprint", "scrapy-redis"])
def test_requests_differ_by_method_and_body_and_keep_their_url(site, crawl, mode):
    crawl("Posts", FIRSTSEEN_KEYS=mode).wait()
    assert sorted(site.posts) == [("/form", b""), ("/form", b"a"), ("/form", b"b")]
    assert site.visits == {"/": 1, "/form": 4, "/q?b=2&a=%7e": 1}


def test_the_projects_own_fingerprinter_decides(site, crawl):
    crawl("Languages", REQUEST_FINGERPRINTER_CLASS="tests.components.ByLanguage").wait()
    assert site.visits["/text"] == 2


def test_requests_too_awkward_to_store_are_still_fetched_once(crawl, queue, seen):
    worker = crawl("Awkward", URLLENGTH_LIMIT=0, **queue)
    worker.wait()
    assert sorted(worker.paths) == ["/lambda", "/large", "/long"]
    assert_nothing_left(seen)


def test_without_a_reactor(site, crawl):
    site.page("/", "/a")
    crawl(TWISTED_REACTOR_ENABLED=False).wait()
    assert site.visits == {"/": 1, "/a": 1}


def test_a_redis_spider_takes_its_seeds(site, crawl, redis, seen):
    site.page("/", "/a", "/a")
    with Redis.from_url(redis.url) as store:
        store.lpush("site:start_urls", json.dumps({"url": site.url + "/"}))
    settings = scrapy_redis_settings(redis.url) | {"SCHEDULER_PERSIST": False}
    crawl("FedByRedis", start=[], MAX_IDLE_TIME_BEFORE_CLOSE=1, **settings).wait()
    assert site.visits == {"/": 1, "/a": 1}
    assert seen.check([site.url + "/a"]) == [True]
    assert_nothing_left(seen)


@pytest.mark.server_env(FIRSTSEEN_WORKER_TOKEN="worker-secret-0123456789")
@pytest.mark.parametrize("spider", ["FedByRedis", "PopsAtStart"])
@pytest.mark.parametrize("token", ["worker-secret-0123456789", "wrong"])
def test_no_seed_is_popped_for_a_set_that_cannot_be_used(site, crawl, redis, server, spider, token):
    with Client(server.url, set="site", token="worker-secret-0123456789") as client:
        client.put_set(keys="bytes")
    settings = scrapy_redis_settings(redis.url) | {"FIRSTSEEN_WORKER_TOKEN": token}
    with Redis.from_url(redis.url) as store:
        store.lpush("site:start_urls", json.dumps({"url": site.url + "/"}))
        crawl(spider, start=[], **settings).wait("firstseen_error")
        assert store.llen("site:start_urls") == 1


def test_a_running_scrapy_redis_crawl_moves_over(site, crawl, redis, server, seen, enter, tmp_path):
    site.generate(pages=100, links=8)
    settings = scrapy_redis_settings(redis.url)
    stock = settings | {"CLOSESPIDER_PAGECOUNT": 10, "CONCURRENT_REQUESTS": 2}
    urls = [site.url + "/page/0"]
    before = enter(Worker(tmp_path / "stock", "tests.spiders.Follow", stock, start_urls=urls))
    before.wait("closespider_pagecount")
    assert site.progress()["missing"] > 0

    seen.put_set(keys="bytes")
    with Redis.from_url(redis.url) as store:
        lines = b"".join(member + b"\n" for member in store.smembers("site:dupefilter"))
    command = [server.binary, "import", "--server", server.url, "--set", "site"]
    subprocess.run(command, input=lines, check=True)

    crawl(start=[], FIRSTSEEN_KEYS="scrapy-redis", **settings).wait()
    assert site.progress()["missing"] == 0
    # Stock scrapy-redis does not record its start URL.
    assert {path for path, count in site.visits.items() if count > 1} <= {"/page/0"}
    assert_nothing_left(seen)


@pytest.mark.parametrize(
    "command",
    [
        ["fetch"],
        ["shell", "-c", "response.status"],
        ["parse", "--spider", "site", "--depth", "2"],
    ],
    ids=lambda command: command[0],
)
def test_commands_that_try_a_spider_leave_the_service_alone(site, proxy, enter, tmp_path, command):
    site.page("/", "/a")
    scrapy = enter(Process(tmp_path / "project"))
    (scrapy.folder / "project.py").write_text(
        "from harness.crawl import *\n"
        "globals().update(SETTINGS)\n"
        "class Site(Follow): pass\n"
        "SPIDER_MODULES = ['project']\n"
        "ADDONS = {'firstseen.scrapy.Addon': 0}\n"
        f"FIRSTSEEN_SERVER = {proxy.url!r}\n"
    )
    scrapy.spawn(
        [sys.executable, "-m", "scrapy", *command, site.url + "/"],
        PYTHONPATH=str(PACKAGE),
        SCRAPY_SETTINGS_MODULE="project",
    )
    assert scrapy.process.wait(120) == 0, scrapy.log
    assert site.visits["/"] == 1
    assert not proxy.requests


def test_a_set_with_the_wrong_kind_of_key_stops_the_crawl(site, crawl, seen):
    seen.put_set(keys="bytes")
    worker = crawl()
    assert worker.wait("firstseen_error")["finish_reason_error"]
    assert "change FIRSTSEEN_KEYS" in worker.log
    assert not site.visits


@pytest.mark.server_env(FIRSTSEEN_WORKER_TOKEN="worker-secret-0123456789")
def test_the_worker_token_is_enough_and_a_wrong_one_stops_the_crawl(site, crawl):
    crawl(FIRSTSEEN_WORKER_TOKEN="wrong").wait("firstseen_error")
    assert not site.visits
    site.page("/", "/a")
    worker = crawl(
        "Unfiltered", FIRSTSEEN_WORKER_TOKEN="worker-secret-0123456789", LOG_LEVEL="DEBUG"
    )
    worker.wait()
    assert site.visits == {"/": 1, "/a": 2}
    assert "worker-secret" not in worker.log


def test_deleting_the_set_stops_the_crawl(site, crawl, seen):
    site.page("/", "/a")
    gate = site.hold("/")
    worker = crawl()
    wait_for(lambda: site.visits, "the first visit")
    seen.delete_set()
    gate.set()
    worker.wait("firstseen_error")
    assert site.visits == {"/": 1}
