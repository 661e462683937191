"""One try at a call, over aiohttp. It uses no proxy and follows no redirect."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import HttpProcessingError

from . import _http
from ._http import BeforeBody, Call, Endpoint, FailedTry, Reply

_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, asyncio.TimeoutError)


class AsyncTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._is_closed = False
        # Made at the first call, since a session needs a running loop.
        self._session: aiohttp.ClientSession | None = None

    async def send(self, call: Call, before_body: BeforeBody | None = None) -> Reply:
        try:
            async with await self._request(call, before_body) as response:
                body = await response.read()
        except _ERRORS as error:
            return self._endpoint.no_answer(error)
        return self._endpoint.reply(call, response.status, _retry_after(response), body)

    async def stream(self, call: Call) -> AsyncGenerator[bytes, None] | FailedTry:
        opened = await self._open_stream(call)
        return opened if isinstance(opened, FailedTry) else _chunks(opened)

    async def probe(self, call: Call) -> FailedTry | None:
        """Why a stream cannot be opened within the ordinary timeout, or ``None`` if it can."""
        opened = await self._open_stream(call._replace(is_scan=False))
        if isinstance(opened, FailedTry):
            return opened
        opened.close()
        return None

    async def close(self) -> None:
        self._is_closed = True
        if self._session:
            await self._session.close()

    async def _open_stream(self, call: Call) -> aiohttp.ClientResponse | FailedTry:
        try:
            response = await self._request(call, None)
            if response.status == 200:
                return response
            body = await response.read()
        except _ERRORS as error:
            return self._endpoint.no_answer(error)
        return self._endpoint.refusal(call, response.status, _retry_after(response), body)

    def _request(
        self, call: Call, before_body: BeforeBody | None
    ) -> Awaitable[aiohttp.ClientResponse]:
        if self._is_closed:
            raise RuntimeError("the client is closed")
        endpoint = self._endpoint
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=endpoint.trusted, keepalive_timeout=_http.IDLE_SECONDS
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        timeout = endpoint.connect_timeout(call)
        return self._session.request(
            call.method,
            endpoint.origin + endpoint.prefix + call.path,
            data=call.body and _Body(call.body.encode(), timeout, before_body),
            headers=endpoint.headers(call),
            timeout=aiohttp.ClientTimeout(connect=timeout, sock_read=endpoint.read_timeout(call)),
            allow_redirects=False,
        )


class _Body(aiohttp.Payload):
    """aiohttp has no timeout for writing, and starts the one for reading only afterwards."""

    _value: bytes
    _autoclose = True

    def __init__(self, value: bytes, timeout: float, before_body: BeforeBody | None) -> None:
        super().__init__(value, content_type="application/json")
        self._size = len(value)
        self._timeout = timeout
        self._before_body = before_body

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._value.decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        if self._before_body:
            self._before_body()
        # The connection buffers this much without waiting.
        if len(self._value) < _http.PIECE_BYTES // 2:
            return await writer.write(self._value)

        async def flush(piece: bytes) -> None:
            await writer.write(piece)
            await writer.drain()

        for piece in _http.pieces(self._value):
            await asyncio.wait_for(flush(piece), self._timeout)
        return None


async def _chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes, None]:
    async with response:
        try:
            async for chunk in response.content.iter_any():
                yield chunk
        except _ERRORS as error:
            raise _http.StreamCut from error
        if not any(name in response.headers for name in ("Content-Length", "Transfer-Encoding")):
            raise _http.StreamCut(_http.UNFRAMED)


def _retry_after(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("Retry-After", "")
