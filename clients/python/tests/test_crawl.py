"""Crawls in which nothing breaks: each page once, whichever way its request comes or ends."""

import json
import subprocess
import sys

import pytest
from redis import Redis

from firstseen import Client
from harness.processes import PACKAGE, Process, Worker, scrapy_redis_settings, wait_for


def assert_nothing_left(seen):
    params = seen.params()
    assert (params["unfinished"], params["set_aside"], params["leases"]) == (0, 0, 0)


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
    assert site.visits == dict.fromkeys(site.paths, 1)
    assert sorted(workers[0].paths + workers[1].paths) == sorted(site.paths)
    assert sum(each.get("firstseen/acked", 0) for each in stats) == 120
    assert_nothing_left(seen)


def test_start_urls_are_fetched_once_and_the_other_worker_waits(site, crawl):
    site.page("/", "/", "/a")
    gate = site.hold("/")
    first = crawl()
    site.await_visit("/")
    second = crawl()
    second.wait_for_log("Skipping start requests")
    assert second.running
    gate.set()
    first.wait()
    assert second.wait()["firstseen/start_filtered"] == 1
    assert site.visits == {"/": 1, "/a": 1}


def test_a_start_request_with_its_own_dont_filter_is_fetched_by_each_worker(site, crawl, seen):
    site.page("/", "/", "/a")
    for _ in range(2):
        crawl("LogsIn").wait()
    assert site.visits == {"/": 2, "/a": 1}
    assert seen.params()["count"] == 2


def test_a_page_with_300_links_is_one_call(site, crawl, proxy):
    site.page("/", *(f"/a#{number}" for number in range(150)), *(f"/{n}" for n in range(150)))
    stats = crawl(FIRSTSEEN_SERVER=proxy.url).wait()
    assert len(site.visits) == 152
    # One is for the start URL.
    assert proxy.count(b"/check-and-add") == stats["firstseen/claim_calls"] == 2
    assert stats["dupefilter/filtered"] == 149


def test_redirects(site, crawl, queue, seen):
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
    worker = crawl(REDIRECT_MAX_TIMES=3, **queue)
    stats = worker.wait()
    assert sorted(worker.paths) == ["/", "/b", "/d/", "/end", "/gate", "/out", "/s"]
    again = {path: count for path, count in site.visits.items() if count > 1}
    assert again == {"/gate": 2, "/flaky": 2, "/out": 2, "/loop": 4}
    assert stats["firstseen/failed"] == stats["firstseen/failed/ignored"] == 1
    assert not [key for key in seen.export() if "once" in key]
    assert_nothing_left(seen)


def test_start_urls_may_all_redirect_through_one_page(site, crawl, queue, seen):
    paths = ["/1", "/2", "/3"]
    for path in paths:
        site.script(path, "/consent", 200)
    options = {"start": paths, "DOWNLOADER_MIDDLEWARES": {"tests.spiders.SendsBack": 700}} | queue
    worker = crawl(**options)
    worker.wait()
    assert sorted(worker.paths) == paths
    assert crawl(**options).wait()["firstseen/start_filtered"] == 3
    assert_nothing_left(seen)


def test_a_callbacks_own_retry_does_not_let_a_redirect_escape(site, crawl, seen):
    site.page("/", "/b", "/flaky")
    site.script("/flaky", 418, "/b")
    assert "firstseen/failed" not in crawl("RetriesItself").wait()
    assert site.visits == {"/": 1, "/b": 1, "/flaky": 2}
    assert_nothing_left(seen)


def test_a_redirect_that_only_drops_a_dropped_parameter_is_followed(site, crawl, seen):
    seen.put_set(keys="url", drop_params=["utm_*"])
    site.page("/", "/a?utm_source=x", "/a?utm_source=y")
    site.script("/a?utm_source=x", "/a")
    worker = crawl()
    worker.wait()
    assert worker.paths == ["/", "/a"]
    assert site.visits == {"/": 1, "/a?utm_source=x": 1, "/a": 1}


def test_pages_that_fail_for_good_are_acknowledged_and_counted(site, crawl, seen, refusing):
    site.page("/", "/404", "/503", "/private", "/dropped-early", "/dropped-late", refusing)
    site.script("/404", 404)
    site.script("/503", 503)
    site.scripts["/robots.txt"] = [(200, {}, "User-agent: *\nDisallow: /private")]
    stats = crawl(ROBOTSTXT_OBEY=True, DOWNLOADER_MIDDLEWARES={"tests.spiders.Drops": 500}).wait()
    prefix = "firstseen/failed/"
    failed = {name.removeprefix(prefix): n for name, n in stats.items() if name.startswith(prefix)}
    assert failed == {
        "http_404": 1,
        "http_503": 1,
        "robots_txt": 1,
        "ignored": 2,
        "download_error": 1,
    }
    assert site.visits["/503"] == 3
    assert stats["firstseen/acked"] == 7
    assert_nothing_left(seen)


