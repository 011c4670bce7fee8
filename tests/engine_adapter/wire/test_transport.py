"""Reading a stream over HTTP: real servers' bytes, odd and damaged events, timeouts and load."""

import asyncio
import json
import random
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from engine_adapter.contract import CallPiece, Conversation, End, Generation, ModelCard, Sampling
from engine_adapter.errors import EngineError
from engine_adapter.servers.generic import GenericAdapter
from engine_adapter.servers.llamacpp import LlamaCpp
from engine_adapter.servers.ollama import Ollama
from engine_adapter.wire.timeouts import Timeouts
from tests.engine_adapter.connected import CALL, QUESTION, Reply, connected, opened, read
from tests.fakes import FakeLlamaCpp, FakeVllm, Refusal, Script
from tests.outside import shared_text

GENERATION = Generation(ModelCard("m", 4096))
STOP = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\n'


@asynccontextmanager
async def answering(handler, adapter=GenericAdapter, **options):
    async with RawTestServer(handler) as server, opened(str(server.make_url("")), **options) as upstream:
        yield adapter(upstream.transport)


def with_bytes(body):
    async def handler(request):
        return web.Response(body=body() if callable(body) else body, content_type="text/event-stream")

    return handler


def chat(engine):
    return engine.chat(Conversation(QUESTION), GENERATION)


def complete(engine):
    return engine.complete([1], GENERATION)


@pytest.mark.parametrize(
    ("capture", "adapter", "route", "text", "outcome"),
    [
        (
            "llamacpp-completion-special-preserved.sse",
            LlamaCpp,
            complete,
            "a<|im_start|>b<repo_name>🦩c<|im_end|>",
            End("stop", 20, 9, 19),
        ),
        ("llamacpp-completion-stop-word.sse", LlamaCpp, complete, "Hello! How ", End("stop", 20, 5, 19)),
        ("llamacpp-completion-midstream-error.sse", LlamaCpp, complete, "Hello! How can I help you today?", 500),
        ("llamacpp-v1-completions-length.sse", GenericAdapter, complete, "Hello! How", End("length", 20, 3, 19)),
        ("llamacpp-v1-chat.sse", LlamaCpp, chat, "Hello! How", End("length", 33, 3, 0)),
        ("ollama-generate-raw.ndjson", Ollama, chat, "Hello! How can I help you today?", End("stop", 20, 10)),
        ("ollama-generate-repeat-abort.ndjson", Ollama, chat, '"' + "0" * 31, 502),
    ],
)
async def test_streams_of_real_servers(capture, adapter, route, text, outcome):
    reply = Reply()
    async with answering(with_bytes(shared_text(f"captures/{capture}").encode()), adapter) as engine:
        try:
            found = (await reply.read(route(engine))).end
        except EngineError as error:
            found = error.status
    assert (reply.text, found) == (text, outcome)


