"""Concurrent calls that share a request, against the real server."""

import asyncio
import queue
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller

import aiohttp
import pytest

import firstseen
from firstseen import _merge
from harness.processes import wait_for


def claim(*keys, **options):
    return methodcaller("check_and_add", keys, **options)


@pytest.fixture
def client(server, enter):
    return enter(firstseen.Client(server.url))


@pytest.fixture(params=["threads", "tasks"])
def together(request, proxy):
    """Makes calls at once, in order, and returns their results or errors."""

    async def in_tasks(calls, options):
        async with firstseen.AsyncClient(proxy.url, **options) as client:
            return await asyncio.gather(*(call(client) for call in calls), return_exceptions=True)

    def in_threads(calls, options):
        # No group is sent until each call has joined one or has ended.
        arrivals, all_there = queue.SimpleQueue(), threading.Event()
        with firstseen.Client(proxy.url, **options) as client, ThreadPoolExecutor(99) as pool:
            join, close = client._merger.join, client._merger.close
            client._merger.join = lambda *arguments: (join(*arguments), arrivals.put(None))[0]
            client._merger.close = lambda group: all_there.wait() and close(group)
            futures = []
            for call in calls:
                futures.append(pool.submit(call, client))
                futures[-1].add_done_callback(arrivals.put)
                arrivals.get()
            all_there.set()
            return [each.exception() or each.result() for each in futures]

    def run(*calls, **options):
        if request.param == "threads":
            return in_threads(calls, options)
        return asyncio.run(in_tasks(calls, options))

    return run


def test_calls_share_a_request_and_the_first_wins_a_key(together, proxy):
    answers = together(claim("a", "b"), claim("b", "c", "c"), claim("a"))
    assert answers == [[True, True], [False, True, False], [False]]
    checks = [methodcaller("check", keys) for keys in (["a", "x"], ["c"])]
    assert together(*checks) == [[True, False], [True]]
    assert len(proxy.requests) == 2


def test_calls_with_other_terms_do_not_share(together, client, proxy):
    queued = [methodcaller("queue", [key], [key * 2]) for key in "de"]
    together(claim("a"), claim("b", ttl="1h"), claim("c", idempotency_key='my "key"'), *queued)
    a, b, _, d, e = client.lookup(list("abcde"))
    assert (list(a), "expires_at" in b) == (["first_seen"], True)
    assert (d["payload"], e["payload"]) == ("dd", "ee")
    assert len(proxy.requests) == 3
    assert client.check_and_add(["c"], idempotency_key='my "key"') == [True]


def test_each_version_of_a_key_is_new_however_the_key_is_spelled(together, client, proxy):
    client.add(["a"])
    first, same, other, mixed = together(
        claim("a", version="1"),
        claim("b", "a", version="1"),
        claim(b"a", version="2"),
        claim("c", "a", versions=["1", "3"]),
    )
    assert (first, same, other, mixed) == ([True], [True, False], [True], [True, True])
    assert (first.changed, same.changed) == ([True], [False, False])
    assert len(proxy.requests) == 1


def test_a_rejected_key_fails_only_its_own_call(together, proxy):
    good, bad, after = together(
        methodcaller("queue", ["a"], [1]),
        methodcaller("queue", ["b", "", "c"], [1, 2, "x" * 70_000]),
        methodcaller("queue", ["c"], [1]),
    )
    assert (good, after) == ([True], [True])
    assert (list(bad.rejected), bad.answers) == ([1, 2], [True, None, None])
    good, bad = together(methodcaller("check", ["a"]), methodcaller("check", ["b", ""]))
    assert (good, list(bad.rejected), bad.answers) == ([True], [1], [True, None])
    assert len(proxy.requests) == 2


