"""What every fake server shares: scripts, a record of requests, keys, errors, and a pretend model."""

import asyncio
import json
import socket
import struct
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from tests.fakes.script import Refusal, Script
from tests.fakes.vocabulary import Vocabulary


@dataclass
class Seen:
    """One request that the server received. The fields after `body` are filled in only for a generation."""

    path: str
    headers: dict
    body: dict | None
    prompt: str = ""
    prompt_ids: list = field(default_factory=list)
    chunks_sent: int = 0
    disconnected: bool = False
    """The client left before the reply was whole."""


@dataclass
class Output:
    """A script, cut to what the request allows."""

    script: Script
    tokens: list
    """Pairs of id and text. The token that stopped the turn is the last."""
    finish: str
    prompt_tokens: int

    def chunks(self):
        size = self.script.per_chunk
        return [self.tokens[start : start + size] for start in range(0, len(self.tokens), size)]


class Refused(Exception):
    """Raised by a route to answer with an HTTP error, in the server's own shape."""

    def __init__(self, status, message, **details):
        self.status, self.message, self.details = status, message, details


class FakeServer:
    """The base of every fake. Run it with `async with`, or with `in_thread`. If restarted, it takes the same port.

    `requests` holds every request as a `Seen`, and `generations` those that reached the model. With a `key`, the routes
    that the real server protects need it as a bearer token.
    """

    content_type = "text/event-stream"
    public = ("/health", "/metrics")
    """The routes that need no key."""

    def __init__(self, folder, *, model="fake-model", context_length=8192, key=None, port=0, socket=None):
        self.vocabulary = Vocabulary(folder)
        self.model, self.context_length, self.key, self.port, self.socket = model, context_length, key, port, socket
        self.requests, self.generations = [], []
        self.healthy = True
        self.script("Hello!")

    def script(self, *scripts):
        """Set the next replies, one a generation; the last repeats.

        Each is a `Script`, a `Refusal`, a script's output, or a function from the `Seen` request to one of those.
        """
        self._scripts = list(scripts)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    async def disconnect(self, index=-1):
        """Wait until the client has left that generation."""
        async with asyncio.timeout(5):
            while not (self.generations and self.generations[index].disconnected):  # noqa: ASYNC110 (any thread)
                await asyncio.sleep(0.005)

    async def __aenter__(self):
        app = web.Application(middlewares=[self._front], client_max_size=2**28)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        if self.socket:
            await web.UnixSite(self._runner, self.socket).start()
        else:
            await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=2048).start()
            self.port = self._runner.addresses[0][1]
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    @contextmanager
    def in_thread(self):
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()
        asyncio.run_coroutine_threadsafe(self.__aenter__(), loop).result()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(self.__aexit__(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    def routes(self):
        raise NotImplementedError

    def error_body(self, status, message, **details):
        return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status, **details}}

    def error_frames(self, message):
        return [self.error_body(500, message), "[DONE]"]

    def frame(self, event):
        if isinstance(event, bytes):
            return event
        return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()

    async def health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def metrics(self, _):
        return web.Response(text=f"# TYPE fake_requests_total counter\nfake_requests_total {len(self.generations)}\n")

    @web.middleware
    async def _front(self, request, handler):
        body = json.loads(await request.read() or "null") if request.content_type == "application/json" else None
        request[SEEN] = Seen(request.path_qs, request.headers.copy(), body)
        self.requests.append(request[SEEN])
        try:
            protected = self.key and request.path not in self.public
            if protected and request.headers.get("Authorization") != f"Bearer {self.key}":
                raise Refused(401, "Unauthorized")
            return await handler(request)
        except Refused as refused:
            body = self.error_body(refused.status, refused.message, **refused.details)
            return web.json_response(body, status=refused.status)

    async def generate(self, request, prompt_ids, events, *, limit=None, stop_ids=()):
        """Play the next script. `events` turns an `Output` into two lists of events: the chunks, and the ending."""
        seen = request[SEEN]
        seen.prompt_ids, seen.prompt = prompt_ids, self.vocabulary.decode(prompt_ids)
        self.generations.append(seen)
        script = self._scripts.pop(0) if len(self._scripts) > 1 else self._scripts[0]
        script = script(seen) if callable(script) else script
        if isinstance(script, Refusal):
            if script.html:
                return web.Response(status=script.status, text=script.html, content_type="text/html")
            body = self.error_body(script.status, script.message)
            return web.json_response(body, status=script.status, headers=script.headers)
        script = script if isinstance(script, Script) else Script(script)
        chunks, ending = events(self._run_model(script, len(prompt_ids), limit, stop_ids))
        try:
            return await self._send(request, script, chunks, ending)
        except (asyncio.CancelledError, ConnectionError):
            seen.disconnected = True
            raise asyncio.CancelledError from None

    def _run_model(self, script, prompt_tokens, limit, stop_ids):
        vocabulary = self.vocabulary
        parts = [script.output] if isinstance(script.output, str) else script.output
        ids = [id for part in parts for id in (vocabulary.encode(part) if isinstance(part, str) else [part])]
        finish = script.finish
        if finish == "stop" and not script.fault:
            ids.append(vocabulary.eos_id)
        stop = next((at for at, id in enumerate(ids) if id == vocabulary.eos_id or id in stop_ids), None)
        if stop is not None:
            ids, finish = ids[: stop + 1], "stop"
        room = min(limit or self.context_length, self.context_length - prompt_tokens)
        if len(ids) > room:
            ids, finish = ids[:room], "length"
        return Output(script, list(zip(ids, vocabulary.pieces(ids), strict=True)), finish, prompt_tokens)

    async def _send(self, request, script, chunks, ending):
        response = web.StreamResponse(headers={"Content-Type": self.content_type})
        await response.prepare(request)
        await asyncio.sleep(script.delay)
        for chunk in chunks:
            await response.write(self.frame(chunk))
            request[SEEN].chunks_sent += 1
            await asyncio.sleep(script.pause)
        if script.fault == "stall":
            await asyncio.Future()
        if script.fault == "reset":
            await asyncio.sleep(0.05)  # A reset discards what the client has not read yet.
            no_linger = struct.pack("ii", 1, 0)
            request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
            request.transport.abort()
            return response
        ending = {None: ending, "end": [], "error": self.error_frames(script.error)}[script.fault]
        await response.write_eof(b"".join(map(self.frame, ending)))
        return response


SEEN = web.RequestKey("seen", Seen)
