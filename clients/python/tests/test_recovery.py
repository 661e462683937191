"""Crawls in which workers, the service or the network fail: no page may go missing."""

import signal

import pytest
from redis import Redis

from harness.processes import scrapy_redis_settings, wait_for

SHORT = {"FIRSTSEEN_LEASE_SECONDS": 2}


def scraped(*workers):
    return {path for worker in workers for path in worker.paths}


def killed_at(site, crawl, paths, *spider, **options):
    """Runs a worker until it has asked for these pages, and kills it before they arrive."""
    for path in paths:
        site.hold(path)
    worker = crawl(*spider, **SHORT, **options)
    site.await_visit(*paths)
    worker.kill()
    return worker


def test_no_page_is_missing_after_a_worker_is_killed(site, crawl, queue, seen):
    site.generate(pages=150, links=10, delay=0.05)
    site.hold("/page/1")
    victim = crawl(start=["/page/0"], **SHORT, **queue)
    site.await_visit("/page/1")
    survivor = crawl(start=["/page/75"], **SHORT, **queue)
    wait_for(lambda: len(victim.paths) >= 10, "the middle of the crawl")
    victim.kill()
    assert survivor.wait()["firstseen/reclaimed"] >= 1
    assert scraped(victim, survivor) == set(site.paths)
    assert seen.params()["unfinished"] == 0


def test_no_page_is_missing_after_the_service_is_killed(site, crawl, queue, server, seen):
    site.generate(pages=150, links=10, delay=0.05)
    gate = site.hold("/page/1")
    workers = [crawl(start=[path], **queue) for path in ("/page/0", "/page/75")]
    for worker in workers:
        worker.wait_for_log("Using the set")
    wait_for(lambda: len(scraped(*workers)) >= 20, "the middle of the crawl")
    server.kill()
    gate.set()
    for worker in workers:
        worker.wait_for_log("Pausing until firstseen is back")
    server.start()
    for worker in workers:
        worker.wait()
    assert scraped(*workers) == set(site.paths)
    assert site.visits == dict.fromkeys(site.paths, 1)
    assert seen.params()["unfinished"] == 0


def test_a_worker_waits_for_a_service_that_is_not_up_yet(site, crawl, server):
    server.kill()
    worker = crawl()
    worker.wait_for_log("Pausing")
    assert not site.visits
    server.start()
    worker.wait()
    assert worker.paths == ["/"]


def test_no_download_starts_during_an_outage_and_ctrl_c_still_works(site, crawl, proxy):
    site.page("/", *(f"/{number}" for number in range(10)))
    gates = [site.hold(f"/{number}") for number in range(10)]
    first = crawl(FIRSTSEEN_SERVER=proxy.url, CONCURRENT_REQUESTS=1, **SHORT)
    wait_for(lambda: len(site.visits) == 2, "the second page")
    proxy.cut_off = True
    gates[int(list(site.visits)[1][1:])].set()
    first.wait_for_log("Pausing")
    for gate in gates:
        gate.set()
    first.process.send_signal(signal.SIGINT)
    first.wait("shutdown")
    # One more may have started before the worker could know.
    assert len(site.visits) <= 3
    second = crawl()
    second.wait()
    assert len(scraped(first, second)) == 11


def test_an_idle_worker_gives_up_a_page_that_another_died_with(site, crawl, redis):
    """The claimer is alive and renewing, so its lease would never lapse by itself."""
    settings = scrapy_redis_settings(redis.url) | {"CONCURRENT_REQUESTS": 1}
    site.page("/", "/a", "/b")
    gates = {path: site.hold(path) for path in ("/a", "/b")}
    claimer = crawl(FIRSTSEEN_LEASE_SECONDS=600, FIRSTSEEN_IDLE_SECONDS=1, **settings)
    wait_for(lambda: len(site.visits) == 2, "the claimer to take one link")
    taken = list(site.visits)[1]
    other = crawl(start=[], **settings)
    site.await_visit("/a", "/b")
    other.kill()
    gates[taken].set()
    stats = claimer.wait()
    assert stats["firstseen/leases_given_up"] >= 1
    assert stats["firstseen/reclaimed"] == 1
    assert sorted(claimer.paths) == ["/", "/a", "/b"]


def test_a_flushed_redis_queue_loses_nothing(site, crawl, redis):
    site.page("/", "/a", "/b", "/c")
    gates = [site.hold(path) for path in ("/a", "/b", "/c")]
    settings = scrapy_redis_settings(redis.url)
    worker = crawl(CONCURRENT_REQUESTS=1, FIRSTSEEN_IDLE_SECONDS=1, **settings)
    wait_for(lambda: len(site.visits) == 2, "the second page")
    with Redis.from_url(redis.url) as store:
        assert store.delete("site:requests") == 1
    for gate in gates:
        gate.set()
    worker.wait()
    assert sorted(worker.paths) == ["/", "/a", "/b", "/c"]


