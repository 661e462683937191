"""Claims keys with both clients, and with redis-py on a Redis that syncs every write.

Run it in the environment that `check` makes, with FIRSTSEEN_BIN naming a release build.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import redis
import redis.asyncio
from redis.utils import HIREDIS_AVAILABLE

import firstseen
from harness.processes import Firstseen, Redis, wait_for

CASES = [("asyncio", 16), ("asyncio", 1), ("blocking", 16), ("blocking", 1)]
WORK_CASES = [("asyncio", 16), ("blocking", 16), ("blocking", 1)]
WORK_KEYS = 2000

callers = itertools.count()


def calls(size, seconds):
    """One caller's keys with their right answers. Every second key repeats an earlier one."""
    prefix = f"https://shop.example/category/{next(callers)}/product/"
    deadline = time.perf_counter() + seconds
    for start in itertools.count(0, size):
        if time.perf_counter() > deadline:
            return
        numbers = range(start, start + size)
        keys = [f"{prefix}{n // 4 if n % 2 else n // 2}" for n in numbers]
        yield keys, [n % 2 == 0 for n in numbers]


def checked(answers, expected):
    if answers != expected:
        raise SystemExit(f"wrong answers: {answers}")
    return len(answers)


def pipeline(client, keys):
    commands = client.pipeline(transaction=False)
    for key in keys:
        commands.sadd("seen", key)
    return commands.execute()


def sadd(client, keys):
    return [client.sadd("seen", keys[0])] if len(keys) == 1 else pipeline(client, keys)


async def async_sadd(client, keys):
    return [await client.sadd("seen", keys[0])] if len(keys) == 1 else await pipeline(client, keys)


def in_threads(claim, workloads):
    def caller(workload):
        return sum(checked(claim(keys), expected) for keys, expected in workload)

    with ThreadPoolExecutor(len(workloads)) as pool:
        return sum(pool.map(caller, workloads))


async def in_tasks(claim, workloads):
    async def caller(workload):
        return sum([checked(await claim(keys), expected) for keys, expected in workload])

    return sum(await asyncio.gather(*map(caller, workloads)))


def rate(run):
    start = time.perf_counter()
    return run() / (time.perf_counter() - start)


def compare(drive, claims, concurrency, size, options):
    """The two sides' keys per second in each round, after one that opens the connections."""
    rates = {claim: [] for claim in claims}
    for number in range(options.rounds + 1):
        for claim in claims[:: 1 if number % 2 else -1]:
            workloads = [calls(size, options.seconds) for _ in range(concurrency)]
            rates[claim].append(rate(partial(drive, claim, workloads)))
    return [rates[claim][1:] for claim in claims]


def work_rate(client, work):
    prefix = f"https://shop.example/queue/{next(callers)}/"
    client.queue(f"{prefix}{number}" for number in range(WORK_KEYS))
    return rate(lambda: checked([work().finished], [WORK_KEYS]) * WORK_KEYS)


def sync_every_write(client):
    client.config_set("appendonly", "yes", "appendfsync", "always")

    def is_rewritten():
        state = client.info("persistence")
        return not (state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"])

    wait_for(is_rewritten, "Redis's log")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each side of a round")
    parser.add_argument("--on-redis", action="store_true", help="firstseen uses that Redis too")
    options = parser.parse_args()
    if not HIREDIS_AVAILABLE:
        raise SystemExit("install hiredis, without which redis-py is slower")

    with ExitStack() as stack:
        enter = stack.enter_context
        folder = Path(enter(tempfile.TemporaryDirectory()))
        store = enter(Redis(folder / "redis"))
        redis_client = enter(redis.from_url(store.url))
        sync_every_write(redis_client)
        env = {"FIRSTSEEN_STORE": store.url} if options.on_redis else {}
        server = enter(Firstseen(folder / "firstseen", **env))
        loop = asyncio.new_event_loop()
        stack.callback(loop.close)
        run = loop.run_until_complete
        client = enter(firstseen.Client(server.url))
        async_client, async_redis = (
            firstseen.AsyncClient(server.url),
            redis.asyncio.from_url(store.url),
        )
        for each in (async_client, async_redis):
            stack.callback(lambda each=each: run(each.aclose()))
        sides = {
            "blocking": (in_threads, [client.check_and_add, partial(sadd, redis_client)]),
            "asyncio": (
                lambda *arguments: run(in_tasks(*arguments)),
                [async_client.check_and_add, partial(async_sadd, async_redis)],
            ),
        }

        print("| Client | Callers | Keys per call | Keys per second | redis-py | Ratio | Range |")
        print("|---|---|---|---|---|---|---|")
        for (kind, concurrency), size in itertools.product(CASES, (1, 50)):
            rates, baseline = compare(*sides[kind], concurrency, size, options)
            ratios = [ours / base for ours, base in zip(rates, baseline, strict=True)]
            print(
                f"| {kind} | {concurrency} | {size} | {median(rates):,.0f} "
                f"| {median(baseline):,.0f} | {median(ratios):.2f} "
                f"| {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )

        workers = {
            "blocking": client.work,
            "asyncio": lambda *arguments, **more: run(async_client.work(*arguments, **more)),
        }
        print("\n| `work` | `concurrency` | Keys per second |\n|---|---|---|")
        for kind, concurrency in WORK_CASES:
            # Each page links to itself, so that its links cost a claim.
            work = partial(workers[kind], lambda page: [page.key], concurrency=concurrency)
            rates = [work_rate(client, work) for _ in range(options.rounds)]
            print(f"| {kind} | {concurrency} | {median(rates):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