@pytest.mark.server_env(FIRSTSEEN_MAX_KEYS="3", FIRSTSEEN_MAX_BODY_BYTES="20KiB")
def test_calls_go_alone_if_their_request_is_too_large(together):
    assert together(claim("a", "b"), claim(*"cdef")) == [[True] * 2, [True] * 4]
    small, large = together(claim("g"), claim("h", "x" * 30_000))
    assert (small, list(large.rejected), large.answers) == ([True], [1], [True, None])


def test_a_request_is_bounded(together, proxy):
    together(*(claim(f"a{n}", f"b{n}") for n in range(3)), batch_size=4)
    together(*(claim(f"c{n}") for n in range(_merge.MOST_MEMBERS + 1)))
    together(*(claim(*[letter * 10_000] * 5) for letter in "def"))
    assert len(proxy.requests) == 6


def test_a_lost_answer_is_asked_for_again(together, proxy):
    proxy.lose_answer = lambda _: len(proxy.requests) == 1
    assert together(claim("a"), claim("a", "b")) == [[True], [False, True]]


@pytest.fixture
def fail_together(together, proxy):
    """Returns the idempotency keys of calls that share a request and get no answer."""

    def run(*calls, has_landed, **options):
        proxy.lose_answer, proxy.cut_off = lambda _: True, not has_landed
        errors = together(*calls, retry_for=0, **options)
        assert {type(each) for each in errors} == {firstseen.Unavailable}
        assert proxy.count(b"/merged") == len(proxy.requests) == has_landed
        return [each.idempotency_key for each in errors]

    return run


@pytest.mark.parametrize("has_landed", [True, False])
def test_one_of_two_repeats_hears_that_their_common_url_is_new(
    fail_together, enter, server, has_landed
):
    client = enter(firstseen.Client(server.url, set="urls"))
    client.put_set(keys="url")
    client.add(["old"])
    calls = [["http://a.example/", "old", "same"], ["HTTP://A.example/#top", "own", "same"]]
    keys = fail_together(*(claim(*each) for each in calls), has_landed=has_landed, set="urls")
    assert all(re.fullmatch("[0-9a-f]{32}", key) for key in keys)
    for _ in range(2):
        second, first = (client.check_and_add(calls[n], idempotency_key=keys[n]) for n in (1, 0))
        assert first == [has_landed, False, has_landed]
        assert second == [not has_landed, True, not has_landed]


@pytest.mark.parametrize("has_landed", [True, False])
def test_a_late_repeat_leaves_the_other_calls_keys_alone(fail_together, client, has_landed):
    calls = claim("mine", version="1"), claim("removed", "changed", version="1")
    key, _ = fail_together(*calls, has_landed=has_landed)
    client.remove(["removed"])
    client.check_and_add(["changed"], version="2")
    assert client.check_and_add(["mine"], version="1", idempotency_key=key) == [True]
    removed, changed = client.lookup(["removed", "changed"])
    assert (removed, changed["version"]) == (None, "2")


def test_the_repeat_of_a_refused_call_claims_only_its_own_keys(together, enter, server):
    error, _ = together(claim("a"), claim("b"), set="later")
    assert isinstance(error, firstseen.UnknownSet)
    client = enter(firstseen.Client(server.url, set="later"))
    client.put_set()
    assert client.check_and_add(["a"], idempotency_key=error.idempotency_key) == [True]
    assert client.check_and_add(["b"]) == [True]


def test_calls_go_alone_to_a_server_that_cannot_merge(together, proxy, site):
    proxy.upstream = site.server_address
    site.script("/sets/default/check-and-add/merged", 404)
    site.scripts["/sets/default/check-and-add"] = [(200, {}, '{"new": [true]}')]
    assert together(claim("a"), claim("b")) == [[True], [True]]


def test_a_merged_answer_of_the_wrong_length_fails_every_call(together, proxy, site):
    proxy.upstream = site.server_address
    site.respond = lambda *_: (200, {}, '{"answers": [{"new": [false]}], "present": [false]}')
    for call in (claim("a"), methodcaller("check", ["a"])):
        assert all("the answer has 1 values" in str(each) for each in together(call, call))


