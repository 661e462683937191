"""One try at a call, over http.client. It uses no proxy and follows no redirect."""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from ssl import SSLEOFError
from typing import Any

from . import _http
from ._http import BeforeBody, Call, Endpoint, FailedTry, Reply

_ERRORS = (OSError, HTTPException)


class _Connection(HTTPConnection):
    """Writes a request's headers with its body, so that the server wakes once."""

    _unsent = b""

    def send(self, data: Any) -> None:
        self._unsent += data
        if len(self._unsent) >= _http.PIECE_BYTES:
            self.flush()

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, b""
        super().send(unsent)


class _TlsConnection(_Connection, HTTPSConnection):
    pass


class Transport:
    """Threads may share it: each try has a connection to itself."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.is_closed = False
        self._endpoint = endpoint
        # Each with the process that used it last, and when.
        self._idle: deque[tuple[_Connection, int, float]] = deque()

    def send(self, call: Call, before_body: BeforeBody | None = None) -> Reply:
        connection = self._take()
        try:
            response = self._request(connection, call, before_body)
            body = response.read()
        except BaseException as error:
            connection.close()
            if isinstance(error, _ERRORS):
                return self._endpoint.no_answer(error)
            raise
        self._idle.append((connection, os.getpid(), time.monotonic()))
        if self.is_closed:
            self.close()
        return self._endpoint.reply(response.status, _retry_after(response), body)

    def stream(self, call: Call) -> Generator[bytes, None, None] | FailedTry:
        connection = self._take()
        try:
            response = self._request(connection, call, None)
            if response.status == 200:
                return _chunks(connection, response)
            failed = self._endpoint.refusal(
                response.status, _retry_after(response), response.read()
            )
        except _ERRORS as error:
            failed = self._endpoint.no_answer(error)
        connection.close()
        return failed

    def close(self) -> None:
        self.is_closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def _take(self) -> _Connection:
        if self.is_closed:
            raise RuntimeError("the client is closed")
        with suppress(IndexError):
            while True:
                connection, process, since = self._idle.pop()
                # After a fork, parent and child must not read each other's answers.
                is_fresh = process == os.getpid() and time.monotonic() - since < _http.IDLE_SECONDS
                if is_fresh and connection.sock and not _is_readable(connection.sock):
                    return connection
                connection.close()
        endpoint = self._endpoint
        if endpoint.is_tls:
            return _TlsConnection(endpoint.host, endpoint.port, context=endpoint.trusted)
        return _Connection(endpoint.host, endpoint.port)

    def _request(
        self, connection: _Connection, call: Call, before_body: BeforeBody | None
    ) -> HTTPResponse:
        timeout = call.timeout or self._endpoint.timeout
        if connection.sock is None:
            connection.timeout = timeout
            connection.connect()
        elif connection.sock.gettimeout() != timeout:
            connection.sock.settimeout(timeout)
        if before_body:
            before_body()
        headers, pieces = self._endpoint.headers(call), None
        if call.body is not None:
            body = call.body.encode()
            headers["Content-Length"], pieces = str(len(body)), _http.pieces(body)
        # A server that refuses a body hangs up without reading it, but its answer can be read.
        with suppress(ConnectionError, SSLEOFError):
            connection.request(call.method, self._endpoint.prefix + call.path, pieces, headers)
            connection.flush()
        return connection.getresponse()


def _chunks(connection: _Connection, response: HTTPResponse) -> Generator[bytes, None, None]:
    with closing(connection), response:
        try:
            while chunk := response.read1(_http.PIECE_BYTES):
                yield chunk
            # `read1` notices the cut of a chunked body, but not that of one with a length.
            if response.length:
                raise IncompleteRead(b"", response.length)
        except _ERRORS as error:
            raise _http.cut_short(error) from error


def _retry_after(response: HTTPResponse) -> str:
    return response.headers.get("Retry-After", "")


def _is_readable(idle: socket.socket) -> bool:
    """An idle connection is readable once the server has closed it."""
    # `select` refuses descriptors above 1023, and Windows has no `poll`.
    if not hasattr(select, "poll"):
        return bool(select.select([idle], [], [], 0)[0])
    poll = select.poll()
    poll.register(idle, select.POLLIN)
    return bool(poll.poll(0))
