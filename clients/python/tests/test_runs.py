"""What each run fetches again: start URLs, listings, changed pages and failures."""

import pickle
import signal

import pytest
import scrapy
from redis import Redis
from scrapy.settings import Settings

from firstseen.scrapy._claims import _patterns
from harness.processes import scrapy_redis_settings, wait_for

from .conftest import assert_nothing_left, scraped


def visits_of_a_run(site, crawl, *spider, **options):
    site.visits.clear()
    crawl(*spider, **options).wait()
    return site.visits


def test_start_urls_are_fetched_once_in_a_run_and_the_other_workers_wait(site, crawl):
    site.page("/", "/a")
    gate = site.hold("/")
    workers = [crawl() for _ in range(3)]
    wait_for(lambda: sum("Skipping start" in each.log for each in workers) == 2, "two to skip it")
    assert all(worker.running for worker in workers)
    gate.set()
    for worker in workers:
        worker.wait()
    assert site.visits == {"/": 1, "/a": 1}
    assert sum("It joined a run" in worker.log for worker in workers) >= 1


@pytest.mark.parametrize("spider", ["Follow", "FiltersStart", "LogsIn"])
def test_the_next_run_finds_a_new_link_on_the_start_page(site, crawl, spider):
    site.script("/", "/home")
    site.page("/home", "/old")
    assert visits_of_a_run(site, crawl, spider) == {"/": 1, "/home": 1, "/old": 1}
    site.page("/home", "/old", "/new")
    assert visits_of_a_run(site, crawl, spider) == {"/": 1, "/home": 1, "/new": 1}


def test_a_resumed_crawl_skips_the_filtered_start_requests_that_are_done(site, crawl):
    options = {"start": [f"/{number}" for number in range(30)], "CONCURRENT_REQUESTS": 1}
    for crawls in (1, 2):
        crawl("FiltersStart", CLOSESPIDER_PAGECOUNT=10, **options).wait("closespider_pagecount")
        crawl("FiltersStart", **options).wait()
        assert site.visits == dict.fromkeys(options["start"], crawls)


def test_a_run_with_nothing_to_do_says_how_to_start_afresh(site, crawl, seen):
    site.page("/", "/a")
    first = crawl()
    first.wait()
    second = crawl()
    second.wait()
    assert "Nothing was new" not in first.log
    assert "Nothing was new" in second.log
    assert "FIRSTSEEN_SET" in second.log
    seen.remove_prefix(site.url)
    assert visits_of_a_run(site, crawl) == {"/": 1, "/a": 1}


@pytest.mark.parametrize("server", ["folder", "shared store"], indirect=True)
def test_listings_are_fetched_once_in_each_run_and_articles_once_ever(site, crawl, queue):
    options = queue | {"FIRSTSEEN_REVISIT": [r"/news\?page=\d{1,3}$", "/sport$"]}
    pager = [f"/news?page={number}" for number in (1, 2, 3)]
    site.page("/", pager[0], "/sport")
    site.script("/sport", "/sport/")
    site.page("/story/1", "/story/2", *pager)
    for number, path in enumerate(pager):
        site.page(path, *pager, f"/story/{number}")
    listings = dict.fromkeys(["/", "/sport", "/sport/", *pager], 1)
    stories = {f"/story/{number}": 1 for number in range(3)}
    assert visits_of_a_run(site, crawl, **options) == listings | stories
    site.page(pager[2], *pager, "/story/2", "/story/new")
    assert visits_of_a_run(site, crawl, **options) == listings | {"/story/new": 1}


@pytest.mark.parametrize("text", [r"/a\d{1,3}$, [,;]b", r'["/a\\d{1,3}$", "[,;]b"]'])
def test_listings_can_be_named_on_the_command_line(text):
    patterns = _patterns(Settings({"FIRSTSEEN_REVISIT": text}))
    assert [each.pattern for each in patterns] == [r"/a\d{1,3}$", "[,;]b"]


def test_a_spider_that_closes_itself_starts_from_the_top_again(site, crawl):
    site.page("/", "/banned")
    for _ in range(2):
        crawl("FiltersStartAndCloses").wait("banned")
    assert site.visits["/"] == 2


def test_every_worker_logs_in_before_it_takes_a_page(site, crawl, queue):
    site.page("/", *(f"/{number}" for number in range(40)))
    crawl("Session", CLOSESPIDER_PAGECOUNT=4, CONCURRENT_REQUESTS=2, **queue).wait(
        "closespider_pagecount"
    )
    later = crawl("Session", **queue)
    later.wait()
    assert len(later.items) > 30
    assert all(item["is_logged_in"] for item in later.items)


