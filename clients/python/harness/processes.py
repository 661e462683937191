"""Starts and stops firstseen, Redis and Scrapy workers."""

import importlib
import json
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]

# Importing these takes longer than most of the tests' crawls, so workers are forked after it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "aiohttp.web",
        "firstseen.scrapy",
        "scrapy.downloadermiddlewares.cookies",
        "scrapy.downloadermiddlewares.retry",
        "scrapy.extensions.telnet",
        "scrapy_redis.spiders",
    ]
)


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def clean_environment():
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("FIRSTSEEN_") and not name.lower().endswith("_proxy")
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(server):
    """Runs a `socketserver` server in a thread."""
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Process:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self.folder = folder
        self.process = None

    def spawn(self, command, **env):
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env=clean_environment() | env
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def running(self):
        return self.process.poll() is None

    def wait_for_log(self, pattern):
        def found():
            running = self.running
            match = re.search(pattern, self.log)
            assert match or running, f"ended without logging {pattern!r}:\n{self.log}"
            return match

        return wait_for(found, f"{pattern!r} in {self.folder}/log")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Firstseen(Process):
    def __init__(self, folder, **env):
        super().__init__(folder)
        usual = PACKAGE.parents[1] / "target/debug/firstseen"
        self.binary = Path(os.environ.get("FIRSTSEEN_BIN", usual)).resolve()
        assert self.binary.is_file(), f"no {self.binary}: run `cargo build`, or set FIRSTSEEN_BIN"
        self.env = env
        self.port = 0
        self.start()

    def start(self):
        """A restart keeps the port and the data."""
        listen = f"127.0.0.1:{self.port}"
        folder = [] if "FIRSTSEEN_STORE" in self.env else ["--data-dir", "data"]
        self.spawn([self.binary, "serve", "--listen", listen, *folder], **self.env)
        found = self.wait_for_log(r"listening on (https?://127\.0\.0\.1:(\d+))")
        self.url, self.port = found[1], int(found[2])


class Redis(Process):
    def __init__(self, folder, *options):
        super().__init__(folder)
        binary = shutil.which("redis-server")
        assert binary, "redis-server is not on PATH"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.spawn(
            [binary, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *options]
        )
        self.wait_for_log("Ready to accept")


def scrapy_redis_settings(url):
    return {
        "SCHEDULER": "scrapy_redis.scheduler.Scheduler",
        "DUPEFILTER_CLASS": "scrapy_redis.dupefilter.RFPDupeFilter",
        "SCHEDULER_PERSIST": True,
        "REDIS_URL": url,
    }


class Fork:
    """A forked process with the methods of `subprocess.Popen`."""

    def __init__(self, function, *arguments):
        self._process = FORKS.Process(target=function, args=arguments)
        self._process.start()
        self.kill = self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.poll() is not None, "the process is still running"
        return self.poll()

    def send_signal(self, number):
        os.kill(self._process.pid, number)


def run_worker(folder, job):
    os.chdir(folder)
    for name in os.environ.keys() - clean_environment().keys():
        del os.environ[name]
    with open("log", "a") as log:
        for output in (1, 2):
            os.dup2(log.fileno(), output)
    importlib.import_module("harness.crawl").crawl(**json.loads(job))


class Worker(Process):
    """Runs a spider, given by its import path, in `harness.crawl`."""

    def __init__(self, folder, spider, settings, **arguments):
        super().__init__(folder)
        job = json.dumps({"spider": spider, "settings": settings, "arguments": arguments})
        (folder / "log").touch()
        self.process = Fork(run_worker, folder, job)

    @property
    def items(self):
        """Those that got through the pipeline, even if the worker was then killed."""
        path = self.folder / "items"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def paths(self):
        return [item["path"] for item in self.items]

    def wait(self, reason="finished"):
        """Waits for the crawl to end for this reason, and returns its stats."""
        wait_for(lambda: not self.running, f"the end of {self.folder}/log", seconds=60)
        assert (self.folder / "stats").exists(), self.log
        stats = json.loads((self.folder / "stats").read_text())
        assert stats.get("finish_reason") == reason, self.log[-4000:]
        return stats
