"""One try at a call, over a pool of connections. It uses no proxy and follows no redirect."""

import os
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress

from . import _http
from ._connection import ERRORS, Connection
from ._http import BeforeBody, Call, Endpoint, FailedTry, Reply


class Transport:
    """Threads may share it: each try has a connection to itself."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.is_closed = False
        self._endpoint = endpoint
        # Each with the process that used it last, and when.
        self._idle: deque[tuple[Connection, int, float]] = deque()

    def send(self, call: Call, before_body: BeforeBody | None = None) -> Reply:
        try:
            return self._reply(call, self._request(call, before_body))
        except ERRORS as error:
            return self._endpoint.no_answer(error)

    def stream(self, call: Call) -> Generator[bytes, None, None] | FailedTry:
        opened = self._open_stream(call)
        return opened if isinstance(opened, FailedTry) else _chunks(opened)

    def probe(self, call: Call) -> FailedTry | None:
        """Why a stream cannot be opened within the ordinary timeout, or ``None`` if it can."""
        opened = self._open_stream(call._replace(is_scan=False))
        if isinstance(opened, FailedTry):
            return opened
        opened.close()
        return None

    def close(self) -> None:
        self.is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _open_stream(self, call: Call) -> Connection | FailedTry:
        try:
            connection = self._request(call, None)
            if connection.status == 200:
                return connection
            with closing(connection):
                body = b"".join(connection.body())
        except ERRORS as error:
            return self._endpoint.no_answer(error)
        return self._endpoint.refusal(call, connection.status, connection.retry_after, body)

    def _request(self, call: Call, before_body: BeforeBody | None) -> Connection:
        endpoint = self._endpoint
        connection = self._take_idle() or Connection(endpoint, endpoint.connect_timeout(call))
        try:
            if before_body:
                before_body()
            connection.request(call, endpoint.read_timeout(call))
        except BaseException:
            connection.close()
            raise
        return connection

    def _reply(self, call: Call, connection: Connection) -> Reply:
        try:
            body = b"".join(connection.body())
        except BaseException:
            connection.close()
            raise
        reply = self._endpoint.reply(call, connection.status, connection.retry_after, body)
        self._idle.append((connection, os.getpid(), time.monotonic()))
        if self.is_closed:
            self.close()
        return reply

    def _take_idle(self) -> Connection | None:
        if self.is_closed:
            raise RuntimeError("the client is closed")
        with suppress(IndexError):
            while True:
                connection, process, since = self._idle.pop()
                # After a fork, parent and child must not read each other's answers.
                is_fresh = process == os.getpid() and time.monotonic() - since < _http.IDLE_SECONDS
                if is_fresh and connection.is_reusable():
                    return connection
                connection.close()
        return None


def _chunks(connection: Connection) -> Generator[bytes, None, None]:
    with closing(connection):
        try:
            yield from connection.body()
        except ERRORS as error:
            raise _http.StreamCut from error
        if not connection.is_framed:
            raise _http.StreamCut(_http.UNFRAMED)