def test_pages_that_redirect_to_an_error_page_fail_with_it(site, crawl, queue, seen):
    paths = [f"/{number}" for number in range(20)]
    site.page("/", *paths)
    for path in paths:
        site.script(path, "/maintenance", 200)
    site.scripts["/maintenance"] = [(301, {"Location": "/maintenance/"}, "")]
    site.script("/maintenance/", 503, 503, 503, 404)
    assert crawl(**queue).wait()["firstseen/failed/redirect_failed"] == 21
    later = crawl(**queue)
    later.wait()
    assert sorted(later.paths) == sorted(["/", *paths])
    assert_nothing_left(seen)
    site.page("/", "/new")
    site.script("/new", "/maintenance")
    site.script("/maintenance/", 503)
    crawl(**queue).wait()
    assert site.url + "/new" in [each.key for each in seen.set_aside()]


def test_an_error_page_that_ends_before_its_redirect_is_forgotten_again(site, crawl, seen):
    hop, error_page = "/maintenance", "/maintenance/"
    site.page("/", "/a")
    site.script("/a", hop, 200)
    site.scripts[hop] = [(301, {"Location": error_page}, "")]
    site.script(error_page, 503, 503, 503, 404)
    crawl().wait()

    del site.visits[hop]
    gate = site.hold(hop)
    later = crawl()
    wait_for(lambda: seen.check([site.url + error_page]) == [False], "the error page's removal")
    gate.set()
    later.wait()

    site.page("/", "/new")
    site.script("/new", hop)
    site.script(error_page, 503)
    crawl().wait()
    assert site.url + "/new" in [each.key for each in seen.set_aside()]


def test_an_errbacks_retry_that_succeeds_leaves_nothing_set_aside(site, crawl, seen):
    site.page("/", "/a")
    site.script("/a", 503, 503, 503, 200)
    worker = crawl("RetriesInErrback")
    worker.wait()
    assert worker.paths == ["/", "/a"]
    assert_nothing_left(seen)


def test_failed_runs_leave_a_start_url_once(site, crawl, seen):
    site.script("/", "/home")
    site.script("/home", 503)
    for _ in range(2):
        crawl().wait()
    assert len(seen.set_aside()) == 1
    site.scripts.pop("/home")
    assert visits_of_a_run(site, crawl) == {"/": 1, "/home": 1}


def test_a_callbacks_own_retries_can_be_used_up(site, crawl, seen):
    site.script("/", 418)
    crawl("RetriesItself").wait()
    assert [each.reason for each in seen.set_aside()] == ["retries_used_up"]


def test_a_file_that_cannot_be_stored_fails_every_page_that_has_it(site, crawl, seen, tmp_path):
    site.page("/", "/a")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/full").write_text("not a folder")
    pipelines = {"scrapy.pipelines.files.FilesPipeline": 1}
    stats = crawl("Files", ITEM_PIPELINES=pipelines, FILES_STORE=str(tmp_path / "files")).wait()
    assert stats["firstseen/failed"] == 2


def test_sitemaps_are_listings(site, crawl):
    def sitemap(path, outer, inner, *links):
        entries = "".join(f"<{inner}><loc>{site.url}{link}</loc></{inner}>" for link in links)
        site.scripts[path] = [(200, {"Content-Type": "text/xml"}, f"<{outer}>{entries}</{outer}>")]

    sitemap("/", "sitemapindex", "sitemap", "/posts.xml")
    for story in ("/old", "/new"):
        sitemap("/posts.xml", "urlset", "url", "/old", story)
        visits = visits_of_a_run(site, crawl, "Sitemaps", FIRSTSEEN_REVISIT="/news")
        assert visits == {"/": 1, "/posts.xml": 1, story: 1}


def test_a_page_is_fetched_again_when_its_version_changes(site, crawl, seen):
    long = "v" * 300
    site.page("/", "/a#1", "/b#1", f"/c#{long}")
    crawl("Versions").wait()
    site.page("/", "/a#1", "/b#1", "/b#2", f"/c#{long}")
    assert visits_of_a_run(site, crawl, "Versions") == {"/": 1, "/b": 1}
    assert seen.lookup([site.url + "/b"])[0]["version"] == "2"


def test_an_empty_version_is_acknowledged_like_any_other(site, crawl, seen):
    site.page("/", "/a")
    assert visits_of_a_run(site, crawl, "Versions", FIRSTSEEN_IDLE_SECONDS=1) == {"/": 1, "/a": 1}
    assert seen.lookup([site.url + "/a"])[0]["version"] == ""


def test_which_pages_are_done_and_which_have_failed(site, crawl, queue, seen, refusing):
    done = ["/404", "/400", "/private", "/dropped-early", "/dropped-late", "/unwanted"]
    site.page("/", *done, "/503", "/403", "/broken", refusing)
    for status in (404, 400, 503, 403):
        site.script(f"/{status}", status)
    site.scripts["/robots.txt"] = [(200, {}, "User-agent: *\nDisallow: /private")]
    worker = crawl(
        ROBOTSTXT_OBEY=True,
        DOWNLOADER_MIDDLEWARES={"tests.components.Drops": 500},
        ITEM_PIPELINES={"tests.components.FailingPipeline": 1},
        **queue,
    )
    assert worker.wait()["firstseen/acked"] == 1 + len(done)
    assert {each.key.removeprefix(site.url): each.reason for each in seen.set_aside()} == {
        "/503": "http_503",
        "/403": "http_403",
        "/broken": "pipeline_error",
        refusing: "download_error",
    }
    assert "are set aside: 4 (download_error: 1, http_403: 1" in worker.log
    site.scripts.clear()
    assert visits_of_a_run(site, crawl, **queue) == {"/": 1, "/503": 1, "/403": 1, "/broken": 1}
    assert [each.key for each in seen.set_aside()] == [refusing]


