"""HTTP to one server. Every network error leaves here as an `EngineError`, and no redirect is followed.

A token costs one read, one split and one parse.
"""

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from time import monotonic

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from engine_adapter.contract import End, Headers, ReplyInfo, Step, Stream
from engine_adapter.errors import UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE, EngineError, upstream_error
from engine_adapter.json_text import Json, dumps_for_server, loads
from engine_adapter.wire.connection_pool import connection_pool
from engine_adapter.wire.error_replies import error_from_response
from engine_adapter.wire.event_splitter import EventSplitter
from engine_adapter.wire.fast_path import ChunkFastPath
from engine_adapter.wire.limits import MAX_HEADER_BYTES
from engine_adapter.wire.readers import EventReader
from engine_adapter.wire.timeouts import Timeouts, Watchdog

_MAX_ERROR_BYTES = 2**20
_SMALL_ANSWER_BYTES = 2**16
_MEMORY_PER_ANSWER_BYTE = 12
"""A large answer is a list of ids, which takes about this many times its size once it is parsed."""
_NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError)
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What a reader raises on an event of an unexpected shape."""
_NO_ANSWER = "The upstream did not answer in time (--connect-timeout for its probes, --first-token-timeout otherwise)."

Amend = Callable[[Json, EngineError], Json | None]
"""Given a body and the server's refusal of it, returns a changed body that the server may take, or None."""
Reserve = Callable[[int], None]
"""Called with the bytes of memory that the current request is about to need. It raises if there is no room."""


