"""What every adapter promises, checked against a fake of its server on each route that it has."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import partial

import pytest

from engine_adapter.contract import Conversation, Logprob
from engine_adapter.errors import EngineError
from engine_adapter.wire.timeouts import Timeouts
from tests import fakes
from tests.engine_adapter.connected import CALL, QUESTION, TOOLS, Reply, connected, read
from tests.fakes import ALL, Refusal, Script

pytestmark = pytest.mark.usefixtures("empty_model_cache")

RAW = {
    "vllm": fakes.FakeVllm,
    "sglang": fakes.FakeSglang,
    "llamacpp": fakes.FakeLlamaCpp,
    "ollama-0.24": partial(fakes.FakeOllama, version="0.24.0"),
    "ovms": fakes.FakeOvms,
    "tensorrt": fakes.FakeTensorRt,
    "bundled": fakes.FakeBundled,
    "minimal": fakes.FakeMinimal,
}
CHAT = {
    "vllm": fakes.FakeVllm,
    "sglang": fakes.FakeSglang,
    "llamacpp": fakes.FakeLlamaCpp,
    "ollama": fakes.FakeOllama,
    "ovms": fakes.FakeOvms,
    "tensorrt": fakes.FakeTensorRt,
    "openai": fakes.FakeOpenAi,
}
ROUTES = {f"{name}-raw": (fake, "complete") for name, fake in RAW.items()}
ROUTES |= {f"{name}-chat": (partial(fake, parser=False), "chat") for name, fake in CHAT.items()}


def each(table, *names):
    return pytest.mark.parametrize("server", [table[name] for name in names or table], ids=list(names or table))


@pytest.fixture(params=ROUTES)
def route(request, hermes_folder):
    """Opens a fake, and gives it with the function that starts a generation on one of its routes."""
    server, method = ROUTES[request.param]

    @asynccontextmanager
    async def start(*scripts, context_length=8192, **options):
        async with connected(server(hermes_folder, context_length=context_length), **options) as link:
            link.fake.script(*scripts)
            yield link.fake, getattr(link, method)

    return start


@pytest.mark.parametrize("per_chunk", [1, 3, ALL])
async def test_text_arrives_whole_with_its_usage_and_no_default_limit(route, per_chunk):
    text = "Hello 🦩, naïve\r\n\ndata: [DONE]\n" * 4
    async with route(Script(text, per_chunk=per_chunk)) as (fake, generate):
        reply = await read(generate())
    assert (reply.text, reply.end.reason) == (text, "stop")
    assert reply.end.prompt_tokens == len(fake.generations[0].prompt_ids)
    assert reply.end.completion_tokens == len(fake.vocabulary.encode(text)) + 1 > 16


async def test_the_limit_ends_a_turn_with_length(route):
    async with route("Hello! How can I help") as (_, generate):
        reply = await read(generate(max_tokens=3))
    assert (reply.text, reply.end.reason) == ("Hello! How", "length")


@pytest.mark.parametrize("limit", [None, 10**6, 10**30])
async def test_a_limit_past_the_context_is_clamped(route, limit):
    async with route("Hello! " * 400, context_length=400) as (_, generate):
        reply = await read(generate(max_tokens=limit))
    assert reply.end.reason == "length"
    assert 330 <= reply.end.prompt_tokens + reply.end.completion_tokens <= 400


async def test_a_long_prompt_is_refused_and_never_cut(route):
    async with route("Hi", context_length=64) as (fake, generate):
        with pytest.raises(EngineError) as caught:
            await read(generate("word " * 100))
    assert (caught.value.status, caught.value.code, fake.generations) == (400, "context_length_exceeded", [])


@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (Script("Hello!", fault="reset"), 502, "broke"),
        (Script("Hello!", fault="end"), 502, "finish"),
        (Script("Hello!", fault="error"), (500, 502), "The engine fell over"),
        (Script("Hello!", fault="stall"), 504, "stalled"),
        (Script("Hello!", finish="abort"), 502, "gave up"),
    ],
    ids=["reset", "end", "error", "stall", "abort"],
)
async def test_a_broken_stream_is_an_error_and_never_a_stop(route, script, status, words):
    reply = Reply()
    async with route(script, timeouts=Timeouts(stall=0.15 if script.fault == "stall" else 10)) as (_, generate):
        with pytest.raises(EngineError, match=words) as caught:
            await reply.read(generate())
    assert caught.value.status in (status if isinstance(status, tuple) else [status])
    assert reply.end is None
    assert script.finish == "abort" or reply.text == "Hello!"


async def test_a_refusal_keeps_its_status_message_and_retry_after(route):
    async with route(Refusal(429, "Slow down", {"Retry-After": "7"})) as (_, generate):
        with pytest.raises(EngineError) as caught:
            await read(generate())
    assert (caught.value.status, caught.value.message, caught.value.retry_after) == (429, "Slow down", "7")


@pytest.mark.parametrize(("status", "reported"), [(503, 503), (200, 502)])
async def test_a_web_page_is_named_and_not_relayed(route, status, reported):
    async with route(Refusal(status, html="<html><title>No backend</title><script>x()</script>")) as (_, generate):
        with pytest.raises(EngineError, match=r"a web page \(No backend\)$") as caught:
            await read(generate())
    assert caught.value.status == reported


async def test_closing_a_stream_cancels_the_generation(route):
    async with route(Script("Hello! " * 500, pause=0.01)) as (fake, generate):
        stream = generate()
        await anext(stream)
        await stream.aclose()
        await fake.disconnect()


async def test_cancelling_before_the_first_token_cancels_the_generation(route):
    async with route(Script("Hello", delay=60)) as (fake, generate):
        task = asyncio.create_task(read(generate()))
        while not fake.generations:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        task.cancel()
        await fake.disconnect()


async def test_the_callers_headers_and_sampling_reach_the_server_and_nothing_is_made_up(route):
    async with route("Hi") as (fake, generate):
        await read(generate(headers={"x-session-id": "7"}, top_p=0.5, seed=3))
    seen = fake.generations[0]
    fields = seen.body.get("options", seen.body)
    assert (seen.headers["X-Session-ID"], fields["top_p"], fields["seed"]) == ("7", 0.5, 3)
    assert not fields.keys() & {"top_k", "min_p", "n", "presence_penalty"}


async def test_logprobs_arrive_or_are_refused_by_name(route):
    async with route(Script("Hello!", finish="length")) as (fake, generate):
        if isinstance(fake, fakes.FakeOvms):
            with pytest.raises(EngineError, match="`logprobs`"):
                await read(generate(logprobs=1))
            return
        reply = await read(generate(logprobs=1))
    assert reply.logprobs == [Logprob(token, -0.5, [(token, -0.5)]) for token in ("Hello", "!")]


@each(RAW)
async def test_raw_output_keeps_markers_and_the_prompt_has_one_bos(server, hermes_folder):
    async with connected(server(hermes_folder)) as link:
        link.fake.script(CALL)
        reply = await read(link.complete("<s>Hello"))
    words = link.fake.vocabulary
    assert reply.text == CALL
    assert reply.ids == ([*words.encode(CALL), words.eos_id] if link.engine.abilities.returns_ids else [])
    assert link.fake.generations[0].prompt == "<s>Hello"


@each(CHAT, "sglang", "ollama")
@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
async def test_the_rendered_prompt_is_the_chat_routes(server, hermes_folder, variables):
    call = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    history = [
        *QUESTION,
        {"role": "assistant", "content": "", "reasoning_content": "Look it up", "tool_calls": [call]},
        {"role": "tool", "content": "Sunny 🌞", "tool_call_id": "a"},
    ]
    conversation = Conversation(history, TOOLS, template_kwargs=variables)
    async with connected(server(hermes_folder)) as link:
        await read(link.engine.chat(conversation, link.generation()))
        prompt = await link.engine.render(link.card, conversation, {})
        await read(link.engine.complete(prompt, link.generation(markers=())))
    by_chat, by_render = link.fake.generations
    assert by_render.prompt_ids == by_chat.prompt_ids
    assert all(part in by_chat.prompt for part in ("Look it up", CALL, "get_time", "Sunny 🌞"))
    assert by_chat.prompt.endswith("</think>\n\n") == bool(variables)


@each(RAW, "vllm", "sglang", "llamacpp")
async def test_the_servers_tokenizer_adds_and_hides_nothing(server, hermes_folder):
    async with connected(server(hermes_folder)) as link:
        engine, words, text = link.engine, link.fake.vocabulary, "<think>Hello 🦩"
        assert await engine.tokenize(link.card, text, {}) == words.encode(text)
        assert await engine.detokenize(link.card, words.encode(text), {}) == text
        assert await engine.tokenize(link.card, "<think>", {}) == [words.special["<think>"]]
        await read(engine.complete("<s>Hello", link.generation()))
    assert link.fake.generations[0].prompt == "<s>Hello"


@each(CHAT)
@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "get_weather"}}])
async def test_what_a_server_parses_is_passed_on_and_every_tool_stays_in_the_prompt(server, hermes_folder, choice):
    async with connected(server(hermes_folder, parser=True)) as link:
        link.fake.script(f"<think>\nHm\n</think>\n\nLooking.{CALL}{CALL}")
        reply = await read(link.engine.chat(Conversation(QUESTION, TOOLS, choice), link.generation(markers=())))
    assert (reply.reasoning, reply.text, reply.end.reason) == ("Hm", "\n\nLooking.", "stop")
    for index in (0, 1):
        pieces = [piece for piece in reply.calls if piece.index == index]
        assert pieces[0].name == "get_weather"
        assert json.loads("".join(piece.arguments for piece in pieces)) == {"city": "Paris"}
    assert "get_time" in link.fake.generations[0].prompt


@each(CHAT, "vllm", "sglang", "ovms", "tensorrt")
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_a_server_with_no_parser_gives_raw_text_for_a_prompt_with_tools(server, hermes_folder, choice):
    async with connected(server(hermes_folder, parser=False)) as link:
        link.fake.script(CALL)
        reply = await read(link.engine.chat(Conversation(QUESTION, TOOLS, choice), link.generation()))
    assert reply.text == CALL
    assert "get_time" in link.fake.generations[0].prompt


@each(CHAT | {"ollama": RAW["ollama-0.24"]}, "vllm", "sglang", "llamacpp", "ollama")
async def test_a_final_message_is_continued_as_text(server, hermes_folder):
    begun = '<tool_call>\n{"name": "get_weather", "arguments":'
    conversation = Conversation([*QUESTION, {"role": "assistant", "content": begun}], TOOLS, continue_final=True)
    async with connected(server(hermes_folder, parser=True)) as link:
        link.fake.script(' {"city": "Paris"}}')
        assert link.engine.abilities.continues_chat
        reply = await read(link.engine.chat(conversation, link.generation()))
    prompt = link.fake.generations[0].prompt
    assert reply.text == ' {"city": "Paris"}}'
    assert prompt.endswith(f"assistant\n{begun}") and prompt.count("<s>") == 1 and "get_time" in prompt
