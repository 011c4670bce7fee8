"""A Responses body becomes a `Request`, or an error that names its field."""

import pytest

from proxy.dialects.responses import encrypted_content
from proxy.errors import ApiError
from proxy.request import Message, Tool, ToolCall, ToolChoice
from tests.proxy.dialects.reading import translate
from tests.replies import RESPONSES

PING = {"type": "function", "name": "ping"}
NOTES = {"type": "namespace", "name": "notes", "description": "Notes.", "tools": [PING, PING | {"name": "pong"}]}
SEARCH = {"type": "web_search"}


async def read(**fields):
    return (await translate(RESPONSES, {"input": "Hello", **fields})).request


def said(role, text):
    return {"role": role, "content": text}


async def test_the_plain_fields():
    schema = {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}
    request = await read(instructions="Hi.", reasoning={"effort": "low"}, text={"format": schema}, max_output_tokens=7)
    assert request.messages == [Message("system", "Hi."), Message("user", "Hello")]
    assert (request.reasoning_effort, request.output_schema, request.sampling.max_tokens) == (
        "low",
        schema["schema"],
        7,
    )


async def test_the_items_of_one_turn_become_one_message():
    items = [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "id": "m", **said("assistant", [{"type": "output_text", "text": "Both."}])},
        {"type": "function_call", "call_id": "a", "name": "ping", "namespace": "notes", "arguments": '{"cut'},
        {"type": "web_search_call", "id": "w"},
        {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "SELECT 1"},
        said("assistant", " Done."),
        {"type": "function_call_output", "call_id": "a", "output": "pong"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "1"}]},
        said("developer", "Hurry."),
        said("assistant", "One."),
        said("assistant", "Two."),
    ]
    calls = [ToolCall("a", "notes__ping", '{"cut'), ToolCall("b", "sql", '{"input": "SELECT 1"}')]
    assert (await read(input=items)).messages == [
        Message("assistant", "Both. Done.", "Hm.", calls),
        Message("tool", "pong", call_id="a"),
        Message("tool", "1", call_id="b"),
        Message("developer", "Hurry."),
        Message("assistant", "One.", calls=[]),
        Message("assistant", "Two.", calls=[]),
    ]


@pytest.mark.parametrize(
    ("item", "reasoning"),
    [
        ({"content": [{"text": "Full."}], "summary": [{"text": "Short."}], "encrypted_content": "Zm9v"}, "Full."),
        (
            {"content": [], "summary": [{"text": "Short."}], "encrypted_content": encrypted_content.encode("Full.")},
            "Full.",
        ),
        ({"summary": [{"text": "Short."}], "encrypted_content": "another provider's"}, "Short."),
        ({"id": "rs_1", "summary": [], "content": [], "encrypted_content": None}, None),
    ],
)
async def test_reasoning_comes_back_in_whichever_form_the_client_kept(item, reasoning):
    [message] = (await read(input=[{"type": "reasoning", **item}, said("assistant", "Yes.")])).messages
    assert message.reasoning == reasoning


def test_version_1_of_encrypted_content_stays_readable():
    """Clients hold these in saved sessions. Add a version; never change this one."""
    pinned = "tokensieve.v1.VHbDpSB0YW5rYXI_Pz8g8J-klAo="
    assert encrypted_content.decode(pinned) == "Två tankar??? 🤔\n"
    assert encrypted_content.encode("Två tankar??? 🤔\n") == pinned


async def test_namespaces_are_flattened_and_repeats_and_hosted_tools_left_out():
    more = {"type": "additional_tools", "role": "developer", "tools": [PING, NOTES]}
    request = await read(tools=[SEARCH, NOTES], input=[more, said("user", "Hello")])
    assert request.tools == [Tool("notes__ping", "Notes."), Tool("notes__pong"), Tool("ping")]


async def test_a_lark_grammar_is_shown_to_the_model():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch"'}
    [tool] = (await read(tools=[{"type": "custom", "name": "apply_patch", "format": grammar}])).tools
    assert grammar["definition"] in tool.parameters["properties"]["input"]["description"]