async def test_a_lone_surrogate_or_a_huge_integer_does_not_fail_a_reply():
    huge = 10**30
    call = {"index": 0, "function": {"name": "f", "arguments": {"n": huge}}}
    events = [
        {"created": huge, "choices": [{"delta": delta}]} for delta in ({"content": "a\ud83e"}, {"tool_calls": [call]})
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + STOP
    async with answering(with_bytes(body)) as engine:
        reply = await read(chat(engine))
    assert (reply.text, reply.calls) == ("a\ud83e", [CallPiece(0, None, "f", f'{{"n":{huge}}}')])


async def test_an_event_too_deep_to_write_again_is_an_engine_error():
    """orjson reads 1,024 levels, which is more than Python's stack has room for."""
    body = b'data: {"error":{"message":%b}}\n\n' % (b"[" * 1000 + b"]" * 1000)
    async with answering(with_bytes(body)) as engine:
        with pytest.raises(EngineError, match="cannot be read"):
            await read(chat(engine))


async def test_a_lone_surrogate_or_a_huge_integer_does_not_fail_a_request(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        await read(link.chat("a\ud83e 🦩", extra={"trace": 10**30}))
    body = link.fake.generations[0].body
    assert (body["messages"][0]["content"], body["trace"]) == ("a\ufffd 🦩", 10**30)


@pytest.mark.parametrize(
    ("adapter", "route"), [(GenericAdapter, chat), (GenericAdapter, complete), (LlamaCpp, complete), (Ollama, chat)]
)
async def test_events_of_any_shape_give_text_or_an_engine_error(adapter, route):
    rng, keys = random.Random(0), ["choices", "delta", "text", "content", "message", "tool_calls", "function", "error"]
    keys += [
        "usage",
        "logprobs",
        "finish_reason",
        "stop",
        "done",
        "token_ids",
        "reasoning",
        "arguments",
        "name",
        "index",
    ]

    def value(depth):
        if depth == 0 or rng.random() < 0.3:
            return rng.choice([None, 0, 1, -1.5, 10**30, True, "", "stop", "\ud800", [], {}])
        return [value(depth - 1)] if rng.random() < 0.3 else {key: value(depth - 1) for key in rng.sample(keys, 4)}

    def body():
        events = [rng.choice([value(4), {"choices": [value(3)]}, {"choices": [{"delta": value(3)}]}]) for _ in range(2)]
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode() + STOP

    async with answering(with_bytes(body), adapter) as engine:
        for _ in range(400):
            reply = Reply()
            try:
                await reply.read(route(engine))
            except EngineError as error:
                assert 400 <= error.status < 600 and isinstance(error.message, str)
            assert isinstance(reply.text + reply.reasoning, str)
            assert all(isinstance(id, int) for id in reply.ids)


async def test_a_rejection_inside_a_200_comes_before_any_step():
    error = {"error": {"message": "This model's maximum context length is 8 tokens.", "code": 400}}
    async with answering(with_bytes(f"data: {json.dumps(error)}\n\ndata: [DONE]\n\n".encode())) as engine:
        with pytest.raises(EngineError) as caught:
            await anext(complete(engine))
    assert (caught.value.status, caught.value.code) == (400, "context_length_exceeded")


async def test_an_error_event_after_a_finish_reason_is_still_an_error():
    async with answering(with_bytes(STOP + b'data: {"error": {"message": "Lost a rank"}}\n\n')) as engine:
        with pytest.raises(EngineError, match="Lost a rank"):
            await read(chat(engine))


async def test_a_break_after_the_finish_reason_loses_only_the_usage():
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(STOP)
        await asyncio.sleep(0.05)
        request.transport.close()
        return response

    async with answering(handler) as engine:
        assert (await read(chat(engine))).end == End("stop")


async def test_a_redirect_is_not_followed_and_a_cookie_is_not_kept():
    seen = []

    async def handler(request):
        seen.append((request.path, request.headers.get("Cookie")))
        return web.Response(status=307, headers={"Location": "/elsewhere", "Set-Cookie": "who=alice"})

    async with answering(handler) as engine:
        for _ in range(2):
            with pytest.raises(EngineError, match="redirect"):
                await read(complete(engine))
    assert seen == [("/v1/completions", None)] * 2


@pytest.mark.parametrize("answered_first", [0, 1], ids=["fresh", "kept"])
async def test_a_request_that_the_server_read_and_dropped_is_not_sent_again(answered_first):
    received = []

    async def handler(request):
        received.append(await request.read())
        if len(received) > answered_first:
            request.transport.close()
        return web.Response(body=STOP)

    async with answering(handler) as engine:
        for _ in range(answered_first):
            await read(chat(engine))
        with pytest.raises(EngineError, match="broke"):
            await read(chat(engine))
    assert len(received) == answered_first + 1


async def test_a_kept_connection_that_the_server_has_closed_is_not_used():
    """The event loop does not run between the close and the next request, so only the kernel knows."""
    sockets = []

    async def handler(request):
        sockets.append(request.transport.get_extra_info("socket"))
        return web.Response(body=STOP)

    async with answering(handler) as engine:
        for _ in range(20):
            assert (await read(chat(engine))).end.reason == "stop"
            sockets[-1].shutdown(socket.SHUT_RDWR)
    assert len(sockets) == 20


@pytest.mark.parametrize("headers_first", [False, True])
async def test_keep_alives_do_not_put_off_the_first_token_time_out(headers_first):
    async def handler(request):
        response = web.StreamResponse()
        while request.transport:
            if headers_first:
                await response.prepare(request)
                await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.02)
        return response

    async with answering(handler, timeouts=Timeouts(first_token=0.2)) as engine:
        with pytest.raises(EngineError, match="--first-token-timeout") as caught:
            await read(chat(engine))
    assert caught.value.status == 504


async def test_neither_a_long_prefill_nor_a_slow_client_is_a_stall(hermes_folder):
    async with connected(FakeVllm(hermes_folder), timeouts=Timeouts(stall=0.3)) as link:
        link.fake.script(Script("Hello! How", delay=0.5, pause=0.02))
        stream = link.complete()
        await anext(stream)
        await asyncio.sleep(0.5)
        assert (await read(stream)).end.reason == "stop"


async def test_no_pool_makes_streams_queue(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        link.fake.script(Script("Hello", fault="stall"))
        streams = [link.complete() for _ in range(300)]
        async with asyncio.timeout(30):
            firsts = await asyncio.gather(*map(anext, streams))
        await asyncio.gather(*(stream.aclose() for stream in streams))
    assert [steps[0].text for steps in firsts] == ["Hello"] * 300


@pytest.mark.parametrize(
    ("script", "limit", "reason"),
    [
        (Refusal(500, f"Failed to parse input at pos 0: Sure.{CALL}"), None, "stop"),
        (Script("Sure.", fault="error", error=f"Failed to parse input at pos 0: Sure.{CALL}"), 500, "stop"),
        (Script("Sure.", fault="error", error=f"Failed to parse input at pos 5: {CALL}"), 10, "length"),
    ],
)
async def test_output_that_the_server_failed_to_parse_is_text(hermes_folder, script, limit, reason):
    async with connected(FakeLlamaCpp(hermes_folder)) as link:
        link.fake.script(script)
        reply = await read(link.engine.chat(Conversation(QUESTION), Generation(link.card, Sampling(max_tokens=limit))))
    assert (reply.text, reply.end.reason) == (f"Sure.{CALL}", reason)
