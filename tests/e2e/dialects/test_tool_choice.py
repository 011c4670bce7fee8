"""What the official SDKs see when the model behind an upstream does not obey `tool_choice` or a strict schema."""

import anthropic
import openai
import pytest

from tests.bodies import CLOCK, WEATHER
from tests.e2e.dialects.sdks import sdk_for
from tests.replies import CHAT, RESPONSES, Reply
from tests.scripted import call, going_on, thought

TOOLS = [WEATHER, CLOCK]
STRICT_TOOLS = [WEATHER | {"strict": True}, CLOCK]
GOOD = call("get_weather", city="Paris")
DAMAGED = '<tool_call>\n{"name": "get_weather", "arguments": {"city": Paris, France}\n</tool_call>'
OFF_SCHEMA = call("get_weather", town="Paris")

RECOVERED = {
    "an early stop": ("<think>\nHm.", TOOLS, "required"),
    "prose": (thought("Hm.") + "It is probably sunny.", TOOLS, "required"),
    "a damaged call": (thought("Hm.") + DAMAGED, TOOLS, "auto"),
    "a forbidden tool": (thought("Hm.") + call("get_time"), TOOLS, "get_weather"),
    "a broken strict call": (thought("Hm.") + OFF_SCHEMA, STRICT_TOOLS, "auto"),
}
FAILED = {
    "no call": ("", TOOLS, "required", {"required_tool_call_missing", "invalid_tool_call"}),
    "damaged calls": (going_on(DAMAGED), TOOLS, "auto", {"invalid_tool_call"}),
    "broken strict calls": (going_on(OFF_SCHEMA), STRICT_TOOLS, "auto", {"invalid_tool_call"}),
}


@pytest.mark.parametrize(("output", "tools", "choice"), RECOVERED.values(), ids=RECOVERED)
async def test_the_client_sees_only_the_recovered_call(proxy, path, stream, output, tools, choice):
    proxy.engine.script(output, going_on(GOOD))
    async with sdk_for(path, proxy.url, stream, tools=tools, choice=choice) as sdk:
        assert await sdk.turn() == Reply("", "Hm.", [("get_weather", {"city": "Paris"})], "tool_calls")
    assert len(proxy.engine.generations) == 2


@pytest.mark.parametrize(("output", "tools", "choice", "codes"), FAILED.values(), ids=FAILED)
async def test_the_sdk_shows_a_failure_and_does_not_retry(proxy, path, stream, output, tools, choice, codes):
    proxy.engine.script(output)
    async with sdk_for(path, proxy.url, stream, tools=tools, choice=choice) as sdk:
        if path == RESPONSES and not stream:
            reply = await sdk.turn()
            assert (reply, reply.error["code"]) == (Reply(ending="error"), "server_error")
        else:
            with pytest.raises((openai.APIError, anthropic.APIError)) as failure:
                await sdk.turn()
            assert failure.value.body.get("error", failure.value.body)["code"] in codes
            if not stream:
                assert failure.value.status_code == 422
                assert failure.value.response.headers["x-should-retry"] == "false"
    first_prompt = proxy.engine.generations[0].prompt
    assert [generation.prompt for generation in proxy.engine.generations].count(first_prompt) == 1


async def test_a_failed_stream_ends_as_its_dialect_says(proxy, path):
    proxy.engine.script(going_on(DAMAGED))
    reply = await proxy.ask(path, tools=TOOLS, stream=True)
    assert reply == Reply(ending="error") and "Paris, France" in reply.error["message"]
    if path == RESPONSES:
        assert reply.wire[-1]["response"]["error"]["code"] == "server_error"


async def test_none_gives_neither_a_call_nor_its_markup(proxy, path, stream):
    proxy.engine.script("Sunny." + GOOD)
    assert await proxy.ask(path, tools=TOOLS, choice="none", stream=stream) == Reply("Sunny.", ending="stop")


async def test_a_required_call_that_runs_out_of_tokens_is_not_a_failure(proxy, path, stream):
    proxy.engine.script(going_on(call("get_weather", city="x" * 200)))
    assert await proxy.ask(path, tools=TOOLS, choice="required", limit=40, stream=stream) == Reply(ending="length")


async def test_one_failed_choice_fails_the_request(proxy, stream):
    proxy.engine.script(GOOD, "")
    assert (await proxy.ask(CHAT, tools=TOOLS, choice="required", n=2, stream=stream)).ending == "error"
