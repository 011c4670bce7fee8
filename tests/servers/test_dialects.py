"""Responses and Messages, through the proxy and on the server's own routes of those names."""

from datetime import date

import pytest

from tests.replies import CHAT, MESSAGES, RESPONSES, read_reply
from tests.servers.examples import after_thought, json_format, object_of, tool, written
from tests.servers.models import CONTEXT_LENGTH, JSON_CALLER
from tests.serving import CLIENT

pytestmark = pytest.mark.models(JSON_CALLER, servers=["vllm", "sglang"])
only_on_vllm = pytest.mark.models(JSON_CALLER, servers=["vllm"])

HELLO = {"role": "user", "content": "Hello."}
SUNNY = after_thought("It is sunny.")


@pytest.fixture
def send(server, proxies, route):
    """Gives the reply and the engine's first generation."""

    def send(path, body, script=SUNNY, direct=False):
        url = (server if direct else proxies(route)).url
        server.play(script)
        response = CLIENT.post(url + path, json={"model": server.model_id, **body}, timeout=60)
        assert response.is_success, response.text
        return response, server.generations[0]

    return send


@pytest.fixture
def both(send):
    """Gives the bodies of the direct reply and of ours, once it is checked that the engine got the same prompt."""

    def both(path, body, script=SUNNY):
        (direct, theirs), (reply, ours) = (send(path, body, script, direct) for direct in (True, False))
        assert ours.prompt == theirs.prompt
        return direct.json(), read_reply(path, reply).wire

    return both


@only_on_vllm
def test_a_message_with_no_content_is_an_empty_one(both):
    both(CHAT, {"messages": [{"role": "user"}]})


def test_a_request_id_names_the_response(both):
    direct, ours = both(RESPONSES, {"input": "Hello.", "request_id": "run-7", "cache_salt": "pepper", "priority": 0})
    assert ours["id"] == direct["id"] == "run-7"


@only_on_vllm
def test_a_message_from_another_agent(both):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    both(RESPONSES, {"input": [HELLO, {"type": "agent_message", "author": "a", "recipient": "b", "content": parts}]})


@pytest.mark.models(JSON_CALLER, servers=["vllm"])
@pytest.mark.parametrize(
    "fields",
    [{"ignore_eos": True}, {"include_reasoning": False}, {"truncation": "auto", "input": "word " * CONTEXT_LENGTH}],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_has_the_same_effect(both, fields):
    direct, ours = both(RESPONSES, {"input": "Hello.", "max_output_tokens": 40, **fields})
    assert [item["type"] for item in ours["output"]] == [item["type"] for item in direct["output"]]
    assert ours["usage"]["output_tokens"] == direct["usage"]["output_tokens"]


def test_log_probabilities_spell_the_text(send):
    text = "Il fait beau 🦩, très beau."
    body = {"input": "Hello.", "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    for stream in (False, True):
        wire = read_reply(RESPONSES, send(RESPONSES, body | {"stream": stream}, after_thought(text))[0]).wire
        tokens = (wire[-1]["response"] if stream else wire)["output"][-1]["content"][0]["logprobs"]
        spelled = "".join(token["token"] for token in tokens)
        assert spelled.startswith("Il fait beau") and spelled.endswith("très beau.")


@only_on_vllm
def test_a_tool_that_is_added_later(both):
    late = {"name": "get_time", "description": "Looks it up.", "input_schema": object_of(city={"type": "string"})}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": late}}
    both(MESSAGES, {"messages": [HELLO, {"role": "system", "content": [addition]}], "max_tokens": 99})


def test_a_limit_of_zero_sends_the_usual_prompt(send):
    (_, usual), (reply, warming) = (send(MESSAGES, {"messages": [HELLO], "max_tokens": limit}) for limit in (99, 0))
    assert warming.prompt == usual.prompt and len(warming.tokens) == 1
    assert (reply.json()["content"], read_reply(MESSAGES, reply).tokens) == ([], (len(usual.prompt), 0))


@only_on_vllm
def test_a_strict_schema_that_is_loosely_written(send):
    name = {"type": "string", "pattern": r"^[\w-.]+$"}
    schema = object_of(page={"$ref": "#/$defs/Page[Item]"}) | {"$defs": {"Page[Item]": object_of(name=name)}}
    body = {"messages": [HELLO], "tools": [tool("open", schema, strict=True)], "tool_choice": "required"}
    for text in ("a-b.c", "a/b"):
        script = after_thought(written(JSON_CALLER, ("open", {"page": {"name": text}})))
        [(_, arguments)] = read_reply(CHAT, send(CHAT, body, script)[0]).calls
        assert (arguments["page"]["name"] == text) == (text == "a-b.c")


@pytest.mark.models(JSON_CALLER)
def test_a_strict_tools_strings_are_held_to_their_formats(send):
    schema = object_of(day={"type": "string", "format": "date"}, to={"type": "string", "format": "email"})
    script = after_thought(written(JSON_CALLER, ("invite", {"day": "next Tuesday", "to": "ana @example.org"})))
    body = {"messages": [HELLO], "tools": [tool("invite", schema, strict=True)]}
    [(_, arguments)] = read_reply(CHAT, send(CHAT, body, script)[0]).calls
    assert date.fromisoformat(arguments["day"]) and arguments["to"] == "ana@example.org"


@pytest.mark.models(JSON_CALLER, servers=["llama.cpp"])
def test_a_format_that_a_server_cannot_hold_fails_no_answer(send):
    body = {"messages": [HELLO], "response_format": json_format(object_of(to={"type": "string", "format": "email"}))}
    assert read_reply(CHAT, send(CHAT, body, after_thought('{"to": "nobody"}'))[0]).ending == "stop"
