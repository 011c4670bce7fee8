"""A Chat Completions body becomes a `Request`, or an error that names its field."""

import pytest

from engine_adapter.contract import Sampling
from proxy.dialects import chat
from proxy.errors import ApiError
from proxy.request import Message, Tool, ToolCall, ToolChoice

HELLO = [{"role": "user", "content": "Hello"}]
PING = {"type": "function", "function": {"name": "ping"}}


def read(**fields):
    return chat.read({"messages": HELLO, **fields}).request


def test_sampling_fields_are_all_honoured():
    fields = {"temperature": 0, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": -7, "repetition_penalty": 1.1}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": -1}
    request = read(
        **fields, max_tokens=5, max_completion_tokens=9.0, logit_bias={"42": -100}, logprobs=True, stop=["x", ""]
    )
    assert request.sampling == Sampling(**fields, max_tokens=9, logit_bias={42: -100}, logprobs=0)
    assert (request.stop, request.extra) == (["x"], {})


def test_null_is_the_same_as_absent():
    names = ["model", "tools", "tool_choice", "n", "stop", "stream", "stream_options", "response_format", "prompt", "x"]
    assert read(**dict.fromkeys(names)) == read()


def test_a_tool_needs_only_a_name_and_hosted_tools_are_left_out():
    assert read(tools=[{"type": "web_search"}, PING]).tools == [Tool("ping")]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("none", ToolChoice("none", parallel=False)),
        ("required", ToolChoice("required", parallel=False)),
        (PING, ToolChoice("required", frozenset(["ping"]), False)),
        ({"type": "custom", "custom": {"name": "sql"}}, ToolChoice("required", frozenset(["sql"]), False)),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [PING]}},
            ToolChoice("auto", frozenset(["ping"]), False),
        ),
    ],
)
def test_tool_choice(choice, expected):
    assert read(tool_choice=choice, parallel_tool_calls=False).tool_choice == expected


def test_a_custom_tool_is_a_function_of_one_string_whose_regex_is_enforced():
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "yes|no"}}
    [tool] = read(tools=[{"type": "custom", "custom": {"name": "vote", "format": grammar}}]).tools
    assert tool.strict and tool.parameters["properties"] == {"input": {"type": "string", "pattern": "^(?:yes|no)$"}}


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_history_keeps_reasoning_and_arguments_however_broken(key):
    calls = [
        {"id": "a", "type": "function", "index": 0, "function": {"name": "f", "arguments": '{"cut": "he'}},
        {"id": "b", "function": {"name": "f", "arguments": "", "parsed_arguments": None}},
        {"id": "c", "function": {"name": "f", "arguments": {"n": 2**70}}},
        {"id": "d", "type": "custom", "custom": {"name": "sql", "input": "SELECT 'å'"}},
    ]
    turn = {"role": "assistant", "content": None, key: "Hm.", "tool_calls": calls, "audio": None, "function_call": None}
    assistant, result = read(messages=[turn, {"role": "tool", "tool_call_id": "a", "content": "ok"}]).messages
    assert (assistant.content, assistant.reasoning) == ("", "Hm.")
    assert assistant.calls == [
        ToolCall("a", "f", '{"cut": "he'),
        ToolCall("b", "f", ""),
        ToolCall("c", "f", '{"n": 1180591620717411303424}'),
        ToolCall("d", "sql", '{"input": "SELECT \'å\'"}'),
    ]
    assert result == Message("tool", "ok", call_id="a")


def test_text_parts_are_joined_unless_there_is_media():
    text, image = {"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": "data:,"}}
    turns = [{"role": "user", "content": parts} for parts in ([text, text | {"cache_control": {}}], [text, image])]
    assert [message.content for message in read(messages=turns).messages] == ["Look\nLook", [text, image]]


def test_response_format():
    schema = {"type": "array", "default": None}
    assert read(response_format={"type": "text"}).output_schema is None
    assert read(response_format={"type": "json_object"}).output_schema == {"type": "object"}
    assert read(response_format={"type": "json_schema", "json_schema": {"schema": schema}}).output_schema == schema


def test_reasoning_controls():
    request = read(reasoning_effort="low", thinking={"type": "enabled", "budget_tokens": 9})
    assert (request.reasoning_effort, request.thinking, request.reasoning_budget) == ("low", True, 9)
    request = read(reasoning={"effort": "high"}, thinking_token_budget=0, chat_template_kwargs={"a": None})
    assert (request.reasoning_effort, request.reasoning_budget, request.template_kwargs) == ("high", 0, {"a": None})
    request = read(reasoning={"enabled": False, "max_tokens": 5})
    assert (request.thinking, request.reasoning_budget) == (False, 5)


def test_fields_that_we_do_not_read_are_the_upstreams():
    theirs = {"user": "u", "echo": True, "input_ids": [1], "typical_p": 0.9, "profile": "fast"}
    assert read(**theirs, modalities=["text"], min_tokens=None).extra == theirs


def test_only_a_plain_answer_is_continued_by_us():
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert read(messages=begun, continue_final_message=True).prefill
    assert not read(messages=begun).prefill and not read(continue_final_message=True).prefill


def test_a_mode_in_the_shape_of_a_named_choice_is_that_mode():
    assert read(tool_choice={"type": "none", "function": {"name": ""}}).tool_choice.mode == "none"


@pytest.mark.parametrize(
    "field",
    [
        {"chat_template": "{{ 1 }}"},
        {"lora_path": "adapter"},
        {"adapters": "/tmp"},
        {"functions": [{"name": "f"}]},
        {"modalities": ["text", "audio"]},
        {"web_search_options": {}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_what_we_cannot_honour_is_refused_by_name(field):
    with pytest.raises(ApiError) as refusal:
        read(**field)
    assert (refusal.value.status, refusal.value.code, refusal.value.param) == (400, "unsupported_parameter", *field)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "user", "content": 5}]}, "messages[1].content"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"messages": [{"role": "user", "content": [{"type": "smell"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "messages[0].tool_calls[0].function"),
        ({"temperature": "0.5"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"stream": "true"}, "stream"),
        ({"n": 0}, "n"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"stop": ["a", 5]}, "stop[1]"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        ({"top_logprobs": 3}, "top_logprobs"),
        ({"reasoning_effort": True}, "reasoning_effort"),
        ({"reasoning_effort": ""}, "reasoning_effort"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "f", "parameters": "{}"}}]}, "tools[0].function.parameters"),
        ({"tools": [PING | {"type": "Function"}]}, "tools[0].type"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ],
)
def test_bad_input_names_its_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        read(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert param in refusal.value.message


def test_an_error_does_not_repeat_a_huge_name():
    with pytest.raises(ApiError) as refusal:
        read(**{"template_" + "x" * 100_000: True})
    assert len(refusal.value.message) + len(refusal.value.param) < 500
