"""A TCP proxy on loopback that counts round trips, adds latency and loses answers."""

import select
import socket
import socketserver
import time
from contextlib import suppress


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_port, latency=0.0):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream = ("127.0.0.1", upstream_port)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.latency = latency
        self.requests = []
        """The bytes sent in each round trip."""
        self.cut_off = False
        """While true, nothing gets through."""
        self.lose_answer = lambda request: False
        """If true of a request, it is delivered and answered, and the answer is thrown away."""
        self.answer_limit = None
        """The connection is cut after this many bytes of an answer."""

    def count(self, text):
        return sum(text in request for request in self.requests)


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.upstream) as upstream:
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.relay(self.server, self.request, upstream)

    def relay(self, proxy, client, upstream):
        request, answered = b"", 0
        while True:
            source = select.select([client, upstream], [], [])[0][0]
            data = source.recv(1 << 16)
            if not data or proxy.cut_off:
                return
            if source is client:
                request += data
                upstream.sendall(data)
                continue
            if request:
                proxy.requests.append(request)
                if proxy.lose_answer(request):
                    return
                time.sleep(proxy.latency)
                request, answered = b"", 0
            if proxy.answer_limit is not None and answered + len(data) > proxy.answer_limit:
                client.sendall(data[: proxy.answer_limit - answered])
                return
            answered += len(data)
            client.sendall(data)