class Transport:
    """The connections to one server, and the ways to send it a request."""

    def __init__(
        self, url: str, key: str | None, socket: str | None, timeouts: Timeouts, max_event_bytes: int, reserve: Reserve
    ) -> None:
        address = URL(url).with_user(None)
        self.url = str(address.origin()) + re.sub(r"(/v[13])?/*$", "", address.raw_path, count=1)
        self.own_headers = {"Authorization": f"Bearer {key}"} if key else {}
        """Our own credential, from --upstream-key. Empty if there is none."""
        self.timeouts = timeouts
        self.outages = 0
        """How often the server could not be reached. After an outage, another server may have the address."""
        self.reuses_connections = True
        """`Upstream` sets it from the adapter, once it knows the server's kind."""
        self._socket = socket
        self._scheme_advice = " If it speaks plain HTTP, use http://." if address.scheme == "https" else ""
        self._max_event_bytes, self._reserve = max_event_bytes, reserve

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=connection_pool(self._socket),
            timeout=aiohttp.ClientTimeout(total=None, connect=self.timeouts.connect),
            read_bufsize=2**16,  # aiohttp buffers up to twice this for a client that reads slowly.
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
            cookie_jar=aiohttp.DummyCookieJar(),  # One caller's cookie must never reach another's request.
        )

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    async def open(self, method: str, path: str, headers: Headers, data: bytes | None) -> aiohttp.ClientResponse:
        """Send a request with its path, headers and body unchanged. Call it, and read the response, under `guard`."""
        if not self.reuses_connections:
            headers = CIMultiDict(headers, Connection="close")
        url, payload = URL(self.url + path, encoded=True), aiohttp.BytesPayload(data) if data else None
        return await self._session.request(method, url, headers=headers, data=payload, allow_redirects=False)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn the network errors of the block into `EngineError`."""
        try:
            yield
        except _NETWORK_ERRORS as error:
            raise self._as_engine_error(error) from error

    async def fetch(self, path: str, headers: Headers, body: Json | None = None, *, seconds: float = 0) -> bytes:
        """GET, or POST if there is a body. The default timeout allows for a server that must load a model to answer."""
        with self.guard():
            async with asyncio.timeout(seconds or self.timeouts.first_token):
                async with await self._request(path, headers, body) as response:
                    return await response.read()

    async def ask(self, path: str, headers: Headers, body: Json | None = None) -> Json:
        """`fetch` a JSON object about the server or its tokenizer. Our own key is sent if the caller has none."""
        if not any(name.lower() in ("authorization", "x-api-key") for name in headers):
            headers = {**headers, **self.own_headers}
        answer = await self.fetch(path, headers, body)
        if len(answer) > _SMALL_ANSWER_BYTES:
            self._reserve(len(answer) * _MEMORY_PER_ANSWER_BYTE)
        return parse_object(path, answer)

    async def stream(
        self,
        path: str,
        body: Json,
        headers: Headers,
        reader: EventReader,
        amend: Amend | None = None,
        interval: int = 1,
    ) -> Stream:
        """POST a request for a generation, and yield what `reader` makes of its events.

        If the server was asked to put `interval` tokens in each event, the stall timeout grows by that factor, up to
        the timeout for the first token.
        """
        deadline = monotonic() + self.timeouts.first_token
        whole = None
        with self.guard():
            async with asyncio.timeout(self.timeouts.first_token):
                response = await self._request_amended(path, headers, body, amend, reader.reply_info)
                if not body.get("stream") and response.content_type == "application/json":
                    async with response:
                        whole = await _read_at_most(response.content, self._max_event_bytes + 1)
        if whole is not None:
            yield self.read_whole(whole, reader)
            return
        splitter, read = EventSplitter(self._max_event_bytes), reader.read
        stall = max(self.timeouts.stall, min(self.timeouts.stall * interval, self.timeouts.first_token))
        content = ChunkFastPath(response)
        watchdog = Watchdog(content, deadline, self.timeouts)
        steps: list[Step | End] = []
        try:
            while not reader.done:
                try:
                    chunk = (content.is_open and await content.next_chunk()) or await content.read()
                except _NETWORK_ERRORS as error:
                    if reader.reason:
                        break  # The finish reason has come, so only the usage is lost.
                    raise self._as_engine_error(error) from error
                for payload in splitter.feed(chunk) if chunk else splitter.close():
                    try:
                        if step := read(payload):
                            steps.append(step)
                    except _UNREADABLE as error:
                        problem = "sent an event that cannot be read" if chunk else "stopped in mid-event"
                        raise upstream_error(f"The upstream {problem}.") from error
                if not chunk:
                    break
                if steps and not reader.done:
                    watchdog.deadline = math.inf  # A slow client is not a stalled engine.
                    yield steps
                    steps = []
                    watchdog.deadline = monotonic() + stall
            steps.append(reader.end())
        except EngineError:
            if steps:
                yield steps
            raise
        finally:
            watchdog.cancel()
            content.close()
            response.release()  # This closes a connection whose reply is unfinished, which cancels the generation.
        yield steps

    def read_whole(self, reply: bytes, reader: EventReader) -> list[Step | End]:
        """Read an unstreamed reply as one event. It is not split, since its JSON may be on many lines."""
        if len(reply) > self._max_event_bytes:
            raise upstream_error(
                f"The upstream's reply has more than {self._max_event_bytes} bytes (--max-event-bytes)."
            )
        try:
            return [*filter(None, [reader.read(reply)]), reader.end()]
        except _UNREADABLE as error:
            raise upstream_error("The upstream sent a reply that cannot be read.") from error

    async def _request_amended(
        self, path: str, headers: Headers, body: Json, amend: Amend | None, reply_info: ReplyInfo
    ) -> aiohttp.ClientResponse:
        """Send the request, and after each refusal an amended one, until `amend` has nothing new to try."""
        refused: list[Json] = []
        while True:
            try:
                return await self._request(path, headers, body, reply_info)
            except EngineError as error:
                refused.append(body)
                amended = amend(body, error) if amend else None
                if amended is None or amended in refused:
                    raise
                body = amended

    async def _request(
        self, path: str, headers: Headers, body: Json | None, reply_info: ReplyInfo | None = None
    ) -> aiohttp.ClientResponse:
        """Send JSON, and raise unless the response is a success."""
        sent = CIMultiDict(headers)
        sent.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        response = await self.open(
            "GET" if body is None else "POST", path, sent, None if body is None else dumps_for_server(body)
        )
        if reply_info:
            reply_info.headers = list(response.headers.items())
        if response.status >= 300 or response.content_type == "text/html":
            async with response:
                raise error_from_response(
                    response.status, response.headers, await _read_at_most(response.content, _MAX_ERROR_BYTES)
                )
        return response

    def _as_engine_error(self, error: Exception) -> EngineError:
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            self.outages += 1
            return self._unreachable(error)
        if isinstance(error, TimeoutError):
            return EngineError(504, str(error) or _NO_ANSWER + self._scheme_advice, code=UPSTREAM_TIMEOUT)
        return upstream_error("The connection to the upstream broke before its reply was complete.")

    def _unreachable(self, error: OSError) -> EngineError:
        if self._socket:
            message = "The bundled engine is not running. It may be restarting: see the proxy's log."
        else:
            cause = error.strerror or "no answer"
            if isinstance(getattr(error, "os_error", None), ConnectionError) and error.errno:
                cause = os.strerror(error.errno)  # asyncio's own text for it is "Connect call failed".
            message = (
                f"Cannot reach the upstream at {self.url} ({cause}). "
                "Check that the server is running, and that --upstream has its address and port." + self._scheme_advice
            )
        return EngineError(502, message, code=UPSTREAM_UNREACHABLE)


def parse_object(path: str, data: bytes) -> Json:
    try:
        value = loads(data)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise upstream_error(f"The upstream's answer to {path} is not a JSON object.")
    return value


async def _read_at_most(content: aiohttp.StreamReader, size: int) -> bytes:
    """The first `size` bytes of a body, or all of a shorter one."""
    try:
        return await content.readexactly(size)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
