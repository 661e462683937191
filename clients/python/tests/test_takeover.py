"""A request that another worker takes over is whole: from its copy, or from its parent."""

import signal

import pytest

from harness.processes import wait_for

from .conftest import assert_nothing_left, killed_at, scraped


def test_a_reclaimed_request_is_whole(site, crawl):
    killed_at(site, crawl, ["/api?b=2&a=1"], "Detailed")
    heir = crawl("Detailed")
    heir.wait()
    assert set(site.posts) == {("/api?b=2&a=1", b'{"q": "\\u00e9"}')}
    assert heir.items[-1] == {
        "class": "JsonRequest",
        "header": "yes",
        "label": "kept",
        "meta": repr([{"n": [1, None]}, ("a", {1}), 1]),
    }


@pytest.mark.parametrize("spider", ["CarriesItem", "PassesItem", "CarriesLoader"])
def test_carried_items_are_whole_after_a_stop(site, crawl, seen, spider):
    paths = [f"/{number}" for number in range(200)]
    site.page("/", *paths)
    gates = [site.hold(path) for path in paths]
    first = crawl(spider)
    wait_for(lambda: len(site.visits) > 1, "the first link")
    first.process.send_signal(signal.SIGTERM)
    first.wait_for_log("Closing spider")
    for gate in gates:
        gate.set()
    first.wait("shutdown")
    second = crawl(spider)
    stats = second.wait()
    items = sorted((item["path"], item["carried"]) for item in first.items + second.items)
    assert items == [(path, path) for path in sorted(paths)]
    assert stats["firstseen/reclaimed"] > 150
    assert stats.get("firstseen/replayed") == (1 if spider == "CarriesLoader" else None)
    assert_nothing_left(seen)


def test_a_chain_without_copies_is_replayed_from_the_start(site, crawl, queue, seen):
    site.page("/", "/a")
    site.script("/a", 200, 503, 200)
    site.scripts["/a"][0] = site.scripts["/a"][2] = (200, {}, '<a href="/moved">')
    site.script("/moved", "/b")
    site.page("/b", "/c")
    site.page("/c", "/d")
    killed_at(site, crawl, ["/c"], "Lambdas", **queue)
    heir = crawl("Lambdas", **queue)
    heir.wait()
    assert scraped(heir) >= {"//a/b/c", "//a/b/c/d"}
    assert "//a" not in heir.paths
    assert_nothing_left(seen)


def test_two_requests_for_one_url_are_told_apart(site, crawl, seen):
    site.hold("/api")
    victim = crawl("SameUrlTwice", CONCURRENT_REQUESTS=1, FIRSTSEEN_LEASE_SECONDS=1.5)
    site.await_visit("/api")
    victim.kill()
    heir = crawl("SameUrlTwice")
    heir.wait()
    assert scraped(heir) == {"one", "two"}
    assert_nothing_left(seen)


def test_a_request_past_the_servers_limits_is_made_again(site, crawl, seen):
    killed_at(site, crawl, ["/large", "/long?" + "x" * 20_000], "Awkward", URLLENGTH_LIMIT=0)
    heir = crawl("Awkward", URLLENGTH_LIMIT=0)
    heir.wait()
    assert scraped(heir) >= {"/large", "/long"}
    assert_nothing_left(seen)


def test_a_request_that_cannot_be_made_waits_for_a_run_that_can(site, crawl, seen):
    site.page("/", "/a")
    killed_at(site, crawl, ["/a"], "CarriesLoader")
    site.page("/")
    heir = crawl("CarriesLoader")
    assert heir.wait()["firstseen/failed/not_restored"] == 1
    assert "has not led to it again" in heir.log
    assert [each.payload["url"] for each in seen.set_aside()] == [site.url + "/a"]
    site.page("/", "/a")
    later = crawl("CarriesLoader")
    later.wait()
    assert later.paths == ["/a"]


def test_a_request_that_cannot_be_made_can_be_claimed_by_another_link(site, crawl, seen):
    site.page("/", "/a")
    killed_at(site, crawl, ["/a"], "CarriesLoader")
    site.page("/")
    crawl("CarriesLoader").wait()
    site.page("/older", "/a")
    later = crawl("CarriesLoader", start=["/older"])
    later.wait()
    assert later.paths == ["/a"]
    assert_nothing_left(seen)


def test_a_request_whose_callback_is_gone_is_set_aside(site, crawl, seen):
    killed_at(site, crawl, ["/api?b=2&a=1"], "Detailed")
    heir = crawl()
    heir.wait()
    assert "has no method 'detail'" in heir.log
    assert [each.reason for each in seen.set_aside()] == ["not_restored"]


@pytest.mark.server_env(FIRSTSEEN_MAX_PAYLOAD_BYTES="1024")
def test_a_url_too_long_for_a_payload_is_left_out_of_its_recipe(site, crawl, seen):
    path = "/?" + "b" * 1500
    site.page("/", path)
    killed_at(site, crawl, [path], "CarriesLoader")
    crawl("CarriesLoader").wait()
    assert site.visits[path] == 2
    assert_nothing_left(seen)
