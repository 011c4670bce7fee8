"""The routes of the three dialects. Each reads the body, prepares a job, then streams its events or collects them.

An `ApiError` that leaves a handler becomes a reply in `error_replies.py`. Once a stream is open, an error is sent as
the stream's last event instead.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from aiohttp import web

from engine_adapter import Headers, Json
from proxy.backends import Backend, Backends
from proxy.dialects import chat, messages, responses
from proxy.dialects.writer import TranslatedRequest, Writer, join_text_events
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, TurnFailure
from proxy.job import Job
from proxy.offload import offloaded
from proxy.reply import ReplyEvent
from proxy.request import Request
from proxy.server import body, request_keys
from proxy.server.admission import shrink_lease, shutdown_cutoff
from proxy.server.error_replies import json_response
from proxy.server.event_stream import EventStream
from proxy.settings import Settings
from proxy.store import Store

log = logging.getLogger(__name__)


def routes(backends: Backends, store: Store, settings: Settings) -> list[web.RouteDef]:
    api = _DialectRoutes(backends, store, settings)
    return [
        web.post("/v1/chat/completions", api.chat),
        web.post("/v1/responses", api.create_response),
        web.post("/v1/responses/input_tokens", api.count_input_tokens),
        web.get("/v1/responses/{id}", api.get_response),
        web.get("/v1/responses/{id}/input_items", api.list_input_items),
        web.delete("/v1/responses/{id}", api.delete_response),
        web.post("/v1/messages", api.messages),
        web.post("/v1/messages/count_tokens", api.count_tokens),
    ]


class _DialectRoutes:
    """The handlers of the Chat, Responses and Messages routes."""

    def __init__(self, backends: Backends, store: Store, settings: Settings) -> None:
        self._backends, self._store, self._settings = backends, store, settings

    async def chat(self, http_request: web.Request) -> web.StreamResponse:
        return await self._answer(http_request, await self._translate(http_request, chat.read))

    async def messages(self, http_request: web.Request) -> web.StreamResponse:
        return await self._answer(http_request, await self._translate(http_request, messages.read))

    async def count_tokens(self, http_request: web.Request) -> web.Response:
        await self._authorize(http_request)
        request, _ = await self._translate(http_request, messages.read_for_counting)
        return json_response({"input_tokens": await self._count(http_request, request)})

    async def create_response(self, http_request: web.Request) -> web.StreamResponse:
        translation, truncating = await self._translate_response(http_request)
        with _responses_field_names():
            try:
                return await self._answer(http_request, translation)
            except ApiError as overflow:
                if overflow.code != CONTEXT_LENGTH_EXCEEDED or truncating is None:
                    raise
                try:
                    return await self._answer(http_request, truncating)
                except ApiError as error:
                    # An engine that cannot truncate refuses with 400. The client should hear the first error.
                    raise (overflow if error.status == 400 else error) from None

    async def count_input_tokens(self, http_request: web.Request) -> web.Response:
        await self._authorize(http_request)
        translation, _ = await self._translate_response(http_request)
        with _responses_field_names():
            count = await self._count(http_request, translation.request)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def list_input_items(self, http_request: web.Request) -> web.Response:
        await self._authorize(http_request)
        response_id, stored = http_request.match_info["id"], self._stored_responses(http_request)
        return json_response(await responses.list_input_items(response_id, http_request.query, stored))

    async def get_response(self, http_request: web.Request) -> web.Response:
        await self._authorize(http_request)
        if http_request.query.get("stream") == "true":
            raise ApiError(400, "A stored response cannot be streamed again.", param="stream")
        return json_response(await self._stored_responses(http_request).response(http_request.match_info["id"]))

    async def delete_response(self, http_request: web.Request) -> web.Response:
        await self._authorize(http_request)
        response_id = http_request.match_info["id"]
        await self._stored_responses(http_request).delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    def _stored_responses(self, http_request: web.Request) -> responses.StoredResponses:
        return responses.StoredResponses(self._store, http_request.headers, self._settings.max_body_bytes)

    async def _authorize(self, http_request: web.Request) -> None:
        """Ask the upstream whether it accepts the caller, since the route will not call the upstream otherwise.

        With several backends there is no one upstream to ask. Stored responses are safe even so: a caller finds only
        those made with the same key, which some backend accepted.
        """
        if self._backends.only:
            backend = await self._backends.find(None)
            await backend.upstream.authorize(backend.headers(http_request[request_keys.CALLER_HEADERS]))

    async def _translate(
        self, http_request: web.Request, read: Callable[[Json], TranslatedRequest]
    ) -> TranslatedRequest:
        data = await body.read_json(http_request, self._settings)
        cost = http_request[body.COST]
        return await offloaded(lambda: read(data), size=cost.size, values=cost.values)

    async def _translate_response(
        self, http_request: web.Request
    ) -> tuple[TranslatedRequest, TranslatedRequest | None]:
        """The second translation is for a retry with the prompt truncated, if the request allows that."""
        data = await body.read_json(http_request, self._settings)
        stored = self._stored_responses(http_request)
        cost = http_request[body.COST]
        translation = await responses.read(data, cost.once_parsed, stored)
        http_request[body.COST] = cost.with_stored(stored.bytes_read)
        return translation, responses.with_truncation(data, translation)

    async def _resolve_backend(self, http_request: web.Request, request: Request) -> tuple[Backend, Request, Headers]:
        """The backend for the request's model, and the request and headers as that backend needs them."""
        body.reserve_for_calls(request, self._settings)
        backend = await self._backends.find(request.model)
        if backend.name:
            http_request[request_keys.MODEL] = backend.name
            request = replace(request, model=backend.model_for(request.model))
        return backend, request, backend.headers(http_request[request_keys.CALLER_HEADERS])

    async def _count(self, http_request: web.Request, request: Request) -> int:
        backend, request, headers = await self._resolve_backend(http_request, request)
        if not self._backends.only:
            await backend.upstream.authorize(headers)
        return await backend.gateway.count_tokens(request, headers)

    async def _answer(self, http_request: web.Request, translation: TranslatedRequest) -> web.StreamResponse:
        backend, request, headers = await self._resolve_backend(http_request, translation.request)

        async def prepare_and_run() -> web.StreamResponse:
            job = http_request[request_keys.JOB] = await backend.gateway.prepare(request, headers)
            shrink_lease(http_request, request.n)
            if request.stream:
                return await _stream(http_request, job, translation.make_writer(job), backend.settings.keep_alive)
            return await _collect(http_request, job, translation.make_writer(job), request.n)

        return await backend.gateway.with_model_fallback(request, headers, prepare_and_run)


