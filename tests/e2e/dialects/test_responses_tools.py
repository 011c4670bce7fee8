"""Namespaces, custom tools and hosted tools on Responses, as Codex uses them."""

import pytest

from tests.bodies import WEATHER, request_body
from tests.replies import RESPONSES
from tests.scripted import call, going_on

SEARCH = {"type": "web_search"}
SQL = {"type": "custom", "name": "sql", "format": {"type": "grammar", "syntax": "regex", "definition": r"SELECT \d+"}}
SKY = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [{"type": "function", **WEATHER}]}


async def ask(proxy, tools, **fields):
    return await proxy.send(RESPONSES, request_body(RESPONSES, **fields) | {"tools": tools})


@pytest.mark.parametrize("written", ["sky__get_weather", "get_weather"])
async def test_a_namespaced_call_comes_back_with_its_namespace_apart(proxy, written):
    proxy.engine.script(call(written, city="Paris"))
    [item] = (await ask(proxy, [SEARCH, SKY])).wire["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "sky", "get_weather")
    assert "sky__get_weather" in proxy.prompt and "web_search" not in proxy.prompt


async def test_input_that_breaks_a_custom_tools_regex_is_written_again(proxy, stream):
    proxy.engine.script(call("sql", input="SELECT 1; DROP"), going_on(call("sql", input="SELECT 1")))
    assert (await ask(proxy, [SQL], stream=stream)).calls == [("sql", {"input": "SELECT 1"})]


@pytest.mark.parametrize(
    ("tools", "fields", "param"),
    [
        ([SEARCH], {"tool_choice": "required"}, "tool_choice"),
        (
            [SEARCH, SQL],
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}},
            "tool_choice",
        ),
        ([SKY, {"type": "function", "name": "sky__get_weather"}], {}, "tools"),
        ([], {"input": "x" * 210_000}, "input"),
    ],
    ids=["only hosted tools", "only hosted tools allowed", "names collide", "too long"],
)
async def test_a_refusal_names_the_field_as_this_dialect_does(proxy, tools, fields, param):
    assert (await ask(proxy, tools, **fields)).error["param"] == param
