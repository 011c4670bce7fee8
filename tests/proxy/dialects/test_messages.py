"""A Messages body becomes a `Request`, or an error that names its field."""

import pytest

from proxy.dialects import messages
from proxy.dialects.error_bodies import anthropic_error
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError
from proxy.request import Message, Tool, ToolCall, ToolChoice

HELLO = {"role": "user", "content": "Hello"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def read(*turns, **fields):
    return messages.read({"messages": list(turns or [HELLO]), "max_tokens": 9, **fields}).request


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def change(kind, name, **definition):
    target = {"type": "tool_definition", "definition": {"name": name, **definition}}
    return {"type": f"tool_{kind}", "tool": target if definition else {"type": "tool_reference", "name": name}}


def test_a_tool_loop_becomes_chat_messages():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    use = {"type": "tool_use", "id": "t1", "name": "save", "input": {"id": 2**70, "note": None}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [text("disk full")], "is_error": True}
    assert read(
        {"role": "assistant", "content": [thinking, {"type": "redacted_thinking"}, text("Saving."), use]},
        {"role": "user", "content": [text("Why?"), result]},
    ).messages == [
        Message(
            "assistant", "Saving.", "Hm.", [ToolCall("t1", "save", '{"id": 1180591620717411303424, "note": null}')]
        ),
        Message("tool", "Error:\ndisk full", call_id="t1"),
        Message("user", "Why?"),
    ]


def test_system_text_keeps_its_place_and_loses_the_attribution_line():
    system = [text("x-anthropic-billing-header: cc_version=2; cch=1f;"), text("Be brief."), text("Be kind.")]
    assert read(HELLO, {"role": "system", "content": "Hurry."}, system=system).messages == [
        Message("system", "Be brief.\nBe kind."),
        Message("user", "Hello"),
        Message("system", "Hurry."),
    ]


def test_a_final_assistant_message_is_a_prefill_unless_it_is_empty():
    assert read(HELLO, {"role": "assistant", "content": "The answer is"}).prefill
    assert read(HELLO, {"role": "assistant", "content": ""}) == read(HELLO)
    assert not read(HELLO).prefill


def test_documents_and_search_results_become_text_and_images_become_parts():
    document = {"type": "document", "title": "Memo", "source": {"type": "text", "data": "Hi."}}
    found = {"type": "search_result", "title": "Wiki", "source": "wiki/1", "content": [text("Fact.")]}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    first, second = read({"role": "user", "content": [document, found]}, {"role": "user", "content": [image]}).messages
    assert first.content == "Memo\nHi.\nWiki (wiki/1)\nFact."
    assert second.content == [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


def test_tools_and_their_choice():
    tools = [SEARCH, {"name": "ping", "input_schema": {"type": "object"}, "strict": True, "defer_loading": True}]
    request = read(tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    assert request.tools == [Tool("ping", None, {"type": "object"}, strict=True)]
    assert request.tool_choice == ToolChoice("required", parallel=False)
    assert read(tool_choice={"type": "tool", "name": "ping"}).tool_choice == ToolChoice("required", frozenset(["ping"]))


@pytest.mark.parametrize(
    ("changes", "tools"),
    [
        ([change("addition", "c", description="C")], [Tool("a"), Tool("b"), Tool("c", "C")]),
        ([change("addition", "a", description="A")], [Tool("a", "A"), Tool("b")]),
        ([change("removal", "a"), change("removal", "unknown")], [Tool("b")]),
        ([change("removal", "a"), change("addition", "a")], [Tool("a"), Tool("b")]),
        ([change("addition", "c", description="C"), change("removal", "c")], [Tool("a"), Tool("b")]),
        ([change("addition", **SEARCH)], [Tool("a"), Tool("b")]),
    ],
)
def test_system_messages_add_and_remove_tools(changes, tools):
    request = read(
        HELLO, *map(system, changes), system(text("Hurry."), changes[-1]), tools=[{"name": "a"}, {"name": "b"}]
    )
    assert request.tools == tools and request.messages == [Message("user", "Hello"), Message("system", "Hurry.")]


def test_a_system_message_for_one_turn_goes_with_the_next_user_message():
    turn = [HELLO, system(text("Hurry."), clear_at="next_user_message"), system(text("Be kind."), clear_at="never")]
    contents = [message.content for message in read(*turn, {"role": "assistant", "content": "Hi"}, *turn).messages]
    assert contents == ["Hello", "Be kind.", "Hi", "Hello", "Hurry.", "Be kind."]


def test_the_latest_effort_wins():
    efforts = [system(output_config={"effort": effort}) for effort in ("max", "low", None)]
    request = read(*efforts, HELLO, output_config={"effort": "high"})
    assert (request.reasoning_effort, request.messages) == ("low", [Message("user", "Hello")])


def test_only_fields_that_servers_honour_on_this_route_are_passed_on():
    assert read(cache_salt="s", min_tokens=2, priority=1).extra == {"cache_salt": "s", "min_tokens": 2}


def test_a_tools_examples_join_its_schema():
    tool = {"name": "ping", "input_schema": {"type": "object"}, "input_examples": [{"host": "a"}]}
    assert read(tools=[tool]).tools == [Tool("ping", None, {"type": "object", "examples": [{"host": "a"}]})]


@pytest.mark.parametrize(
    ("kind", "thinking"), [("enabled", True), ("disabled", False), ("between_tools", False), ("adaptive", None)]
)
def test_thinking(kind, thinking):
    request = read(thinking={"type": kind, "budget_tokens": 5}, output_config={"effort": "max"})
    assert (request.thinking, request.reasoning_budget, request.reasoning_effort) == (thinking, 5, "max")


def test_the_output_format_is_read_from_either_place():
    wanted = {"type": "json_schema", "schema": {"type": "integer"}}
    assert read(output_config={"format": wanted}).output_schema == wanted["schema"]
    assert read(output_format=wanted).output_schema == wanted["schema"]


def test_claude_codes_extras_change_nothing():
    assert read(metadata={"user_id": "u"}, context_management={"edits": []}, mcp_servers=[], next_month=1) == read()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [HELLO, system(clear_at="noon")]}, "messages[1].clear_at"),
        ({"messages": [HELLO, system(change("addition", "unknown"))]}, "messages[1].content[0].tool.name"),
        (
            {"messages": [HELLO, system({"type": "tool_addition", "tool": {"type": "mcp_toolset_reference"}})]},
            "messages[1].content[0].tool.type",
        ),
        ({"messages": [{"role": "user", "content": [change("removal", "a")]}]}, "messages[0].content[0].type"),
        ({"stop": ["END"]}, "stop"),
        ({"thread": {"type": "create"}}, "thread"),
        ({"mcp_servers": [{"name": "docs"}]}, "mcp_servers"),
        ({"system": [{"type": "image"}]}, "system[0].type"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "messages[0].content[0].tool_use_id"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "file"}}]}]},
            "messages[0].content[0].source.type",
        ),
        ({"tool_choice": "auto"}, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
    ],
)
def test_bad_input_names_its_field(fields, param):
    with pytest.raises(ApiError) as refusal:
        read(**fields)
    assert refusal.value.status == 400 and repr(param) in anthropic_error(refusal.value)["error"]["message"]


def test_an_overflow_has_the_words_that_clients_look_for():
    error = anthropic_error(ApiError(400, "9000 tokens do not fit.", code=CONTEXT_LENGTH_EXCEEDED))["error"]
    assert error["message"] == "prompt is too long: 9000 tokens do not fit."
