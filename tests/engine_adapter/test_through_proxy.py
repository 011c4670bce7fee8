"""The whole proxy in front of each fake server, with the server's own parsers on and off."""

import asyncio
from functools import partial

import httpx
import pytest

from tests import fakes
from tests.bodies import CLOCK, WEATHER, request_body
from tests.engine_adapter.asking import asking
from tests.engine_adapter.connected import CALL
from tests.fakes import Refusal, Script
from tests.replies import CHAT, MESSAGES, PATHS, Reply
from tests.serving import free_port, in_process, until

pytestmark = pytest.mark.usefixtures("empty_model_cache")

PARIS = ("get_weather", {"city": "Paris"})
ELSEWHERE = "/models/elsewhere"
SETUPS = {
    "vllm": (fakes.FakeVllm, {}),
    "vllm with no folder": (partial(fakes.FakeVllm, root=ELSEWHERE), {}),
    "vllm in chat mode": (fakes.FakeVllm, {"mode": "chat"}),
    "sglang": (fakes.FakeSglang, {}),
    "sglang with no folder": (partial(fakes.FakeSglang, root=ELSEWHERE), {}),
    "llama.cpp": (fakes.FakeLlamaCpp, {}),
    "llama.cpp in chat mode": (fakes.FakeLlamaCpp, {"mode": "chat"}),
    "ollama": (fakes.FakeOllama, {}),
    "ovms": (fakes.FakeOvms, {"format": "hermes"}),
    "tensorrt": (fakes.FakeTensorRt, {"format": "hermes"}),
    "openai": (fakes.FakeOpenAi, {}),
}
on_servers_that_ci_does_not_run = pytest.mark.parametrize(
    "setup", [name for name in SETUPS if not name.startswith(("vllm", "llama.cpp"))], indirect=True
)


@pytest.fixture(params=[False, True], ids=["parsers off", "parsers on"])
def parser(request):
    return request.param


@pytest.fixture(params=SETUPS)
async def setup(request, parser, hermes_folder, tmp_path):
    server, settings = SETUPS[request.param]
    if not parser and request.param in ("ollama", "openai"):
        # These cannot be asked to keep special tokens, so only markers that are ordinary text can come through.
        hermes_folder = fakes.build_tokenizer(tmp_path / "plain", template=fakes.HERMES)
    async with server(hermes_folder, parser=parser) as fake, asking(fake.url, **settings) as ask:
        yield fake, ask


async def test_reasoning_text_and_calls_arrive_in_every_dialect(setup):
    fake, ask = setup
    fake.script(f"<think>\nHm\n</think>\n\nLooking.{CALL}")
    for path in PATHS:
        thinking = {"thinking": {"type": "adaptive"}} if path == MESSAGES else {}
        for stream in (False, True):
            reply = await ask(path, tools=[WEATHER], stream=stream, **thinking)
            assert reply == Reply("Looking.", "Hm", [PARIS], "tool_calls")
    assert all("get_weather" in seen.prompt and seen.prompt.count("<s>") <= 1 for seen in fake.generations)


def call_when_pressed(seen):
    """Writes whatever is missing from the call."""
    written = seen.prompt.rpartition("assistant\n")[2]
    return CALL.removeprefix(written[written.find("<tool_call>") :]) if "<tool_call>" in written else CALL


@on_servers_that_ci_does_not_run
@pytest.mark.parametrize("choice", ["required", "get_weather"])
async def test_a_demanded_call_is_made_or_the_turn_fails(setup, choice):
    fake, ask = setup
    fake.script("It is sunny.", call_when_pressed)
    reply = await ask(tools=[WEATHER, CLOCK], choice=choice)
    assert (reply.calls, reply.ending) == ([PARIS], "tool_calls")
    assert all("get_time" in seen.prompt for seen in fake.generations)
    fake.script("It is sunny.")
    assert (await ask(tools=[WEATHER, CLOCK], choice=choice)).ending == "error"


@on_servers_that_ci_does_not_run
async def test_a_cut_off_call_is_not_delivered(setup):
    fake, ask = setup
    fake.script(Script(CALL + CALL.partition("ris")[0], finish="length"))
    assert await ask(tools=[WEATHER], stream=True) == Reply(calls=[PARIS], ending="length")


