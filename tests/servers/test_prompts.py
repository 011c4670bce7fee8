"""The prompt's ids at the engine: the direct ones, but for the rewrites of docs/prompts.md."""

import pytest

from tests.servers.comparison import QUESTION, Comparison
from tests.servers.examples import HISTORY, NO_THINKING, TOOLS, tool
from tests.servers.models import JSON_CALLER, SMOLLM3, Model
from tests.servers.rewrites import rewritten
from tests.serving import CLIENT

PICKY = Model(SMOLLM3.source, "hermes", reasons=True, template="picky.jinja")
SERVERS = ["vllm", "sglang"]
ON_BOTH = pytest.mark.models(JSON_CALLER, PICKY, servers=SERVERS)
ON_LENIENT = pytest.mark.models(JSON_CALLER, servers=SERVERS)
ON_PICKY = pytest.mark.models(PICKY, servers=SERVERS)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(*ids):
    function = {"name": "get_weather", "arguments": '{"city":"Zürich"}'}
    return say("assistant", None, tool_calls=[{"id": id, "type": "function", "function": function} for id in ids])


def result(id):
    return say("tool", f"Result {id}", tool_call_id=id)


def function(**fields):
    return {"tools": [{"type": "function", "function": fields}]}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def each(shapes):
    return pytest.mark.parametrize("fields", shapes.values(), ids=shapes)


ASK, AGAIN, ANSWER = QUESTION[0], say("user", "And tomorrow?"), say("assistant", "Sunny.")
RULE, OTHER_RULE = say("system", "Be brief."), say("system", "Be kind.")
SCHEMA = TOOLS[0]["function"]["parameters"]

ANY_TEMPLATE = {
    "system": chat(RULE, ASK),
    "empty system": chat(say("system", ""), ASK),
    "names": chat(RULE | {"name": "boss"}, ASK | {"name": "ann"}),
    "two questions": chat(ASK, AGAIN),
    "answer first": chat(ANSWER, ASK),
    "empty answer": chat(ASK, say("assistant", ""), AGAIN),
    "whitespace": chat(say("user", "  Hello \n\n"), say("assistant", "\n Hi. "), AGAIN),
    "parts": chat(say("system", parts("Be", "brief.")), say("user", parts("One.", "Two.", "Three."))),
    "answer in parts": chat(ASK, say("assistant", parts("Sun", "ny.")), AGAIN),
    "result in parts": chat(ASK, calling("a"), result("a") | {"content": parts("Dry.", "Warm.")}, tools=TOOLS),
    "inline reasoning": chat(ASK, say("assistant", "<think>Hm.</think>Sunny."), AGAIN),
    "a call": chat(*HISTORY, tools=TOOLS),
    "two calls": chat(ASK, calling("a", "b"), result("a"), result("b"), AGAIN, tools=TOOLS),
    "calls and no tools": chat(*HISTORY),
    "a result with no call": chat(ASK, ANSWER, result("a"), tools=TOOLS),
    "a made-up id": chat(ASK, calling("a"), result("0"), tools=TOOLS),
    "strict": {"tools": [tool("one", SCHEMA, strict=True), tool("other", SCHEMA, strict=False)]},
    "keys in another order": function(parameters=SCHEMA, description="Looks.", name="look"),
    "deferred": {"tools": [tool("one", SCHEMA, defer_loading=True), tool("other", SCHEMA) | {"defer_loading": True}]},
    "unknown keys": {"tools": [tool("one", SCHEMA, returns="text") | {"cache_control": {"type": "ephemeral"}}]},
    "thinking off": NO_THINKING,
    **{f"effort {effort}": {"reasoning_effort": effort} for effort in ("none", "low", "medium", "xhigh")},
}
LENIENT_TEMPLATE = {
    "two systems": chat(RULE, OTHER_RULE, ASK),
    "late systems": chat(ASK, RULE, calling("a"), result("a"), RULE, ANSWER, RULE, AGAIN, tools=TOOLS),
    "reasoning": chat(ASK, ANSWER | {"reasoning_content": "Hm."}, AGAIN),
    "a bare tool": function(name="ping"),
    "an empty schema": function(name="ping", description="", parameters={}),
    "documents": {"chat_template_kwargs": {"documents": [{"title": "Paris", "text": "It rains."}]}},
    **{f"effort {effort}": {"reasoning_effort": effort} for effort in ("minimal", "high", "max")},
}
ALWAYS_REWRITTEN = {
    "no calls allowed": {"tools": TOOLS, "tool_choice": "none"},
    "a named tool": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get_time"}}},
    "a developer": chat(RULE, say("developer", "Be kind."), ASK),
    "results out of order": chat(ASK, calling("a", "b"), result("b"), result("a"), tools=TOOLS),
    "a missing result": chat(ASK, calling("a", "b"), result("b"), AGAIN, tools=TOOLS),
}
REWRITTEN_FOR_PICKY = {
    "an unknown effort": ({"reasoning_effort": "high"}, {"reasoning_effort": "xhigh"}),
    "two systems": (chat(RULE, OTHER_RULE, ASK), chat(say("system", "Be brief.\n\nBe kind."), ASK)),
    "a late system": (chat(ASK, ANSWER, RULE), chat(ASK, ANSWER, say("user", "Be brief."))),
    "a bare tool": (
        function(name="ping"),
        function(name="ping", description="", parameters={"type": "object", "properties": {}}),
    ),
    "reasoning": (
        chat(ASK, ANSWER | {"reasoning": "Hm."}, AGAIN),
        chat(ASK, say("assistant", "<think>\nHm.\n</think>\n\nSunny."), AGAIN),
    ),
}


