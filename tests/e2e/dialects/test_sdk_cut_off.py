"""What the official SDKs make of a turn that the token limit ends inside a call, as docs/clients.md states it."""

import anthropic
import openai
import pytest

from tests.bodies import WEATHER
from tests.e2e.dialects.sdks import MessagesSdk, sdk_for
from tests.fakes import Script
from tests.replies import CHAT, MESSAGES, RESPONSES
from tests.scripted import call

HALF = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par'
ONE_AND_A_HALF = Script(call("get_weather", city="Oslo") + HALF, finish="length", pause=0.001)


@pytest.mark.parametrize(("path", "stream"), [(CHAT, False), (RESPONSES, False), (MESSAGES, False), (MESSAGES, True)])
async def test_the_whole_call_stands(proxy, path, stream):
    proxy.engine.script(ONE_AND_A_HALF)
    async with sdk_for(path, proxy.url, stream, tools=[WEATHER]) as sdk:
        reply = await sdk.turn()
    assert (reply.calls, reply.ending) == ([("get_weather", {"city": "Oslo"})], "length")


@pytest.mark.parametrize(("path", "error"), [(CHAT, openai.LengthFinishReasonError), (RESPONSES, RuntimeError)])
async def test_openais_stream_helpers_raise(proxy, path, error):
    proxy.engine.script(ONE_AND_A_HALF)
    async with sdk_for(path, proxy.url, stream=True, tools=[WEATHER]) as sdk:
        with pytest.raises(error):
            await sdk.turn()


async def test_with_live_arguments_every_stream_helper_raises_and_none_retries(live_proxy, path):
    live_proxy.engine.script(ONE_AND_A_HALF)
    async with sdk_for(path, live_proxy.url, stream=True, tools=[WEATHER]) as sdk:
        with pytest.raises((openai.APIError, anthropic.APIError), match="cut off a call"):
            await sdk.turn()
    assert len(live_proxy.engine.generations) == 1


async def test_anthropics_tool_runner_stops_and_runs_nothing(proxy, stream):
    ran = []

    @anthropic.beta_async_tool
    async def get_weather(city: str) -> str:
        """The weather in a city."""
        ran.append(city)
        return "Sun."

    proxy.engine.script(ONE_AND_A_HALF)
    async with MessagesSdk(proxy.url, stream) as sdk:
        final = await sdk.client.beta.messages.tool_runner(**sdk.body, tools=[get_weather], stream=stream).until_done()
    assert (final.stop_reason, ran) == ("max_tokens", [])


async def test_the_empty_turn_can_be_sent_back(proxy, path):
    proxy.engine.script(Script(HALF, finish="length"), "Sorry.")
    async with sdk_for(path, proxy.url, stream=False, tools=[WEATHER]) as sdk:
        assert not (await sdk.turn()).calls
        sdk.body["input" if path == RESPONSES else "messages"].append({"role": "user", "content": "Go on."})
        assert (await sdk.turn()).ending == "stop"
    assert "Go on." in proxy.prompt
