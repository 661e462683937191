"""A blocking HTTP/1.1 connection. httptools parses the answers, as http.client is far slower."""

import select
import socket
from collections.abc import Iterator
from contextlib import suppress
from ssl import SSLEOFError

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from . import _http
from ._http import Call, Endpoint

ERRORS = (OSError, HttpParserError, HttpParserUpgrade)


class Connection:
    """Makes one request at a time. After an error it can only be closed."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._socket = socket.create_connection((endpoint.host, endpoint.port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if endpoint.is_tls:
            self._socket = endpoint.trusted.wrap_socket(self._socket, server_hostname=endpoint.host)
        self._parser = HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._await_answer()

    def request(self, call: Call, timeout: float) -> None:
        """Returns once ``status`` and ``retry_after`` are known."""
        if self._socket.gettimeout() != timeout:
            self._socket.settimeout(timeout)
        self._await_answer()
        # A server that refuses a body hangs up without reading it, but its answer can be read.
        with suppress(ConnectionError, SSLEOFError):
            for piece in _http.pieces(self._encode(call)):
                self._socket.sendall(piece)
        while not self.status:
            self._receive()

    def body(self) -> Iterator[bytes]:
        while True:
            yield from self._chunks
            self._chunks.clear()
            if self._is_complete:
                return
            self._receive()

    def is_reusable(self) -> bool:
        """An idle connection is readable once the server has closed it."""
        if not self._keeps_alive:
            return False
        # `select` refuses descriptors above 1023, and Windows has no `poll`.
        if not hasattr(select, "poll"):
            return not select.select([self._socket], [], [], 0)[0]
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(0)

    def close(self) -> None:
        self._socket.close()

    def _encode(self, call: Call) -> bytes:
        endpoint, body = self._endpoint, (call.body or "").encode()
        head = f"{call.method} {endpoint.prefix}{call.path} HTTP/1.1\r\n"
        head += f"Host: {endpoint.authority}\r\nAccept-Encoding: identity\r\n"
        for name, value in endpoint.headers(call).items():
            head += f"{name}: {value}\r\n"
        if body or call.method == "POST":
            head += f"Content-Length: {len(body)}\r\n"
        return f"{head}\r\n".encode() + body

    def _await_answer(self) -> None:
        self.status, self.retry_after = 0, ""
        self._is_complete = self.is_framed = self._keeps_alive = False

    def _receive(self) -> None:
        if data := self._socket.recv(_http.PIECE_BYTES):
            self._parser.feed_data(data)
        elif self.status and not self.is_framed:
            self._is_complete = True
        else:
            raise ConnectionResetError("the connection was closed before the answer was whole")

    # The parser calls the rest.

    def on_message_begin(self) -> None:
        if self.status:
            raise ConnectionError("two answers came to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self.is_framed = True
        elif name == b"retry-after":
            self.retry_after = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        # The real answer follows an informational one.
        if (status := self._parser.get_status_code()) // 100 != 1:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)
