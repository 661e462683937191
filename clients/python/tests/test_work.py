"""The worker's loop, and what ends a lease's `with` block."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import firstseen
from firstseen import Failure, Work, Worked
from harness.processes import PACKAGE, wait_for


@pytest.fixture
def client(server, enter):
    return enter(firstseen.Client(server.url))


@pytest.fixture(params=["blocking", "threads", "coroutine", "async generator"])
def work(request, server):
    """Runs a worker, given a plain function that returns a list of links."""
    options = {"retry_after": 0, "concurrency": 1 if request.param == "blocking" else 3}

    def run(handle, url=server.url, **more):
        async def coroutine(page):
            return await asyncio.to_thread(handle, page)

        async def generator(page):
            for link in await coroutine(page) or ():
                yield link

        async def main(function):
            async with firstseen.AsyncClient(url) as client:
                return await client.work(function, **options | more)

        if request.param in ("blocking", "threads"):
            with firstseen.Client(url) as client:
                return client.work(handle, **options | more)
        return asyncio.run(main(coroutine if request.param == "coroutine" else generator))

    return run


def test_only_the_pages_that_fail_are_set_aside(client, work):
    visits = Counter()

    def handle(page):
        visits[page.key] += 1
        match page.key:
            case "start":
                bad = ["raises", "gone", "flaky", "yields a number", ""]
                return [*bad, *(Work(f"good/{n}", n, "v") for n in range(20))]
            case "raises":
                raise ValueError(page.key)
            case "gone":
                raise Failure("http_410", retry_after=float("inf"), retry=False)
            case "flaky" if visits["flaky"] < 3:
                raise Failure("http_503", retry_after="1ms")
            case "flaky":
                return None
            case "yields a number":
                return [1.5]
        assert (page.key, page.version) == (f"good/{page.payload}", "v")
        return ["start"]

    client.queue(["start"])
    assert work(handle) == Worked(finished=22, failed=13, rejected=1, set_aside=3)
    found = {each.key: (each.attempts, each.reason) for each in client.set_aside()}
    expected = {"raises": (5, "ValueError"), "yields a number": (5, "TypeError")}
    assert found == expected | {"gone": (1, "http_410")}
    assert client.params()["leases"] == 0


def test_workers_share_the_queue(client, work):
    everybody_works = threading.Barrier(3, timeout=60)
    client.queue(["a", "b", "c"])

    def handle(_):
        everybody_works.wait()

    with ThreadPoolExecutor(3) as pool:
        worked = pool.map(lambda _: work(handle, concurrency=1), range(3))
        assert [each.finished for each in worked] == [1, 1, 1]


def test_a_page_that_changes_while_it_is_fetched_is_fetched_again(client, work):
    fetched = []

    def handle(page):
        fetched.append(page.version)
        client.queue(["a"], version="2")

    client.queue(["a"], version="1")
    work(handle)
    assert fetched == ["1", "2"]


def test_a_worker_outlasts_its_lease(client, work, proxy):
    fetched = []

    def handle(page):
        if not fetched:
            proxy.cut_off = True
            wait_for(lambda: client.params()["leases"] == 0, "the lease to lapse")
            proxy.cut_off = False
        fetched.append(page.key)
        return ["b"]

    client.queue(["a"])
    work(handle, proxy.url, lease_ttl=1)
    assert set(fetched) == {"a", "b"}
    assert client.params()["unfinished"] == 0


def test_a_loop_that_crashes_on_one_page_gets_through_all_the_others(client):
    good, fetched = [f"good/{number}" for number in range(50)], set()

    def crawl():
        with client.lease() as lease:
            todo = ["start"] if lease.check_and_add(["start"])[0] else []
            while todo := todo or [each.key for each in lease.reclaim()]:
                page = todo.pop()
                if page == "bad":
                    raise ValueError(page)
                links = [*good[:25], "bad", *good[25:]] if page == "start" else []
                todo += [link for link in links if lease.check_and_add([link])[0]]
                fetched.add(page)
                client.ack([page])

    for _ in range(11):
        with suppress(ValueError):
            crawl()
    assert fetched == {"start", *good}
    assert [each.key for each in client.set_aside()] == ["bad"]


@pytest.mark.parametrize(
    ("error", "attempts"),
    [(KeyboardInterrupt(), 0), (SystemExit(0), 0), (SystemExit(1), 1), (OSError(), 1)],
)
def test_only_a_crash_costs_a_lone_key_an_attempt(client, server, error, attempts):
    async def in_asyncio():
        with suppress(type(error)):
            async with firstseen.AsyncClient(server.url) as client, await client.lease() as lease:
                await lease.check_and_add(["async"])
                raise error

    asyncio.run(in_asyncio())
    with suppress(type(error)), client.lease() as lease:
        lease.check_and_add(["sync"])
        raise error
    assert [each["attempts"] for each in client.lookup(["async", "sync"])] == [attempts] * 2


def test_mistakes_in_the_function_queue_no_junk(client):
    client.queue(["a"])
    for handle in (None, lambda: None, lambda key, payload: None, asyncio.sleep):
        with pytest.raises(TypeError, match="handle"):
            client.work(handle)
    assert client.work(lambda _: {"title": "x"}, retry_after=0) == Worked(failed=5, set_aside=1)
    assert client.params()["count"] == 1


def test_a_failure_takes_a_retry_after_header():
    assert Failure("http_429", "120").retry_after == 120
    assert Failure("http_429", "Fri, 31 Dec 2100 23:59:59 GMT").retry_after > 86400


def test_an_outage_does_not_hide_what_ended_a_with_block(proxy):
    def interrupted():
        with firstseen.Client(proxy.url, retry_for=3600) as client, client.lease():
            proxy.cut_off = True
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()


def test_a_page_that_leaks_a_cancellation_has_failed(client, server):
    async def handle(_):
        raise asyncio.CancelledError

    async def main():
        async with firstseen.AsyncClient(server.url) as client:
            return await client.work(handle, retry_after=0)

    client.queue(["a"])
    assert asyncio.run(main()) == Worked(failed=5, set_aside=1)


SLOW_WORKERS = [
    "firstseen.Client().work(lambda page: print(flush=True) or time.sleep(99))",
    "asyncio.run(firstseen.AsyncClient().work(lambda _: print(flush=True) or asyncio.sleep(99)))",
]


@pytest.mark.parametrize("program", SLOW_WORKERS, ids=["blocking", "asyncio"])
def test_sigterm_gives_the_page_back_and_still_ends_the_process(client, server, program):
    client.queue(["slow"])
    command = [sys.executable, "-c", f"import asyncio, time, firstseen; {program}"]
    env = os.environ | {"FIRSTSEEN_SERVER": server.url}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        worker.terminate()
    assert worker.returncode == -signal.SIGTERM
    (entry,) = client.lookup(["slow"])
    assert (entry["state"], entry["attempts"]) == ("reclaimable", 0)


def test_the_loop_in_the_manual(server):
    manual = (PACKAGE.parents[1] / "docs/python.md").read_text()
    loop = re.search(r"## Lose no work.*?```python\n(.*?)```", manual, re.DOTALL)[1]
    site = """
def fetch_links(url):
    if url.endswith("/bad"):
        raise firstseen.Failure("broken", retry_after=0)
    return [f"https://shop.example/{name}" for name in ["bad", *range(50)]]
"""
    env = os.environ | {"FIRSTSEEN_SERVER": server.url}
    ran = subprocess.run([sys.executable, "-c", site + loop], env=env, capture_output=True)
    assert b"finished=51, failed=5, rejected=0, set_aside=1" in ran.stdout, ran.stderr
