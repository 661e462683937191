"""Crawls in which workers, the service or the network fail: no page may go missing."""

import signal

import pytest
from redis import Redis

from harness.processes import scrapy_redis_settings, wait_for

from .conftest import SHORT, killed_at, page_keys, scraped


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
    assert sorted(site.visits.elements()) == sorted([*site.paths, "/page/0", "/page/75"])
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
    settings = scrapy_redis_settings(redis.url) | {
        "CONCURRENT_REQUESTS": 1,
        "FIRSTSEEN_IDLE_SECONDS": 1,
    }
    site.page("/", "/a", "/b")
    gates = {path: site.hold(path) for path in ("/a", "/b")}
    claimer = crawl(FIRSTSEEN_LEASE_SECONDS=600, **settings)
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


def test_a_crawl_spiders_rules_survive(site, crawl):
    site.page("/", "/a")
    site.page("/a", "/b")
    killed_at(site, crawl, ["/a"], "Rules")
    heir = crawl("Rules")
    heir.wait()
    assert heir.paths == ["/a", "/b"]


def test_a_kill_in_the_middle_of_redirects_and_retries(site, crawl):
    site.page("/", "/out", "/flaky")
    site.script("/out", "/cookie")
    site.script("/cookie", "/in")
    site.script("/flaky", 503, "/late")
    killed_at(site, crawl, ["/cookie", "/late"])
    heir = crawl()
    heir.wait()
    assert scraped(heir) >= {"/in", "/late"}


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
            "DOWNLOADER_MIDDLEWARES": {"tests.components.Drops": 5},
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
    heir = crawl("Unfiltered", start=[])
    heir.wait()
    assert heir.paths == ["/a", "/a"]
    assert page_keys(seen) == []


def test_a_page_is_unfinished_while_its_item_is_in_a_pipeline(site, crawl):
    site.page("/", "/stuck")
    site.page("/stuck", "/child")
    victim = crawl(ITEM_PIPELINES={"tests.components.StuckPipeline": 1}, **SHORT)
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
    # Each run fetches the start URL, and so does the first link to it.
    assert site.visits == dict.fromkeys(site.paths, 1) | {"/page/0": 3}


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
