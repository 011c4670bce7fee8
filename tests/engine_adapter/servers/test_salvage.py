"""Errors in which a server says that its parser rejected the output, and does not quote it."""

import pytest

from tests import fakes
from tests.bodies import WEATHER
from tests.engine_adapter.asking import asking
from tests.engine_adapter.connected import CALL
from tests.fakes import Refusal, Script
from tests.fakes.llama_swap import FakeLlamaSwap
from tests.replies import Reply

pytestmark = pytest.mark.usefixtures("empty_model_cache")

CALLED = Reply(calls=[("get_weather", {"city": "Paris"})], ending="tool_calls")
MISMATCH = "The model produced output that does not match the expected peg-native format"
BAD_ARGUMENTS = 'llama-server returned invalid tool call arguments for "get_weather": '
BEGUN = [{"tool_calls": [{"index": 0, "function": {"name": "get_weather", "arguments": '{"city": "Os'}}]}]


def rest_of_the_call(seen):
    written = seen.prompt.rpartition("assistant\n")[2]
    return CALL.removeprefix(written[written.find("<tool_call>") :]) if "<tool_call>" in written else CALL


@pytest.mark.parametrize("server", [fakes.FakeLlamaCpp, FakeLlamaSwap])
@pytest.mark.parametrize("script", [Refusal(500, MISMATCH), Script(deltas=BEGUN, fault="error", error=MISMATCH)])
async def test_a_call_that_llama_cpp_rejected_is_written_again(hermes_folder, server, script):
    async with server(hermes_folder) as fake, asking(fake.url, mode="chat") as ask:
        fake.script(script, rest_of_the_call)
        assert await ask(tools=[WEATHER]) == CALLED


@pytest.mark.parametrize(("text", "tools"), [("It is sunny.", [WEATHER]), ("", [])])
async def test_no_call_is_forced_where_none_may_have_been_meant(hermes_folder, text, tools):
    async with fakes.FakeLlamaCpp(hermes_folder) as fake, asking(fake.url, mode="chat") as ask:
        fake.script(Script(text, fault="error", error=MISMATCH), rest_of_the_call)
        assert (await ask(tools=tools)).error["message"] == MISMATCH


async def test_a_call_that_the_limit_cut_off_in_ollama_ends_in_length(hermes_folder):
    async with fakes.FakeOllama(hermes_folder) as fake, asking(fake.url) as ask:
        fake.script(Script("Looking.", fault="error", error=BAD_ARGUMENTS + "unexpected end of JSON input"))
        assert await ask(tools=[WEATHER], limit=10) == Reply("Looking.", ending="length")
    assert {seen.path for seen in fake.generations} == {"/api/chat"}


@pytest.mark.parametrize(
    "error",
    [BAD_ARGUMENTS + "invalid character 'P'", f"llama-server chat error: map[code:500 message:{MISMATCH}]"],
)
async def test_a_call_that_ollama_rejected_is_written_again(hermes_folder, error):
    async with fakes.FakeOllama(hermes_folder) as fake, asking(fake.url) as ask:
        fake.script(Refusal(500, error), rest_of_the_call)
        assert await ask(tools=[WEATHER]) == CALLED


async def test_new_ollama_is_asked_again_for_a_call_whose_markers_its_raw_route_would_drop(hermes_folder):
    async with fakes.FakeOllama(hermes_folder) as fake, asking(fake.url, format="qwen-xml") as ask:
        fake.script("No.", CALL)
        assert await ask(tools=[WEATHER], choice="required") == CALLED
    assert {seen.path for seen in fake.generations} == {"/api/chat"}