def test_a_lost_answer_loses_no_link(site, crawl, proxy):
    site.page("/", "/a", "/b")
    proxy.lose_answer = lambda request: b"/check-and-add" in request and proxy.count(request) == 1
    assert "firstseen/reclaimed" not in crawl(FIRSTSEEN_SERVER=proxy.url).wait()
    assert site.visits == {"/": 1, "/a": 1, "/b": 1}


def test_a_claim_that_lands_just_before_its_lease_lapses(site, crawl, proxy, seen):
    def cut_after_the_claim(request):
        proxy.cut_off = b"/check-and-add" in request and b'/a"' in request
        return proxy.cut_off

    site.page("/", "/a")
    proxy.lose_answer = cut_after_the_claim
    worker = crawl(FIRSTSEEN_SERVER=proxy.url, **SHORT)
    worker.wait_for_log("Pausing")
    wait_for(lambda: seen.params()["reclaimable"] == 2, "the lease to lapse")
    proxy.lose_answer, proxy.cut_off = lambda _: False, False
    assert worker.wait()["firstseen/leases_lapsed"] >= 1
    assert site.visits == {"/": 1, "/a": 1}


def test_a_reclaimed_request_is_whole(site, crawl):
    killed_at(site, crawl, ["/api?b=2&a=1"], "Detailed")
    heir = crawl("Detailed")
    heir.wait()
    assert set(site.posts) == {("/api?b=2&a=1", b'{"q": "\\u00e9"}')}
    assert heir.items[-1] == {
        "class": "JsonRequest",
        "header": "yes",
        "label": "kept",
        "meta": {"mine": {"n": [1, None]}, "unsafe": None, "depth": 1},
    }


def test_a_crawl_spiders_rules_survive(site, crawl):
    site.page("/", "/a")
    site.page("/a", "/b")
    killed_at(site, crawl, ["/a"], "Rules")
    heir = crawl("Rules")
    heir.wait()
    assert heir.paths == ["/a", "/b"]
    assert "lost or changed" not in heir.log


def test_a_kill_in_the_middle_of_redirects_and_retries(site, crawl):
    site.page("/", "/out", "/flaky")
    site.script("/out", "/cookie", 200)
    site.script("/cookie", "/out")
    site.script("/flaky", 503, "/late")
    killed_at(site, crawl, ["/cookie", "/late"])
    heir = crawl()
    heir.wait()
    assert scraped(heir) >= {"/out", "/late"}


def test_a_reclaimed_start_url_is_redirected_to_a_seen_page(site, crawl, seen):
    site.script("/", "/consent", "/consent", 200)
    site.script("/consent", "/")
    killed_at(site, crawl, ["/"])
    seen.add([site.url + "/consent"])
    heir = crawl()
    heir.wait()
    assert heir.paths == ["/"]


@pytest.mark.parametrize("asker", ["callback", "errback"])
def test_a_page_that_asks_for_itself_is_unfinished_until_it_ends(site, crawl, asker):
    options = {"child": site.url + "/child", **SHORT}
    if asker == "errback":
        options |= {
            "start": ["/dropped-late"],
            "DOWNLOADER_MIDDLEWARES": {"tests.spiders.Drops": 5},
        }
    assert crawl("AsksAgain", stall=True, **options).process.wait(120) == -signal.SIGKILL
    crawl("AsksAgain", **options).wait()
    assert site.visits["/child"] == 1


def test_an_idle_handler_does_not_keep_a_dead_workers_page_waiting(site, crawl):
    site.page("/", "/a")
    killed_at(site, crawl, ["/a"])
    heir = crawl("SchedulesWhenIdle")
    heir.wait()
    assert scraped(heir) >= {"/a", "/last"}


def test_unfiltered_requests_survive_a_kill(site, crawl, seen):
    site.page("/", "/a")
    site.hold("/a")
    victim = crawl("Unfiltered", CONCURRENT_REQUESTS=1, **SHORT)
    site.await_visit("/a")
    wait_for(lambda: seen.params()["unfinished"] == 2, "the start page's acknowledgement")
    victim.kill()
    heir = crawl("Unfiltered")
    heir.wait()
    assert heir.paths == ["/a", "/a"]
    assert seen.params()["count"] == 1


def test_a_page_is_unfinished_while_its_item_is_in_a_pipeline(site, crawl):
    site.page("/", "/stuck")
    site.page("/stuck", "/child")
    victim = crawl(ITEM_PIPELINES={"tests.spiders.StuckPipeline": 1}, **SHORT)
    wait_for(lambda: "/child" in victim.paths, "the stuck page's link")
    victim.kill()
    heir = crawl()
    heir.wait()
    assert "/stuck" in heir.paths