@contextmanager
def _responses_field_names() -> Iterator[None]:
    """Errors name a request's fields as Chat does. This gives them the Responses API's names."""
    try:
        yield
    except ApiError as error:
        error.param = responses.FIELD_NAMES.get(error.param or "", error.param)
        raise


async def _collect(http_request: web.Request, job: Job, writer: Writer, n: int) -> web.Response:
    choices: list[list[ReplyEvent]] = [[] for _ in range(n)]

    async def emit(choice: int, events: list[ReplyEvent]) -> None:
        choices[choice] += events

    try:
        await job.run(emit)
    except TurnFailure as failure:
        http_request[request_keys.ERROR] = failure
        return json_response(await writer.failed([join_text_events(events) for events in choices], failure))
    return json_response(await writer.whole([join_text_events(events) for events in choices]))


async def _stream(http_request: web.Request, job: Job, writer: Writer, keep_alive: float) -> web.StreamResponse:
    stream = EventStream(http_request, writer)
    timer = asyncio.create_task(stream.keep_alive(keep_alive))
    error: ApiError | None = None
    try:
        async with shutdown_cutoff(http_request):
            await job.run(stream.emit)
    except Exception as raised:
        if not stream.is_open or isinstance(raised, ConnectionError):
            raise
        error = raised if isinstance(raised, ApiError) else _internal_error(raised)
        http_request[request_keys.ERROR] = error
    finally:
        timer.cancel()
    await stream.close(await writer.end(error))
    return stream.response


def _internal_error(error: Exception) -> ApiError:
    """The headers have been sent, so even a bug of ours has to be reported as an event."""
    log.error("A stream failed", exc_info=error)
    return ApiError(500, "The proxy failed while it streamed this reply. Its log has the cause.", code="internal_error")