@pytest.mark.parametrize("name", ["vllm", "vllm in chat mode", "sglang", "llama.cpp", "ollama", "ovms", "openai"])
async def test_every_server_failure_is_an_error_in_the_clients_dialect(hermes_folder, name):
    server, settings = SETUPS[name]
    failures = {
        "broke": Script("Hello", fault="reset"),
        "finish": Script("Hello", fault="end"),
        "The engine fell over": Script("Hello", fault="error"),
        "stalled": Script("Hello", fault="stall"),
        "web page": Refusal(502, html="<h1>Bad Gateway</h1>"),
    }
    # A paced stream may stall 64 times as long, but no longer than the wait for its first token.
    timeouts = {"stall_timeout": 0.2, "first_token_timeout": 3}
    async with server(hermes_folder) as fake, asking(fake.url, **timeouts, **settings) as ask:
        for words, script in failures.items():
            fake.script(script)
            cases = [(path, stream) for path in PATHS for stream in (False, True)]
            for reply in await asyncio.gather(*(ask(path, stream=stream) for path, stream in cases)):
                assert reply.ending == "error" and words in reply.error["message"]


@pytest.mark.parametrize("path", PATHS)
async def test_a_refused_connection_says_what_to_check(path):
    async with asking(f"http://127.0.0.1:{free_port()}") as ask:
        assert "--upstream" in (await ask(path, stream=True)).error["message"]


async def test_a_call_that_llama_cpp_failed_to_parse_is_delivered(hermes_folder):
    async with fakes.FakeLlamaCpp(hermes_folder) as fake, asking(fake.url, mode="chat") as ask:
        fake.script(Refusal(500, f"Failed to parse input at pos 0: {CALL.removesuffix('</tool_call>')}"))
        assert await ask(tools=[WEATHER]) == Reply(calls=[PARIS], ending="tool_calls")


async def test_a_call_that_ollama_failed_to_parse_is_asked_for_again(hermes_folder):
    async with fakes.FakeOllama(hermes_folder) as fake, asking(fake.url) as ask:
        error = """error parsing tool call: raw='{"city": Paris}', err=invalid character 'P'"""
        fake.script(Script(fault="error", error=error), call_when_pressed)
        assert await ask(tools=[WEATHER]) == Reply(calls=[PARIS], ending="tool_calls")


@pytest.mark.parametrize("server", [fakes.FakeVllm, fakes.FakeSglang, fakes.FakeLlamaCpp])
async def test_an_image_goes_by_the_chat_route(hermes_folder, server):
    content = [
        {"type": "text", "text": "Where?"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}},
    ]
    async with server(hermes_folder) as fake, asking(fake.url) as ask:
        fake.script(CALL)
        assert (await ask(tools=[WEATHER], messages=[{"role": "user", "content": content}])).calls == [PARIS]
        await ask(tools=[WEATHER])
    with_image, without = fake.generations
    assert with_image.body["messages"][0]["content"] == content and "prompt" in without.body


async def test_sglang_gets_its_sampling_defaults_from_the_tokenizer_flag(hermes_folder):
    async with (
        fakes.FakeSglang(hermes_folder, root=ELSEWHERE) as fake,
        asking(fake.url, tokenizer=hermes_folder) as ask,
    ):
        await ask()
    assert (fake.generations[0].path, fake.generations[0].body["temperature"]) == ("/v1/completions", 0.6)


@pytest.mark.parametrize("settings", [{}, {"mode": "chat"}, {"shadow": True}], ids=["raw", "chat", "shadow"])
@pytest.mark.parametrize(("server", "header"), [(fakes.FakeLlamaCpp, "close"), (fakes.FakeVllm, None)])
async def test_connections_are_reused_except_to_llama_cpp(hermes_folder, server, header, settings):
    async with (
        server(hermes_folder) as fake,
        in_process(upstream=fake.url, **settings) as url,
        httpx.AsyncClient(base_url=url, verify=False) as client,
    ):
        await until(lambda: any(seen.path != "/v1/models" for seen in fake.requests))
        reply = await client.post(CHAT, json=request_body(CHAT, stream=True))
    assert reply.is_success and len(fake.generations) == 1
    # The list of models is what shows the server's kind.
    assert {seen.headers.get("Connection") for seen in fake.requests if seen.path != "/v1/models"} == {header}