@pytest.mark.parametrize("how", ["page count", "ctrl-c", "jobdir"])
def test_a_stopped_crawl_resumes_at_once(site, crawl, seen, how, tmp_path):
    site.generate(pages=60, links=8, delay=0.05)
    options = {"start": ["/page/0"], "FIRSTSEEN_LEASE_SECONDS": 600}
    if how == "jobdir":
        options["JOBDIR"] = str(tmp_path / "job")
    if how == "ctrl-c":
        gate = site.hold("/page/1")
        first = crawl(CONCURRENT_REQUESTS=2, **options)
        site.await_visit("/page/1")
        first.process.send_signal(signal.SIGINT)
        first.wait_for_log("Closing spider")
        gate.set()
        first.wait("shutdown")
    else:
        first = crawl(CLOSESPIDER_PAGECOUNT=5, CONCURRENT_REQUESTS=2, **options)
        first.wait("closespider_pagecount")
        assert seen.params()["reclaimable"] > 0
    assert seen.params()["leases"] == 0
    crawl(**options).wait()
    assert site.visits == dict.fromkeys(site.paths, 1)


def test_a_page_whose_callback_closes_the_spider_stays_unfinished(site, crawl):
    site.page("/", "/banned")
    site.page("/banned", "/behind")
    crawl("Closes").wait("banned")
    later = crawl()
    later.wait()
    assert later.paths == ["/banned", "/behind"]


@pytest.mark.parametrize(
    ("first", "second", "path", "logged"),
    [
        ("Detailed", "Follow", "/api?b=2&a=1", "has no method 'detail'"),
        ("NeedsUnsafeMeta", "NeedsUnsafeMeta", "/api", "KeyError"),
        ("NeedsTuple", "NeedsTuple", "/api", "lost or changed cb_kwargs"),
        ("Awkward", "Awkward", "/large", "limit on a payload"),
    ],
)
def test_what_cannot_be_taken_over_is_set_aside(site, crawl, seen, first, second, path, logged):
    killed_at(site, crawl, [path], first)
    heir = crawl(second)
    assert heir.wait()["firstseen/set_aside"] >= 1
    assert logged in heir.log
    assert "are set aside and were not crawled" in heir.log
    assert site.url + path in [each.payload["url"] for each in seen.set_aside()]


@pytest.mark.parametrize(
    ("spider", "answers", "path"),
    [
        ("NeedsUnsafeMeta", [200, 503, 200], "/api"),
        ("NeedsUnsafeMeta", ["/moved"], "/moved"),
        ("PassesUnsafeMetaOn", [200], "/next"),
    ],
    ids=["retry", "redirect", "copied meta"],
)
def test_lost_meta_is_remembered_by_what_follows(site, crawl, queue, seen, spider, answers, path):
    site.script("/api", *answers)
    killed_at(site, crawl, ["/api"], spider, **queue)
    crawl(spider, **queue).wait()
    assert [each.key for each in seen.set_aside()] == [site.url + path]


def test_lost_meta_is_warned_of_once(site, crawl):
    site.page("/", "/a", "/b")
    killed_at(site, crawl, ["/a", "/b"], "ToleratesLostMeta")
    heir = crawl("ToleratesLostMeta")
    assert heir.wait()["firstseen/inexact"] == 2
    assert heir.log.count("lost or changed meta['unsafe']") == 1
    assert sorted(heir.paths) == ["/a", "/b"]


@pytest.mark.server_env(FIRSTSEEN_MAX_PAYLOAD_BYTES="1024")
def test_a_set_aside_url_is_whole_or_absent(site, crawl, seen):
    fits, too_long = "/?" + "a" * 500, "/?" + "b" * 1500
    site.page("/", fits, too_long)
    killed_at(site, crawl, [fits, too_long], "LongLambda")
    crawl("LongLambda").wait()
    urls = {each.key: each.payload.get("url") for each in seen.set_aside()}
    assert urls == {site.url + fits: site.url + fits, site.url + too_long: None}


@pytest.mark.server_env(FIRSTSEEN_MAX_ATTEMPTS="2")
def test_a_page_that_kills_its_workers_is_set_aside_alone(site, crawl, seen):
    others = [f"/{number}" for number in range(6)]
    site.page("/", *others[:3], "/poison", *others[3:])
    workers = []
    while not workers or workers[-1].process.wait(120) == -signal.SIGKILL:
        assert len(workers) < 8
        workers.append(crawl("Dies", CONCURRENT_REQUESTS=1, FIRSTSEEN_LEASE_SECONDS=2))
    workers[-1].wait()
    assert [each.key for each in seen.set_aside()] == [site.url + "/poison"]
    assert scraped(*workers) == {"/", *others}
