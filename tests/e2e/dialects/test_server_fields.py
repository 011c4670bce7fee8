"""What vLLM, SGLang and Anthropic take on Responses and Messages beyond the usual fields."""

import anthropic
import pytest

from tests.bodies import WEATHER, request_body
from tests.e2e.dialects.sdks import anthropic_client
from tests.fakes import Refusal
from tests.replies import MESSAGES, RESPONSES
from tests.scripted import call, scripted, thought

TOO_LONG = Refusal(400, "This model's maximum context length is 8 tokens.")
NUMBER = {"format": {"type": "json_schema", "schema": {"type": "integer"}}}


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_a_servers_own_field_reaches_it_and_an_unknown_one_does_not(proxy, path):
    await proxy.ask(path, vllm_xargs={"mood": 1}, next_month=1)
    sent = proxy.engine.generations[0].body
    assert sent["vllm_xargs"] == {"mood": 1} and "next_month" not in sent


async def test_a_request_id_names_the_response(proxy):
    for text in ("First.", "Second."):
        proxy.engine.script(text)
        response = (await proxy.ask(RESPONSES, request_id="run-7")).wire
        assert response["id"] == "run-7" and (await proxy.http.get(f"{RESPONSES}/run-7")).json() == response


async def test_an_unfinished_message_is_continued(proxy):
    items = [*request_body(RESPONSES)["input"], {"role": "assistant", "content": "It is", "status": "incomplete"}]
    await proxy.ask(RESPONSES, input=items)
    assert proxy.prompt.endswith("It is")


@pytest.mark.parametrize(
    ("truncation", "if_whole", "if_cut", "text"),
    [
        ("auto", "Whole.", "Cut.", "Whole."),
        ("auto", TOO_LONG, "Cut.", "Cut."),
        ("auto", TOO_LONG, Refusal(400, "Unknown field."), ""),
        ("disabled", TOO_LONG, "Cut.", ""),
    ],
    ids=["fits", "is cut", "cannot be cut", "may not be cut"],
)
async def test_a_prompt_is_cut_only_when_allowed_and_needed(tokenizer, stream, truncation, if_whole, if_cut, text):
    async with scripted(tokenizer, mode="chat") as proxy:
        proxy.engine.script(lambda seen: if_cut if seen.body.get("truncate_prompt_tokens") == -1 else if_whole)
        reply = await proxy.ask(RESPONSES, truncation=truncation, stream=stream)
    assert reply.text == text and (text or reply.error["code"] == "context_length_exceeded")


async def test_log_probabilities_are_those_of_the_text(proxy, stream):
    proxy.engine.script(thought("It is.") + "It is sunny." + call("get_weather", city="It is"))
    include = ["message.output_text.logprobs"]
    wire = (await proxy.ask(RESPONSES, tools=[WEATHER], include=include, top_logprobs=1, stream=stream)).wire
    _, message, _ = (wire[-1]["response"] if stream else wire)["output"]
    tokens = message["content"][0]["logprobs"]
    assert "".join(token["token"] for token in tokens) == "It is sunny." and all(t["top_logprobs"] for t in tokens)
    for kind in ("response.output_text.delta", "response.output_text.done") if stream else ():
        assert [token for event in wire if event["type"] == kind for token in event["logprobs"]] == tokens


@pytest.mark.parametrize("script", ["Hello there.", "", thought("Hm."), call("get_weather", city="Oslo")])
@pytest.mark.parametrize("fields", [{}, {"choice": "required"}, {"output_config": NUMBER}], ids=str)
async def test_a_limit_of_zero_only_warms_the_cache(proxy, stream, script, fields):
    await proxy.ask(MESSAGES, tools=[WEATHER], **fields)
    usual, before = proxy.engine.generations[0].prompt_ids, len(proxy.engine.generations)
    proxy.engine.script(script)
    reply = await proxy.ask(MESSAGES, tools=[WEATHER], limit=0, stream=stream, **fields)
    assert (reply.text, reply.reasoning, reply.calls, reply.ending) == ("", "", [], "length")
    assert reply.tokens == (len(usual), 0)
    assert [seen.prompt_ids for seen in proxy.engine.generations[before:]] == [usual]


async def test_the_sdks_tool_runner_adds_a_tool(proxy):
    @anthropic.beta_async_tool
    async def get_time() -> str:
        """The time."""
        return "Noon."

    @anthropic.beta_async_tool
    async def get_date() -> str:
        """The date."""
        runner.add_tools(get_time)
        return "Monday."

    proxy.engine.script(call("get_date"), call("get_time"), "Monday noon.")
    async with anthropic_client(proxy.url) as client:
        runner = client.beta.messages.tool_runner(**request_body(MESSAGES), tools=[get_date])
        assert (await runner.until_done()).content[0].text == "Monday noon."
    assert ["The time." in seen.prompt for seen in proxy.engine.generations] == [False, True, True]
