"""The official SDKs run whole tool loops through the proxy."""

import anthropic
import pytest

from tests.bodies import WEATHER
from tests.e2e.dialects.sdks import MessagesSdk, sdk_for
from tests.replies import Reply
from tests.scripted import call, thought


@pytest.mark.parametrize("stream_arguments", [False, True], ids=["held", "live"])
async def test_the_sdk_finishes_a_tool_loop(proxy, live_proxy, path, stream, stream_arguments):
    proxy = live_proxy if stream_arguments else proxy
    first = thought("Two cities.") + call("get_weather", city="Paris") + call("get_weather", city="Malmö")
    second = thought("One more.") + "And Oslo." + call("get_weather", city="Oslo")
    async with sdk_for(path, proxy.url, stream, tools=[WEATHER]) as sdk:
        proxy.engine.script(first, second, "Sunny everywhere.")
        while (reply := await sdk.turn()).calls:
            cities = [arguments["city"] for _, arguments in reply.calls]
            sdk.answer([(id, f"Sun in {city}.") for id, city in zip(reply.call_ids, cities, strict=True)])
    assert reply == Reply("Sunny everywhere.", ending="stop")
    assert proxy.prompt.endswith(
        f"<|im_start|>assistant\n{first}<|im_end|>\n"
        "<|im_start|>tool\nSun in Paris.<|im_end|>\n<|im_start|>tool\nSun in Malmö.<|im_end|>\n"
        f"<|im_start|>assistant\n{second}<|im_end|>\n"
        "<|im_start|>tool\nSun in Oslo.<|im_end|>\n<|im_start|>assistant\n"
    )


async def test_anthropics_tool_runner_falls_back_from_threads(proxy, stream):
    @anthropic.beta_async_tool
    async def get_weather(city: str) -> str:
        """The weather in a city."""
        return f"Sun in {city}."

    proxy.engine.script(call("get_weather", city="Paris"), "Sunny.")
    async with MessagesSdk(proxy.url, stream) as sdk:
        final = await sdk.client.beta.messages.tool_runner(**sdk.body, tools=[get_weather], stream=stream).until_done()
    assert final.content[0].text == "Sunny."
    assert "What is the weather in Paris?" in proxy.prompt and "Sun in Paris." in proxy.prompt


async def test_count_tokens_agrees_with_the_prompt(proxy):
    async with MessagesSdk(proxy.url, stream=False, tools=[WEATHER], system="Be brief.") as sdk:
        counted = await sdk.client.messages.count_tokens(**{k: v for k, v in sdk.body.items() if k != "max_tokens"})
        assert not proxy.engine.generations
        reply = await sdk.turn()
    assert counted.input_tokens == reply.tokens[0] == len(proxy.engine.generations[0].prompt_ids)


async def test_the_model_goes_on_from_a_prefill(proxy, stream):
    proxy.engine.script(" sunny.")
    async with MessagesSdk(proxy.url, stream) as sdk:
        sdk.body["messages"].append({"role": "assistant", "content": "It is"})
        assert await sdk.turn() == Reply(" sunny.", ending="stop")
    assert proxy.prompt.endswith("<|im_start|>assistant\nIt is")
