"""The engine's HTTP routes. A step's tokens leave as one event, and events that are waiting leave in one write."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from engine_adapter.errors import EngineError
from engine_adapter.json_text import Json
from engine_adapter.local.constraints.grammars import GrammarCache
from engine_adapter.local.constraints.guide import GrammarError, Guide
from engine_adapter.local.http.choice_writer import ChoiceWriter
from engine_adapter.local.http.protocol import CompletionRequest, LoadedModel, read_request, sampling_params
from engine_adapter.local.sequence import SamplingParams, Sequence, SequenceUpdate
from engine_adapter.local.worker import Worker
from engine_adapter.salt import SALT_HEADER

MAX_BODY_BYTES = 64 << 20


class EngineEndpoints:
    """The aiohttp application and its handlers. It must be made inside a running event loop."""

    def __init__(self, worker: Worker, model: LoadedModel) -> None:
        self._worker, self._model, self._grammars = worker, model, GrammarCache(model.vocabulary)
        self._started = int(time.time())
        self.app = web.Application(client_max_size=MAX_BODY_BYTES)
        self.app.router.add_post("/v1/completions", self._complete)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/metrics", self._metrics)

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._worker.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, _: web.Request) -> web.Response:
        model = self._model
        entry = {"id": model.name, "object": "model", "created": self._started, "owned_by": "tokensieve"}
        details = {"root": str(model.folder), "max_model_len": model.context_length}
        return web.json_response({"object": "list", "data": [entry | details]})

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        try:
            if "Origin" in http.headers:  # The engine has no key, so any web page could otherwise use a local one.
                raise EngineError(403, "Requests from web pages are refused. Put `tokensieve serve` in front.")
            request = read_request(await http.read())
            sequences = await self._sequences(request, http.headers.get(SALT_HEADER, ""))
            with self._worker.generate(sequences) as updates:
                reply = _CompletionReply(request, sequences, updates, self._model)
                return await (reply.stream(http) if request.stream else reply.collect())
        except EngineError as error:
            headers = {"Retry-After": error.retry_after} if error.retry_after else None
            return web.json_response(_error(error), status=error.status, headers=headers)

    async def _sequences(self, request: CompletionRequest, header_salt: str) -> list[Sequence]:
        prompt = request.prompt
        if isinstance(prompt, str):
            encoding = self._model.vocabulary.tokenizer.async_encode(
                prompt, add_special_tokens=request.add_special_tokens
            )
            prompt = list((await encoding).ids)
        salt = f"{header_salt}\n{request.cache_salt or ''}".encode(errors="surrogatepass")
        choices = sampling_params(request, prompt, self._model)
        return [Sequence(prompt, params, await self._guide(request, params), salt) for params in choices]

    async def _guide(self, request: CompletionRequest, params: SamplingParams) -> Guide | None:
        if request.constraint is None:
            return None
        try:
            matcher = await self._grammars.matcher(request.constraint.grammar)
        except GrammarError as error:
            raise EngineError(400, f"The grammar does not compile: {error!s:.1000}", param="constraint") from None
        return Guide(request.constraint, matcher, self._model.vocabulary, params.stop_ids)


class _CompletionReply:
    """The reply to one request, streamed or whole, made from the updates of its sequences."""

    def __init__(
        self,
        request: CompletionRequest,
        sequences: list[Sequence],
        updates: asyncio.Queue[SequenceUpdate],
        model: LoadedModel,
    ):
        self._request, self._sequences, self._updates = request, sequences, updates
        tokenizer = model.vocabulary.tokenizer
        self._choices = {sequence: ChoiceWriter(index, request, tokenizer) for index, sequence in enumerate(sequences)}
        self._common_fields = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model.name,
        }

    async def collect(self) -> web.Response:
        totals = {sequence: SequenceUpdate(sequence) for sequence in self._sequences}
        async for update in self._read():
            total = totals[update.sequence]
            total.tokens += update.tokens
            total.logprobs += update.logprobs
            total.finish = update.finish
        choices = [self._choices[sequence].render(total) for sequence, total in totals.items()]
        body = orjson.dumps(self._common_fields | {"choices": choices, "usage": self._usage()})
        return web.Response(body=body, content_type="application/json")

    async def stream(self, http: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        events = bytearray()
        with suppress(ConnectionError):  # The client has left.
            await response.prepare(http)
            try:
                async for update in self._read():
                    events += _event(self._common_fields | {"choices": [self._choices[update.sequence].render(update)]})
                    if self._updates.empty():
                        await response.write(bytes(events))
                        events.clear()
                if self._request.stream_options and self._request.stream_options.include_usage:
                    events += _event(self._common_fields | {"choices": [], "usage": self._usage()})
            except EngineError as error:
                events += _event(_error(error))
            await response.write_eof(bytes(events) + b"data: [DONE]\n\n")
        return response

    async def _read(self) -> AsyncIterator[SequenceUpdate]:
        """Yield updates until every choice has finished."""
        unfinished = len(self._sequences)
        while unfinished:
            update = await self._updates.get()
            if update.error:
                raise update.error
            if update.finish:
                unfinished -= 1
            yield update

    def _usage(self) -> Json:
        prompt = self._sequences[0].prompt_length
        completion = sum(len(sequence.tokens) - prompt for sequence in self._sequences)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._sequences[0].cached_tokens},
        }


def _event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def _error(error: EngineError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code or error.status}}
