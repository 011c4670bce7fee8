"""Bodies that real SDKs sent. The scripted model calls a tool if it must, and otherwise answers."""

import json

import pytest

from tests.outside import shared_cases
from tests.replies import read_error
from tests.scripted import call, going_on, thought

TRIP = {"city": "Oslo", "cabin": "economy", "travellers": [{"name": "Ana", "age": 31, "address": None}], "budget": None}
ARGUMENTS = {
    "save_tree": {"root": {"label": "a", "children": []}, "overwrite": False},
    "draw": {"shape": {"kind": "circle", "radius": 2}, "tags": ["x"]},
    "book_trip": {"trip": TRIP, "note": None},
    "tag_files": {"labels": {"a.txt": 1}, "limit": 5, "code": "AB-12", "when": "2026-01-02", "point": [1, 2]},
    "run_sql": {"input": "SELECT 1"},
    "Verdict": {"ok": True, "reason": "Odd.", "score": None},
}


def required_tool(body):
    """In these bodies, a choice that demands a call always permits the first tool."""
    if body.get("tool_choice", "auto") in ("auto", "none"):
        return None
    tool = body["tools"][0]
    return tool.get("name") or tool[tool["type"]]["name"]


def arguments_for(tool, body):
    """Clients declare the same tool with more or fewer parameters."""
    declared = json.dumps(body.get("tools"))
    return {key: value for key, value in ARGUMENTS.get(tool, {}).items() if key == "input" or f'"{key}"' in declared}


def answer(body):
    wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format")
    return json.dumps({key: ARGUMENTS["Verdict"][key] for key in wanted["schema"]["required"]}) if wanted else "Done."


def refers_to_state(body):
    return "previous_response_id" in body or "thread" in body or '"item_reference"' in json.dumps(body)


@pytest.mark.parametrize("case", shared_cases("client-requests.jsonl"))
async def test_a_captured_request_is_answered(proxy, case):
    path, body = case["path"], case["body"]
    if refers_to_state(body):
        response = await proxy.http.post(path, json=body)
        code = read_error(path, response.json())["code"]
        assert code in ("previous_response_not_found", "item_not_found", "thread_unsupported_request")
        assert response.status_code in (400, 404) and not proxy.engine.generations
    elif path.endswith("/count_tokens"):
        assert (await proxy.http.post(path, json=body)).json()["input_tokens"] > 100
    else:
        tool = required_tool(body)
        arguments = arguments_for(tool, body)
        proxy.engine.script(going_on(thought("Hm.") + (call(tool, **arguments) if tool else answer(body))))
        reply = await proxy.send(path, body)
        assert (reply.error, reply.reasoning) == (None, "Hm.")
        assert (reply.calls, reply.text) == (([(tool, arguments)], "") if tool else ([], answer(body)))
        assert ("THINK1" in proxy.prompt) == ("THINK1" in json.dumps(body))
