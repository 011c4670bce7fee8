"""What only one server needs."""

from dataclasses import replace

import pytest
from aiohttp import web

from engine_adapter.contract import Constraint, Conversation, Generation, Sampling
from engine_adapter.errors import EngineError
from tests import fakes
from tests.engine_adapter.connected import QUESTION, TOOLS, connected, read
from tests.fakes import FakeOllama, FakeSglang, FakeVllm

pytestmark = pytest.mark.usefixtures("empty_model_cache")


@pytest.mark.parametrize("effort", [None, "none", "high"])
async def test_vllm_renders_with_the_operators_defaults_and_the_effort(hermes_folder, effort):
    conversation = Conversation(QUESTION, reasoning_effort=effort)
    async with connected(FakeVllm(hermes_folder, template_kwargs={"enable_thinking": False})) as link:
        await read(link.engine.chat(conversation, link.generation()))
        by_chat = link.fake.generations[0]
        assert await link.engine.render(link.card, conversation, {}) == by_chat.prompt_ids
    assert by_chat.prompt.endswith("</think>\n\n") == (effort != "high")


async def test_vllm_with_no_parser_refuses_only_once(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        for _ in range(2):
            await read(link.engine.chat(Conversation(QUESTION, TOOLS), link.generation()))
    choices = [seen.body.get("tool_choice") for seen in link.fake.requests if seen.path == "/v1/chat/completions"]
    assert choices == [None, "none", "none"]


async def test_unknown_fields_go_upstream_and_cannot_replace_ours(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        await read(link.complete(extra={"cache_salt": "a", "skip_special_tokens": True}, logit_bias={5: -1.0}))
    body = link.fake.generations[0].body
    assert (body["cache_salt"], body["skip_special_tokens"], body["logit_bias"]) == ("a", False, {"5": -1.0})


async def test_the_bundled_engine_takes_a_constraint_and_no_unknown_field(hermes_folder):
    constraint = Constraint("start: /a/", "reasoning", closers=[(1, 2)], budget=9)
    async with connected(fakes.FakeBundled(hermes_folder)) as link:
        await read(link.engine.complete([1], Generation(link.card, stop_ids={7}, constraint=constraint)))
        with pytest.raises(EngineError, match="`typical_p` is not supported") as caught:
            link.engine.chat_only({"typical_p": 0.5})
    body = link.fake.generations[0].body
    sent = {"grammar": "start: /a/", "phase": "reasoning", "openers": [], "closers": [[1, 2]], "budget": 9}
    assert (body["constraint"], body["stop_token_ids"], caught.value.param) == (sent, [7], "typical_p")


async def test_a_minimal_server_needs_neither_ids_nor_usage(hermes_folder):
    async with connected(fakes.FakeMinimal(hermes_folder, ids=False, usage=False)) as link:
        reply = await read(link.complete())
    assert (reply.text, reply.ids, reply.end.completion_tokens) == ("Hello!", [], None)


@pytest.mark.parametrize(("options", "wanted", "sent"), [({}, 0, 0), ({"sampling_defaults": "openai"}, None, None)])
async def test_sglang_samples_as_its_chat_route_would(hermes_folder, options, wanted, sent):
    async with connected(FakeSglang(hermes_folder, **options)) as link:
        await read(link.complete(temperature=wanted))
    assert link.fake.generations[0].body.get("temperature") == sent


async def test_sglang_needs_a_folder_if_its_chat_route_takes_no_ids(hermes_folder):
    class Older(FakeSglang):
        tokenize = FakeVllm.tokenize

    async with connected(Older(hermes_folder, root="/models/elsewhere")) as link:
        assert "--tokenizer" in link.card.raw_obstacle
        await read(link.engine.complete([1], Generation(replace(link.card, folder=str(hermes_folder)))))
    assert link.fake.generations[0].body["temperature"] == 0.6


async def test_sglang_binds_by_the_completions_route_where_its_chat_route_would_wait(tmp_path):
    class AlwaysReasoning(FakeSglang):
        async def model_info(self, _):
            return web.json_response({"model_path": "/models/elsewhere", "reasoning_parser": "deepseek-r1"})

    async with connected(AlwaysReasoning(fakes.build_tokenizer(tmp_path))) as link:
        for grammar in (None, 'root ::= "a"'):
            await read(link.engine.complete([1], Generation(link.card, grammar=grammar)))
    assert [seen.path for seen in link.fake.generations] == ["/v1/chat/completions", "/v1/completions"]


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


async def test_ovms_vouches_for_a_caller_though_its_list_is_public(hermes_folder):
    async with connected(fakes.FakeOvms(hermes_folder, key="secret"), key="secret") as link:
        await link.upstream.authorize({"authorization": "Bearer secret"})
        with pytest.raises(EngineError) as caught:
            await link.upstream.authorize({})
    assert caught.value.status == 401


async def test_ovms_keeps_a_first_tag_that_is_not_its_bos(tmp_path):
    async with connected(fakes.FakeOvms(fakes.build_tokenizer(tmp_path / "plain"))) as link:
        await read(link.complete("<|im_start|>user"))
    assert link.fake.generations[0].prompt == "<|im_start|>user"


async def test_an_unknown_context_is_found_by_trying(hermes_folder):
    def with_room_for_1000(seen):
        return fakes.Refusal(400, "That exceeds the context") if seen.body["max_tokens"] > 1000 else "Hello!"

    async with connected(fakes.FakeMinimal(hermes_folder, context_length=10**6)) as link:
        link.fake.script(with_room_for_1000)
        assert (await read(link.complete())).text == "Hello!"
    assert link.fake.generations[-1].body["max_tokens"] == 512


async def test_a_second_attempt_gives_up_the_hints_that_a_server_rejects(hermes_folder):
    named = {"type": "function", "function": {"name": "get_time"}}
    first = Conversation(QUESTION, TOOLS, template_kwargs={"enable_thinking": False})
    async with connected(fakes.FakeOpenAi(hermes_folder)) as link:
        link.fake.script(lambda seen: fakes.Refusal(400, "No tool_choice here") if "tool_choice" in seen.body else "Hi")
        assert (await read(link.engine.chat(replace(first, tool_choice=named), link.generation()))).text == "Hi"
        with pytest.raises(EngineError, match="chat_template_kwargs"):
            await read(link.engine.chat(first, link.generation()))
    assert [seen.body.get("tool_choice") for seen in link.fake.generations] == [named, "required", None]


async def test_llama_cpp_continues_after_an_image_with_its_parser_off(hermes_folder):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "<tool_call>"}]
    async with connected(fakes.FakeLlamaCpp(hermes_folder)) as link:
        generation = Generation(link.card, json_schema={"type": "object"})
        await read(link.engine.chat(Conversation(messages, TOOLS, continue_final=True), generation))
    body = link.fake.generations[0].body
    assert (body["messages"], body["tool_choice"], "response_format" in body) == (messages, "none", False)
