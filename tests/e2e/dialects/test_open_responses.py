"""The Open Responses specification asks more of a reply than OpenAI's SDK does: it lets no setting be absent."""

import pytest

from tests.bodies import CLOCK, WEATHER, request_body
from tests.fakes import Script
from tests.replies import RESPONSES
from tests.scripted import call, thought

NULL, NUMBER = type(None), int | float
RESPONSE = {
    str: "id object status model truncation service_tier",
    int: "created_at top_logprobs",
    bool: "parallel_tool_calls store background",
    NUMBER: "temperature top_p presence_penalty frequency_penalty",
    list: "output tools",
    dict: "text metadata reasoning",
    str | dict: "tool_choice",
    str | NULL: "previous_response_id instructions safety_identifier prompt_cache_key",
    int | NULL: "completed_at max_output_tokens max_tool_calls",
    dict | NULL: "incomplete_details error usage",
}
BY_TYPE = {
    "function": {str: "name", str | NULL: "description", dict | NULL: "parameters", bool: "strict"},
    "json_schema": {str: "name", str | NULL: "description", dict: "schema", bool: "strict"},
    "text": {},
    "message": {str: "id status role", list: "content"},
    "reasoning": {str: "id", list: "summary"},
    "function_call": {str: "id call_id name arguments status"},
}


def says(role, text, **fields):
    return {"type": "message", "role": role, "content": text, **fields}


CASES = {
    "a question": ({"input": [says("user", "Hi.")]}, "Hello."),
    "phases": (
        {
            "input": [
                says("assistant", "Counting.", phase="commentary"),
                says("assistant", "Nine.", phase="final_answer"),
                says("user", "Again?"),
            ]
        },
        thought("Nine.") + "Nine.",
    ),
    "a system prompt": ({"input": [says("system", "Be curt."), says("user", "Hi.")]}, "Hi."),
    "several turns": ({"input": [says("user", "Hi."), says("assistant", "Hello."), says("user", "Bye.")]}, "Bye."),
    "a call": (request_body(RESPONSES, tools=[WEATHER, CLOCK]), call("get_weather", city="Oslo")),
    "a schema": ({"input": "Count.", "text": {"format": {"type": "json_schema", "schema": {"type": "integer"}}}}, "7"),
    "cut off": ({"input": "Hi."}, Script("Hel", finish="length")),
    "failed": (request_body(RESPONSES, tools=[WEATHER], choice="required"), "No."),
}


def assert_has(data, fields):
    for kind, names in fields.items():
        assert [name for name in names.split() if not isinstance(data[name], kind)] == []


@pytest.mark.parametrize("case", CASES)
async def test_every_response_object_has_every_field(proxy, stream, case):
    body, script = CASES[case]
    proxy.engine.script(script)
    wire = (await proxy.send(RESPONSES, body | {"stream": stream})).wire
    responses = [event["response"] for event in wire if "response" in event] if stream else [wire]
    assert responses[-1]["status"] == {"cut off": "incomplete", "failed": "failed"}.get(case, "completed")
    for response in responses:
        assert_has(response, RESPONSE)
        assert (response["completed_at"] is None) == (response["status"] != "completed")
        for member in [*response["tools"], response["text"]["format"], *response["output"]]:
            assert_has(member, BY_TYPE[member["type"]])


async def test_the_settings_that_were_sent_are_repeated(proxy):
    given = {"temperature": 0, "top_p": 0.5, "presence_penalty": 1, "frequency_penalty": -1, "top_logprobs": 2}
    given |= {"max_tool_calls": 3, "prompt_cache_key": "k", "safety_identifier": "s", "truncation": "auto"}
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "get_time"}]}
    response = (await proxy.ask(RESPONSES, tools=[CLOCK | {"strict": True}], tool_choice=allowed, **given)).wire
    assert {name: response[name] for name in given} == given
    assert response["tools"][0]["strict"] and response["tool_choice"] == allowed | {"mode": "auto"}