@pytest.mark.parametrize("middlewares", [{}, {"tests.components.SwallowsErrors": 500}])
def test_the_run_after_a_bug_is_fixed_has_every_item(site, crawl, seen, middlewares):
    site.page("/", "/a")
    site.page("/a", "/b")
    stats = crawl("Raises", SPIDER_MIDDLEWARES=middlewares).wait()
    assert stats["firstseen/failed/callback_error"] == 3
    fixed = crawl()
    fixed.wait()
    assert sorted(fixed.paths) == ["/", "/a", "/b"]
    assert_nothing_left(seen)


def test_items_whose_file_could_not_be_downloaded_are_made_again(site, crawl, seen):
    options = {"ITEM_PIPELINES": {"scrapy.pipelines.files.FilesPipeline": 1}, "FILES_STORE": "f"}
    site.page("/", "/down/a", "/gone/a")
    site.page("/down/a", "/down/b")
    site.script("/down/file.txt", 503, 503, 503, 200)
    site.script("/gone/file.txt", 404)
    assert crawl("Files", **options).wait()["firstseen/failed"] == 2
    later = crawl("Files", **options)
    later.wait()
    assert {item["path"] for item in later.items if item["files"]} == {"/", "/down/a", "/down/b"}
    assert_nothing_left(seen)


CLOSERS = [("Closes", {}), ("ClosesInErrback", {})]
if scrapy.version_info >= (2, 20):
    CLOSERS.append(("Follow", {"DOWNLOADER_MIDDLEWARES": {"tests.components.Bans": 500}}))


@pytest.mark.parametrize(("spider", "options"), CLOSERS)
def test_a_page_that_closes_the_spider_stays_unfinished(site, crawl, seen, spider, options):
    site.page("/", "/banned")
    site.script("/banned", 200 if spider == "Closes" else 404)
    crawl(spider, **options).wait("banned")
    assert seen.lookup([site.url + "/banned"])[0]["state"] == "reclaimable"


def test_an_errback_of_a_failed_download_can_close_the_spider(site, crawl, seen, refusing):
    site.page("/", refusing)
    crawl("ClosesInErrback").wait("banned")
    assert seen.lookup([refusing])[0]["state"] == "reclaimable"


def test_downloads_that_a_second_ctrl_c_cancels_stay_unfinished(site, crawl, seen):
    paths = [f"/{number}" for number in range(12)]
    site.page("/", *paths)
    for path in paths:
        site.hold(path)
    worker = crawl(CONCURRENT_REQUESTS_PER_DOMAIN=8)
    wait_for(lambda: len(site.visits) > 8, "eight downloads")
    for logged in ("Closing spider", "twice"):
        worker.process.send_signal(signal.SIGINT)
        worker.wait_for_log(logged)
    worker.process.wait(60)
    assert seen.params()["unfinished"] == 12


def test_a_set_and_a_queue_of_the_first_release_keep_working(site, crawl, seen, redis):
    """Its keys kept each URL's spelling, and its payloads could be partial."""
    done = ["/q?b=green%20tea&a=/x", "/app#!/cart", "/plain"]
    site.page("/", *done, "/new?b=1&a=2")
    seen.put_set(keys="url", sort_query=True)
    seen.add([site.url + path for path in ["/", *done]])
    payloads = {
        path: {"spider": "site", "url": site.url + path, "callback": "parse", "meta": {"depth": 1}}
        for path in ("/left?a=b%20c", "/queued", "/partial")
    }
    payloads["/partial"]["inexact"] = ["meta['loader']"]
    seen.queue([site.url + path for path in payloads], payloads.values())
    ticket = {"key": site.url + "/queued", "single_use": False, "trail": [site.url + "/queued"]}
    queued = scrapy.Request(site.url + "/queued", meta={"firstseen": ticket}).to_dict()
    with Redis.from_url(redis.url) as store:
        store.zadd("site:requests", {pickle.dumps(queued): 0})
    worker = crawl(**scrapy_redis_settings(redis.url))
    worker.wait()
    assert site.visits == {"/": 1, "/new?b=1&a=2": 1, "/left?a=b%20c": 1, "/queued": 1}
    assert scraped(worker) == {"/", "/new", "/left", "/queued"}
    assert [each.payload["url"] for each in seen.set_aside()] == [site.url + "/partial"]
