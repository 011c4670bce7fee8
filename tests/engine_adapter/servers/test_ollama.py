"""What only Ollama's adapter does, against a fake."""

import pytest

from engine_adapter.contract import Conversation, Generation, Sampling
from engine_adapter.errors import EngineError
from tests.engine_adapter.connected import QUESTION, TOOLS, connected, read
from tests.fakes import FakeOllama

pytestmark = pytest.mark.usefixtures("empty_model_cache")


async def test_ollama_gets_native_messages_and_options(hermes_folder):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    broken = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": '{"city'}}
    audio = {"type": "input_audio", "input_audio": {"data": "BBBB", "format": "wav"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look"}, image, audio]},
        {"role": "assistant", "content": None, "tool_calls": [broken]},
        {"role": "tool", "content": "Noon", "tool_call_id": "a"},
    ]
    async with connected(FakeOllama(hermes_folder), context_length=999) as link:
        sampling = Sampling(max_tokens=5, repetition_penalty=1.1)
        generation = Generation(link.card, sampling, json_schema={"type": "object"}, extra={"keep_alive": "1h"})
        await read(link.engine.chat(Conversation(messages, reasoning_effort="minimal"), generation))
    body = link.fake.generations[0].body
    assert body["options"] == {"num_predict": 5, "repeat_penalty": 1.1, "num_ctx": 999}
    assert (body["think"], body["format"], body["keep_alive"]) == ("low", {"type": "object"}, "1h")
    assert body["messages"][0] == {"role": "user", "content": "Look", "images": ["AAAA", "BBBB"]}
    assert body["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"arguments": '{"city'}
    assert body["messages"][2]["tool_name"] == "get_time"


async def test_ollama_is_not_asked_for_what_its_model_cannot_do(hermes_folder):
    async with connected(FakeOllama(hermes_folder, parser=False)) as link:
        assert link.card.renders_tools is False
        await read(link.engine.chat(Conversation(QUESTION, reasoning_effort="high"), link.generation()))
        assert "get_weather" not in await link.engine.render(link.card, Conversation(QUESTION, TOOLS), {})


@pytest.mark.parametrize(
    ("conversation", "sampling", "words"),
    [
        (Conversation(QUESTION), {"logit_bias": {1: 1}}, "`logit_bias`"),
        (Conversation(QUESTION, template_kwargs={"style": "terse"}), {}, "`chat_template_kwargs.style`"),
        (Conversation([{"role": "user", "content": [{"type": "video_url"}]}]), {}, "video_url"),
        (
            Conversation([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]),
            {},
            "base64",
        ),
    ],
)
async def test_what_ollama_would_ignore_is_refused(hermes_folder, conversation, sampling, words):
    async with connected(FakeOllama(hermes_folder)) as link:
        with pytest.raises(EngineError, match=words):
            await read(link.engine.chat(conversation, link.generation(**sampling)))


async def test_new_ollama_refuses_raw_mode_where_markers_would_vanish(hermes_folder):
    async with connected(FakeOllama(hermes_folder)) as link:
        assert (await read(link.complete(markers=["<function=", "<|im_end|>"]))).text == "Hello!"
        with pytest.raises(EngineError, match="--mode chat"):
            await read(link.complete(markers=["<tool_call>"]))


async def test_new_ollama_does_not_reload_a_model_that_others_use_too(hermes_folder):
    theirs = {"model": "fake-model:latest", "messages": QUESTION, "options": {}}
    async with connected(FakeOllama(hermes_folder)) as link:
        for _ in range(2):
            await link.upstream.transport.fetch("/api/chat", {}, theirs)
            await link.engine.render(link.card, Conversation(QUESTION), {})
            await read(link.chat())
    assert link.fake.loads == 1


@pytest.mark.parametrize(
    ("version", "markers", "schema", "route"),
    [
        ("0.33.0", ["<tool_call>"], None, "/api/chat"),
        ("0.33.0", ["<tool_call>"], {"type": "object"}, "/api/generate"),
        ("0.33.0", ["<function="], None, "/api/generate"),
        ("0.24.0", ["<tool_call>"], None, "/api/generate"),
    ],
)
async def test_ollama_writes_no_call_by_a_route_that_drops_its_markers(hermes_folder, version, markers, schema, route):
    async with connected(FakeOllama(hermes_folder, version=version)) as link:
        generation = Generation(link.card, markers=markers, json_schema=schema)
        await read(link.engine.chat(Conversation(QUESTION, TOOLS, output_so_far="<tool_call>"), generation))
    assert link.fake.generations[0].path == route
