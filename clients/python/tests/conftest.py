import itertools
import os
import socket
import threading
from contextlib import ExitStack

import pytest

import firstseen
from demo.website import Website, html
from harness.processes import Firstseen, Redis, Worker, scrapy_redis_settings, serving, wait_for
from harness.proxy import Proxy

STOCK = {"ADDONS": {}}
SHORT = {"FIRSTSEEN_LEASE_SECONDS": 1.5}


def assert_nothing_left(seen):
    params = seen.params()
    assert (params["unfinished"], params["set_aside"], params["leases"]) == (0, 0, 0)


def page_keys(seen):
    """Without the records of runs and of start URLs."""
    return sorted(key for key in seen.export() if key[:4] == "http" and ":start:" not in key)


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


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith("FIRSTSEEN_") and name != "FIRSTSEEN_BIN":
            monkeypatch.delenv(name)


@pytest.fixture
def enter():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(request, enter, tmp_path):
    """Takes its environment from the test's `server_env` mark, and its store from a parameter."""
    mark = request.node.get_closest_marker("server_env")
    env = dict(mark.kwargs if mark else {})
    if getattr(request, "param", None) == "shared store":
        store = Redis(tmp_path / "store", "--appendonly", "yes", "--appendfsync", "always")
        env["FIRSTSEEN_STORE"] = enter(store).url
    return enter(Firstseen(tmp_path / "server", **env))


@pytest.fixture
def proxy(server, enter):
    return enter(serving(Proxy(server.port)))


@pytest.fixture
def redis(enter, tmp_path):
    return enter(Redis(tmp_path / "redis"))


@pytest.fixture(params=["own queue", "scrapy-redis"])
def queue(request):
    """The settings for each of the two schedulers."""
    if request.param == "own queue":
        return {}
    return scrapy_redis_settings(request.getfixturevalue("redis").url)


class ScriptedSite(Website):
    """Answers as a test tells it to, and with a page without links where it is told nothing."""

    def __init__(self):
        super().__init__()
        self.scripts = {}
        self.gates = {}
        self.posts = []
        self.fallback = lambda path: html()

    def generate(self, pages, links, delay=0.0):
        self.paths = [f"/page/{number}" for number in range(pages)]
        self.links, self.delay = links, delay

    def page(self, path, *links):
        self.scripts[path] = [(200, {}, html(*links))]

    def script(self, path, *answers):
        """One for each visit, the last repeating: a status, or a path to redirect to."""
        self.scripts[path] = [
            (each, {}, html()) if isinstance(each, int) else (302, {"Location": each}, "")
            for each in answers
        ]

    def hold(self, path):
        """The first visit gets no answer until the returned event is set."""
        return self.gates.setdefault(path, threading.Event())

    def await_visit(self, *paths):
        wait_for(lambda: all(self.visits[path] for path in paths), f"visits to {paths}")

    def respond(self, method, path, body):
        visit = self.visits[path]
        if method == "POST":
            self.posts.append((path, body))
        if visit == 1 and path in self.gates:
            self.gates[path].wait()
        if path in self.paths:
            return super().respond(method, path, body)
        answers = self.scripts.get(path) or [(200, {}, self.fallback(path))]
        return answers[min(visit, len(answers)) - 1]


@pytest.fixture
def site(enter):
    site = enter(serving(ScriptedSite()))
    yield site
    for gate in site.gates.values():
        gate.set()


@pytest.fixture
def refusing(enter):
    """The URL of a port that is ours, and refuses connections."""
    unheard = enter(socket.socket())
    unheard.bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{unheard.getsockname()[1]}/refused"


@pytest.fixture
def crawl(server, site, enter, tmp_path):
    """Starts a worker with the add-on. Upper-case options are settings, others the spider's."""
    numbers = itertools.count()

    def start(spider="Follow", start=("/",), **options):
        settings = {
            "ADDONS": {"firstseen.scrapy.Addon": 0},
            "FIRSTSEEN_SERVER": server.url,
        } | {name: value for name, value in options.items() if name.isupper()}
        arguments = {name: value for name, value in options.items() if name.islower()}
        folder = tmp_path / f"worker-{next(numbers)}"
        urls = [site.url + each if each.startswith("/") else each for each in start]
        spider = spider if "." in spider else f"tests.spiders.{spider}"
        return enter(Worker(folder, spider, settings, start_urls=urls, **arguments))

    return start


@pytest.fixture
def seen(server, enter):
    """A client for the set that the test spiders use."""
    return enter(firstseen.Client(server.url, set="site"))
