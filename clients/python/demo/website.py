"""A generated site that counts its visits. `/progress` shows how far a crawl has come."""

import argparse
import json
import random
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Website(ThreadingHTTPServer):
    """Pages `/page/0` and up, each linking to the next and to others picked at random."""

    request_queue_size = 256

    def __init__(self, address=("127.0.0.1", 0), pages=0, links=0, delay=0.0):
        super().__init__(address, Handler)
        self.url = "http://{}:{}".format(*self.server_address)
        self.paths = [f"/page/{number}" for number in range(pages)]
        self.links = links
        self.delay = delay
        self.visits = Counter()
        self.lock = threading.Lock()

    def respond(self, method, path, body):
        """Returns a status, headers and a body."""
        if path not in self.paths:
            return 404, {}, "no such page"
        time.sleep(self.delay)
        number = self.paths.index(path)
        following = self.paths[(number + 1) % len(self.paths)]
        return 200, {}, html(following, *random.Random(number).sample(self.paths, self.links - 1))

    def progress(self):
        with self.lock:
            visits = [self.visits[path] for path in self.paths]
        return {
            "pages": len(visits),
            "missing": visits.count(0),
            "fetched_again": sum(count > 1 for count in visits),
        }

    def handle_error(self, request, client_address):
        """A worker that is killed resets its connections, which is no fault of the site."""


def html(*links):
    return "<html><body>" + "".join(f'<a href="{link}">link</a>' for link in links)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/progress":
            status, headers = 200, {"Content-Type": "application/json"}
            body = json.dumps(self.server.progress()) + "\n"
        else:
            with self.server.lock:
                self.server.visits[self.path] += 1
            status, headers, body = self.server.respond(self.command, self.path, sent)
        self.send_response(status)
        usual = {"Content-Type": "text/html", "Content-Length": len(body.encode())}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--pages", type=int, default=2000)
    parser.add_argument("--links", type=int, default=20, help="on each page")
    parser.add_argument("--delay", type=float, default=0.5, help="seconds for each page")
    options = parser.parse_args()
    address = (options.host, options.port)
    Website(address, options.pages, options.links, options.delay).serve_forever()