def test_links_that_filters_drop_are_never_claimed(site, crawl, seen):
    site.page("/", "/a", site.url.replace("127.0.0.1", "localhost") + "/off", "/" + "x" * 3000)
    site.page("/a", "/too-deep")
    crawl(DEPTH_LIMIT=1, allowed_domains=["127.0.0.1"]).wait()
    assert sorted(seen.export()) == [site.url + "/", site.url + "/a"]


def test_an_errback_sees_failures_only_and_its_links_are_claimed(site, crawl, seen, refusing):
    site.page("/", "/404", refusing, "/moved", "/")
    site.script("/404", 404)
    site.script("/moved", "/")
    worker = crawl("Errback")
    worker.wait()
    assert sorted(worker.paths) == ["/", "/fallback", "failed /404", "failed /refused"]
    assert_nothing_left(seen)


def test_a_callback_that_raises_keeps_its_links(site, crawl, seen):
    site.page("/", "/a")
    site.page("/a", "/b")
    assert crawl("Raises").wait()["firstseen/failed/callback_error"] == 3
    assert site.visits == {"/": 1, "/a": 1, "/b": 1}
    assert_nothing_left(seen)


def test_a_pipeline_that_raises_counts_as_a_failure(site, crawl, seen):
    site.page("/", "/broken", "/unwanted")
    stats = crawl(ITEM_PIPELINES={"tests.spiders.FailingPipeline": 1}).wait()
    assert stats["firstseen/failed"] == stats["firstseen/failed/pipeline_error"] == 1
    assert_nothing_left(seen)


def test_an_idle_handler_that_schedules_seen_requests_lets_the_crawl_end(site, crawl, queue):
    crawl("SchedulesWhenIdle", **queue).wait()
    assert site.visits == {"/": 1, "/last": 1}


def test_an_idle_handler_gets_a_page_again_once_its_key_is_removed(site, crawl, seen):
    worker = crawl("SchedulesWhenIdle", visits=3, DUPEFILTER_DEBUG=True, LOG_LEVEL="DEBUG")
    worker.wait_for_log(r"(?s)(Filtered duplicate request: \S+ \S+/last.*){6}")
    seen.remove([site.url + "/last"])
    worker.wait()
    assert site.visits == {"/": 1, "/last": 2}


def test_copied_meta_does_not_pass_for_a_claim(site, crawl, seen):
    site.script("/", "/a")
    site.page("/a", "/", "/a", "/b")
    site.page("/b", "/", "/a", "/b")
    crawl("CopiesMeta").wait()
    assert site.visits == {"/": 1, "/a": 1, "/b": 1}
    assert_nothing_left(seen)


def test_dont_filter_is_honoured_and_leaves_no_key(site, crawl, queue, seen):
    site.page("/", "/a")
    crawl("Unfiltered", **queue).wait()
    assert site.visits == {"/": 1, "/a": 2}
    assert list(seen.export()) == [site.url + "/"]
    assert_nothing_left(seen)


@pytest.mark.parametrize("mode", ["url", "fingerprint", "scrapy-redis"])
def test_requests_differ_by_method_and_body_and_keep_their_url(site, crawl, mode):
    crawl("Posts", FIRSTSEEN_KEYS=mode).wait()
    assert sorted(site.posts) == [("/form", b""), ("/form", b"a"), ("/form", b"b")]
    assert site.visits == {"/": 1, "/form": 4, "/q?b=2&a=%7e": 1}


def test_the_projects_own_fingerprinter_decides(site, crawl):
    crawl("Languages", REQUEST_FINGERPRINTER_CLASS="tests.spiders.ByLanguage").wait()
    assert site.visits["/text"] == 2


def test_requests_too_awkward_to_store_are_still_fetched_once(crawl, queue, seen):
    worker = crawl("Awkward", URLLENGTH_LIMIT=0, **queue)
    assert worker.wait()["firstseen/unrestorable"] == 2
    assert sorted(worker.paths) == ["/lambda", "/large", "/long"]
    assert "callback is not a method of the spider" in worker.log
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
    worker.wait("firstseen_error")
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