@pytest.mark.parametrize(
    ("choice", "mode", "names"),
    [
        (PING, "required", {"ping"}),
        (PING | {"namespace": "notes"}, "required", {"notes__ping"}),
        (PING | {"name": "pong"}, "required", {"notes__pong"}),
        ({"type": "allowed_tools", "mode": "auto", "tools": [PING, SEARCH]}, "auto", {"ping"}),
        ({"type": "allowed_tools", "mode": "required", "tools": [NOTES]}, "required", {"notes__ping", "notes__pong"}),
        ({"type": "allowed_tools", "mode": "auto", "tools": [SEARCH]}, "auto", set()),
    ],
)
async def test_tool_choice(choice, mode, names):
    assert (await read(tools=[PING, NOTES, SEARCH], tool_choice=choice)).tool_choice == ToolChoice(mode, names)


@pytest.mark.parametrize("kind", ["input_text", "encrypted_content"])
async def test_a_message_from_another_agent_is_a_users(kind):
    parts = [{"type": "input_text", "text": "Task:\n"}, {"type": kind, kind.removeprefix("input_"): "Count hives."}]
    items = [said("assistant", "Ready."), {"type": "agent_message", "author": "a", "recipient": "b", "content": parts}]
    assert (await read(input=items)).messages == [
        Message("assistant", "Ready.", calls=[]),
        Message("user", "Task:\nCount hives."),
    ]


@pytest.mark.parametrize(
    ("context", "reasoning", "preserved"),
    [("auto", ["Old.", "New."], None), ("current_turn", ["New."], None), ("all_turns", ["Old.", "New."], True)],
)
async def test_the_reasoning_context_decides_on_earlier_turns(context, reasoning, preserved):
    old, new = ({"type": "reasoning", "content": [{"text": text}]} for text in ("Old.", "New."))
    items = [said("user", "A"), old, said("assistant", "B"), said("user", "C"), new, said("assistant", "D")]
    request = await read(input=items, reasoning={"context": context})
    assert [message.reasoning for message in request.messages if message.reasoning] == reasoning
    assert len(request.messages) == 4 and request.template_kwargs.get("preserve_thinking") is preserved


async def test_the_servers_own_fields():
    passed = {"cache_salt": "s", "priority": 1, "include_reasoning": False, "structured_outputs": {"regex": "a"}}
    request = await read(**passed, min_tokens=None, logit_bias={"7": -1}, thinking_token_budget=5, top_logprobs=2)
    assert (request.extra, request.sampling.logit_bias, request.reasoning_budget) == (passed, {7: -1}, 5)
    assert request.sampling.logprobs is None
    assert (await read(include=["message.output_text.logprobs"])).sampling.logprobs == 0


@pytest.mark.parametrize(("status", "prefill"), [("incomplete", True), ("in_progress", True), ("completed", False)])
async def test_only_an_unfinished_last_message_is_a_prefill(status, prefill):
    items = [said("user", "Hi"), said("assistant", "Hel") | {"status": status}]
    assert (await read(input=items)).prefill == prefill
    assert not (await read(input=items, text={"format": {"type": "json_object"}})).prefill
    assert not (await read(input=items[::-1])).prefill


async def test_codexs_extras_change_nothing():
    extras = {"prompt_cache_key": "k", "client_metadata": {}, "include": ["reasoning.encrypted_content"]}
    assert await read(**extras, background=False, text={"verbosity": "low"}, truncation="auto") == await read()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": 5}, "input"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        ({"input": [said("user", [{"type": "input_image", "file_id": "f"}])]}, "input[0].content[0]"),
        ({"input": [{"type": "reasoning", "encrypted_content": "tokensieve.v1.!"}]}, "input[0].encrypted_content"),
        ({"input": [{"type": "reasoning", "encrypted_content": "tokensieve.v9.AA=="}]}, "input[0].encrypted_content"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"one": 1}}, "logit_bias.one"),
        ({"previous_input_messages": [{"role": "user"}]}, "previous_input_messages"),
        ({"enable_response_messages": True}, "enable_response_messages"),
        ({"reasoning": {"context": "some_turns"}}, "reasoning.context"),
        ({"input": [{"type": "agent_message"}]}, "input[0].content"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
        ({"tools": [{"type": "tool", "name": "f", "parameters": {}}]}, "tools[0].type"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ],
)
async def test_bad_input_names_its_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        await read(**fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