@pytest.fixture
def compare(server, proxies, route):
    return Comparison(server, proxies(route), stream=False)


def check(compare, fields, directly):
    ours, direct = compare.ours("Hi", max_tokens=1, **fields), compare.direct("Hi", max_tokens=1, **directly)
    check_ids(compare.server, ours.generations[0].prompt, direct.generations[0].prompt)


def check_ids(server, ours, direct):
    assert server.vocabulary.join(ours) == server.vocabulary.join(direct)
    assert ours == direct


@ON_BOTH
@each(ANY_TEMPLATE)
def test_the_prompt_is_the_direct_one(compare, fields):
    check(compare, fields, fields)


@ON_LENIENT
@each(LENIENT_TEMPLATE)
def test_what_a_template_takes_is_not_rewritten(compare, fields):
    check(compare, fields, fields)


@ON_BOTH
@each(ALWAYS_REWRITTEN)
def test_the_rewrites_for_every_template(compare, fields):
    check(compare, fields, rewritten(fields))


@ON_PICKY
@each(REWRITTEN_FOR_PICKY)
def test_what_a_template_refuses_or_drops_is_rewritten(compare, fields):
    check(compare, *fields)


@pytest.mark.models(JSON_CALLER, PICKY, servers=SERVERS, modes=["raw"])
@pytest.mark.parametrize("begun", ["It is", "It is ", "<think>\nHm.\n</think>\n\nIt is"])
def test_a_prefill_is_continued_as_the_server_continues_a_message(compare, server, begun):
    messages = [ASK, say("assistant", begun)]
    expected = messages
    if (server.name, server.model) == ("sglang", PICKY):
        # SGLang would put the message inside the reasoning that the prompt opens.
        expected = [
            ASK,
            say("assistant", begun.removeprefix("<think>\n") if "<" in begun else f"\n</think>\n\n{begun}"),
        ]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    direct = compare.direct("Hi", max_tokens=1, messages=expected, **going_on).generations[0].prompt
    server.play("Hi")
    body = {"model": server.model_id, "max_tokens": 1, "messages": messages}
    CLIENT.post(f"{compare.proxy.url}/v1/messages", json=body).raise_for_status()
    ours = server.generations[0].prompt
    if expected is messages:
        check_ids(server, ours, direct)
    else:
        assert server.vocabulary.join(ours) == server.vocabulary.join(direct)