@pytest.mark.parametrize("cancelled", ["a", "b"], ids=["leader", "follower"])
@pytest.mark.parametrize("moment", ["gathering", "connecting", "outage", "sent"])
def test_a_cancelled_call_leaves_the_others_alone(
    client, server, proxy, monkeypatch, cancelled, moment
):
    async def main():
        loop, connect = asyncio.get_running_loop(), aiohttp.TCPConnector.connect
        tries = Counter()

        async def connect_eventfully(*arguments, **options):
            tries["connect"] += 1
            if tries["connect"] == 1 and moment == "outage":
                loop.call_later(0.001, tasks[cancelled].cancel)
                raise ConnectionRefusedError
            if tries["connect"] == 1 and moment == "connecting":
                tasks[cancelled].cancel()
            return await connect(*arguments, **options)

        def cancel_before_the_answer(_):
            loop.call_soon_threadsafe(tasks[cancelled].cancel)
            wait_for(tasks[cancelled].done, "the cancellation")

        monkeypatch.setattr(aiohttp.TCPConnector, "connect", connect_eventfully)
        if moment == "sent":
            proxy.lose_answer = cancel_before_the_answer
        async with firstseen.AsyncClient(proxy.url, retry_for=moment == "outage" and 60) as merging:
            tasks = {key: asyncio.create_task(merging.check_and_add([key])) for key in "abc"}
            if moment == "gathering":
                loop.call_soon(tasks[cancelled].cancel)
            await asyncio.wait(tasks.values())
        assert tasks.pop(cancelled).cancelled()
        assert [each.result() for each in tasks.values()] == [[True], [True]]

    asyncio.run(main())
    assert client.check([cancelled]) == [moment == "sent"]


def test_a_stalled_request_does_not_hold_up_other_threads(enter, proxy):
    client, go_on = enter(firstseen.Client(proxy.url)), threading.Event()
    proxy.lose_answer = lambda request: b"stalled" in request and not go_on.wait(60)
    with ThreadPoolExecutor() as pool:
        stalled = pool.submit(client.check_and_add, ["stalled"])
        wait_for(lambda: proxy.requests, "the first request")
        assert client.check_and_add(["a"]) == [True]
        assert not stalled.done()
        go_on.set()


def test_threads_and_tasks_that_lose_answers_hear_each_key_as_new_once(enter, proxy):
    chance = random.Random(1)
    proxy.socket.listen(128)
    proxy.lose_answer = lambda _: chance.random() < 0.1
    plans = [[chance.sample(range(900), 3) for _ in range(15)] for _ in range(24)]
    plans = [[list(map(str, keys)) for keys in plan] for plan in plans]
    client = enter(firstseen.Client(proxy.url))

    async def in_tasks(plans):
        async def follow(plan):
            return [await merging.check_and_add(keys) for keys in plan]

        async with firstseen.AsyncClient(proxy.url) as merging:
            return await asyncio.gather(*map(follow, plans))

    with ThreadPoolExecutor(12) as pool:
        threaded = pool.map(lambda plan: list(map(client.check_and_add, plan)), plans[12:])
        heard = [*asyncio.run(in_tasks(plans[:12])), *threaded]
    times_new = Counter()
    for plan, answers in zip(plans, heard, strict=True):
        for keys, new in zip(plan, answers, strict=True):
            times_new.update(dict(zip(keys, map(int, new), strict=True)))
    assert set(times_new.values()) == {1}


def test_a_workers_links_and_acknowledgements_share_requests(client, proxy):
    async def main():
        async with firstseen.AsyncClient(proxy.url) as worker:
            return await worker.work(lambda page: [page.key], concurrency=8)

    client.queue(list("abcdefgh"))
    assert asyncio.run(main()).finished == 8
    assert (proxy.count(b"/check-and-add"), proxy.count(b"/ack")) == (1, 1)
