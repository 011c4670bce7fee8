"""HTTP to one server. Every fault of the network leaves here as an `EngineError`, and no redirect is followed.

A token costs one read, one split and one parse. Time-outs share a single timer that a token never touches.
"""

import asyncio
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from engine_adapter import faults
from engine_adapter.codec import dumps, loads
from engine_adapter.contract import End, EngineError, Headers, Json, Step, Stream
from engine_adapter.framing import Framer
from engine_adapter.readers import Reader

MAX_EVENT_BYTES = 16 * 2**20
"""vLLM's first event repeats the prompt's ids: 7 MB for a million tokens."""

_MAX_ERROR_BYTES = 2**20
_KEEP_ALIVE = 2
"""Seconds. Below the 5 after which uvicorn and llama.cpp close an idle connection under us."""

Amend = Callable[[Json, EngineError], Json | None]
"""Given a body and the server's refusal of it, a changed body that the server may take."""


@dataclass(frozen=True, slots=True)
class Timeouts:
    """In seconds."""

    connect: float = 10
    first_token: float = 600
    """Covers queueing, loading a model and the prefill."""
    stall: float = 300


class Transport:
    def __init__(self, url: str, key: str | None, socket: str | None, timeouts: Timeouts, max_event_bytes: int) -> None:
        base = str(URL(url).with_user(None)).rstrip("/")
        self.url = base[:-3] if base.endswith(("/v1", "/v3")) else base
        self.own_headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.timeouts = timeouts
        self.outages = 0
        """How often the server could not be reached. After that it may be another server."""
        self._socket = socket
        self._max_event_bytes = max_event_bytes

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        connector = (
            aiohttp.UnixConnector(self._socket, limit=0, keepalive_timeout=_KEEP_ALIVE)
            if self._socket
            else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        )
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, connect=self.timeouts.connect),
            cookie_jar=aiohttp.DummyCookieJar(),  # One caller's cookie must never reach another's request.
        )

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    async def open(self, method: str, path: str, headers: Headers, **options: Any) -> aiohttp.ClientResponse:
        """Use it under `guard`. `path` is sent as it is."""
        url = URL(self.url + path, encoded=True)
        return await self._session.request(method, url, headers=headers, allow_redirects=False, **options)

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self.outages += 1
            raise self._unreachable(error) from error
        except TimeoutError as error:
            raise _timed_out("The upstream did not answer in time.") from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise faults.broken("The connection to the upstream broke before its reply was complete.") from error

    async def fetch(self, path: str, headers: Headers, body: Json | None = None, *, seconds: float = 0) -> bytes:
        """GET, or POST if there is a body. The default time allows for a server that loads a model to answer."""
        with self.guard():
            async with asyncio.timeout(seconds or self.timeouts.first_token):
                async with await self._request(path, headers, body) as response:
                    return await response.read()

    async def ask(self, path: str, headers: Headers, body: Json | None = None) -> Json:
        """A question about the server or its tokenizer. Our own key stands in where the caller has none."""
        if not any(name.lower() in ("authorization", "x-api-key") for name in headers):
            headers = {**headers, **self.own_headers}
        return parse_object(path, await self.fetch(path, headers, body))

    async def stream(
        self, path: str, body: Json, headers: Headers, reader: Reader, amend: Amend | None = None
    ) -> Stream:
        deadline = monotonic() + self.timeouts.first_token
        with self.guard():
            async with asyncio.timeout(self.timeouts.first_token):
                response = await self._request_amended(path, headers, body, amend)
        framer, read, stall = Framer(self._max_event_bytes), reader.read, self.timeouts.stall
        watchdog = _Watchdog(response.content, deadline, self.timeouts)
        receive = response.content.readany
        steps: list[Step | End] = []
        try:
            with self.guard():
                while True:
                    chunk = await receive()
                    for payload in framer.feed(chunk) if chunk else framer.close():
                        try:
                            if step := read(payload):
                                steps.append(step)
                        except (ValueError, TypeError, LookupError, AttributeError) as error:
                            problem = "sent an event that cannot be read" if chunk else "stopped in mid-event"
                            raise faults.broken(f"The upstream {problem}.") from error
                    if reader.done or not chunk:
                        break
                    if steps:
                        watchdog.deadline = math.inf  # A slow client is not a stalled engine.
                        yield steps
                        steps = []
                        watchdog.deadline = monotonic() + stall
            steps.append(reader.end())
        except EngineError:
            if reader.reason is None:
                if steps:
                    yield steps
                raise
            steps.append(reader.end())  # Only the usage was lost.
        finally:
            watchdog.cancel()
            response.release()  # This closes a connection whose reply is unfinished, which cancels the generation.
        yield steps

    async def _request_amended(
        self, path: str, headers: Headers, body: Json, amend: Amend | None
    ) -> aiohttp.ClientResponse:
        while True:
            try:
                return await self._request(path, headers, body)
            except EngineError as error:
                amended = amend(body, error) if amend else None
                if amended is None or amended == body:
                    raise
                body = amended

    async def _request(self, path: str, headers: Headers, body: Json | None) -> aiohttp.ClientResponse:
        sent = CIMultiDict(headers)
        for name in ("Accept", "Content-Length", "Content-Encoding"):  # These describe the caller's request, not ours.
            sent.popall(name, None)
        sent.update({"Content-Type": "application/json", "Accept-Encoding": "identity"})
        method, data = ("GET", None) if body is None else ("POST", aiohttp.BytesPayload(dumps(body)))
        try:
            response = await self.open(method, path, sent, data=data)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # The server may close a kept connection just as we use it.
            response = await self.open(method, path, sent, data=data)
        if response.status >= 300 or response.content_type == "text/html":
            async with response:
                raise faults.from_response(response.status, response.headers, await _head(response.content))
        return response

    def _unreachable(self, error: OSError) -> EngineError:
        if self._socket:
            message = "The bundled engine is not running. It may be restarting: see the proxy's log."
        else:
            refused = isinstance(getattr(error, "os_error", None), ConnectionError) and error.errno
            cause = os.strerror(refused) if refused else error.strerror or "no answer"
            message = (
                f"Cannot reach the upstream at {self.url} ({cause}). "
                "Check that the server is running, and that --upstream has its address and port."
            )
        return EngineError(502, message, code="upstream_unreachable")


class _Watchdog:
    """Fails the pending read once `deadline` has passed. Its timer wakes about once a period, whatever the traffic."""

    __slots__ = ("_content", "_first_deadline", "_timeouts", "_timer", "deadline")

    def __init__(self, content: aiohttp.StreamReader, deadline: float, timeouts: Timeouts) -> None:
        self._content, self._timeouts = content, timeouts
        self.deadline = self._first_deadline = deadline
        self._sleep()

    def cancel(self) -> None:
        self._timer.cancel()

    def _sleep(self) -> None:
        seconds = min(self.deadline - monotonic(), self._timeouts.stall)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if monotonic() < self.deadline:
            self._sleep()
        elif self.deadline == self._first_deadline:
            message = f"The upstream sent no token within {self._timeouts.first_token:g} s."
            self._content.set_exception(_timed_out(message))
        else:
            self._content.set_exception(_timed_out(f"The upstream stalled: no token for {self._timeouts.stall:g} s."))


def parse_object(path: str, data: bytes) -> Json:
    try:
        value = loads(data)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise faults.broken(f"The upstream's answer to {path} is not a JSON object.")
    return value


def _timed_out(message: str) -> EngineError:
    return EngineError(504, message, code="upstream_timeout")


async def _head(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readexactly(_MAX_ERROR_BYTES)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial
