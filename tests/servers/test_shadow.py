"""Shadow mode changes nothing on a real server, and counts the faults that `doctor` finds."""

import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager

import pytest

from engine_adapter.wire.limits import MAX_EVENT_BYTES
from proxy.audit.checker import FAULT_KINDS
from proxy.audit.reply_reader import ReplyReader
from tests.bodies import WEATHER, request_body
from tests.replies import CHAT, MESSAGES, PATHS, RESPONSES
from tests.servers.comparison import ROUTES, proxy_for
from tests.servers.examples import CITY, json_format, object_of
from tests.servers.launch import launch
from tests.servers.models import GRANITE, JSON_CALLER
from tests.serving import CLIENT, TOKENSIEVE, environment

pytestmark = pytest.mark.models(GRANITE, servers=["vllm", "llama.cpp"])

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
NEW_EACH_TIME = re.compile(
    rb'"(id|item_id|call_id)": ?"[^"]*"|"(created|created_at|completed_at)": ?\d+|"timings": ?\{[^}]*\}'
    rb'|"(cached_tokens|cache_write_tokens|cache_creation_input_tokens|cache_read_input_tokens|input_tokens)": ?\d+'
)
UNLIKE_HEADERS = ("date", "content-length", "connection", "keep-alive", "transfer-encoding", "access-control-")
"""These vary with the ids, or belong to one connection, or follow --allow-origin."""
FORECAST = {
    "name": "get_forecast",
    "description": "Get a city's forecast for a number of days.",
    "parameters": object_of(city={"type": "string"}, days={"type": "integer", "minimum": 1, "maximum": 7}),
}
OWN_REQUESTS = [
    (CHAT, request_body(CHAT, tools=[WEATHER], stream=True)),
    (CHAT, request_body(CHAT, "Get the forecast for Paris for 30 days.", tools=[FORECAST])),
    (CHAT, request_body(CHAT, tools=[WEATHER], choice="none")),
    (CHAT, request_body(CHAT, "Tell me about the capital of France.", response_format=json_format(CITY))),
    (RESPONSES, request_body(RESPONSES, tools=[WEATHER], stream=True)),
    (RESPONSES, request_body(RESPONSES, "Get the forecast for Rome for 14 days.", tools=[FORECAST])),
    (MESSAGES, request_body(MESSAGES, tools=[WEATHER], stream=True)),
    (MESSAGES, request_body(MESSAGES, "I live in Paris. Say hello.", tools=[WEATHER], choice="required", limit=60)),
]


@pytest.fixture
def shadow(proxies):
    return proxies(ROUTES[0], "--shadow")


def post(server, url, path, body):
    body = body | {"model": server.model_id, "temperature": 0}
    # llama.cpp closes the connection after a stream, and does not say so.
    return CLIENT.post(url + path, json=body, headers={"Connection": "close"}, timeout=300)


def comparable(response):
    """The body is cut at its commas, so that a failure shows the field."""
    headers = [pair for pair in response.headers.raw if not pair[0].decode().lower().startswith(UNLIKE_HEADERS)]
    return [response.status_code, *sorted(headers), *NEW_EACH_TIME.sub(b"", response.content).split(b",")]


def put_together(path, response):
    """A server that is not held back merges tokens into events differently each time."""
    reader = ReplyReader(path, response.headers["Content-Type"], MAX_EVENT_BYTES)
    reader.feed(response.content)
    choice = reader.close().choice()
    assert choice.finish
    return choice.message(), choice.finish


@contextmanager
def counted(shadow, replies):
    """Gives the counts by label, which are filled in once so many more replies have been checked."""

    def counts():
        found = (
            (re.fullmatch(r"tokensieve_shadow_\w+_total\{\w+=(\w+)}", name), n) for name, n in shadow.metrics().items()
        )
        return Counter({match[1]: int(number) for match, number in found if match})

    before, new = counts(), Counter()
    yield new
    shadow.wait_until(
        lambda: sum(n for label, n in (counts() - before).items() if label not in FAULT_KINDS) == replies, 30
    )
    new.update(counts() - before)


@pytest.mark.parametrize("streams", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("path", PATHS)
def test_a_reply_is_the_direct_one(server, shadow, path, streams):
    """A server that is slow to start a route, or gets tokens fast, merges them into events differently each time."""
    body = request_body(path, tools=[WEATHER], stream=streams)
    server.play(CALL)
    post(server, server.url, path, body)
    server.play(f"I will look.\n{CALL}", delay=0.1 * streams)
    direct = post(server, server.url, path, body)
    with counted(shadow, 1) as counts:
        ours = post(server, shadow.url, path, body)
    assert direct.status_code == 200 and comparable(ours) == comparable(direct)
    assert counts == {"sound": 1} and len(server.generations) == 2


def test_a_refusal_is_the_direct_one(server, shadow):
    with counted(shadow, 1) as counts:
        direct, ours = (post(server, each.url, CHAT, {"messages": 7}) for each in (server, shadow))
    assert direct.status_code == 400 and (comparable(ours), counts) == (comparable(direct), {"server_error": 1})


@pytest.mark.models(GRANITE, servers=["vllm"])
@pytest.mark.parametrize(
    ("output", "kind"),
    [
        (CALL.replace("}}", "}"), "call_in_text"),
        (CALL.replace('"Paris"', "7"), "invalid_call"),
        (CALL.replace("get_weather", "get_news"), "forbidden_call"),
        ("<think>Hm.</think>Sunny.", "leaked_markup"),
        ("", "empty_turn"),
    ],
)
def test_a_fault_is_counted_in_every_dialect(server, shadow, output, kind):
    server.play(output)
    with counted(shadow, len(PATHS)) as counts:
        for path in PATHS:
            post(server, shadow.url, path, request_body(path, tools=[WEATHER]))
    assert counts == {"faulty": len(PATHS), kind: len(PATHS)}


@pytest.mark.slow
def test_the_real_models_replies_are_kept_and_its_faults_are_those_that_doctor_finds(server, shadow, tmp_path):
    server.play()
    bodies = [(path, body | {"temperature": 0}) for path, body in OWN_REQUESTS]
    with counted(shadow, len(bodies)) as counts:
        for path, body in bodies:
            direct, ours = (post(server, each.url, path, body) for each in (server, shadow))
            assert put_together(path, ours) == put_together(path, direct)
            assert body.get("stream") or comparable(ours) == comparable(direct)
    (tmp_path / "requests.jsonl").write_text("\n".join(json.dumps({"url": url, "body": body}) for url, body in bodies))
    flags = ["--upstream", server.url, "--requests", tmp_path / "requests.jsonl", "--repeats", "1"]
    printed = subprocess.run([TOKENSIEVE, "doctor", *flags], env=environment(), capture_output=True, text=True).stdout
    found = Counter(
        {kind: int(count) for kind, count in re.findall(rf"(?m)^ *({'|'.join(FAULT_KINDS)}) +(\d+)", printed)}
    )
    assert +found == Counter({kind: counts[kind] for kind in FAULT_KINDS})
    assert re.search(rf"Sound replies +{counts['sound']} of", printed) and printed.endswith(" 0 worse.\n")
    assert counts["faulty"] or server.name != "vllm"


@pytest.mark.slow
def test_a_conversation_goes_on_in_vllms_own_store():
    with (
        launch("vllm", JSON_CALLER, VLLM_ENABLE_RESPONSES_API_STORE=1) as server,
        proxy_for(server, ROUTES[0], "--shadow") as shadow,
    ):
        server.play("<think>Hm.</think>Hello, Marta.")
        with counted(shadow, 2) as counts:
            id = post(server, shadow.url, RESPONSES, {"input": "I am Marta."}).json()["id"]
            post(server, shadow.url, RESPONSES, {"input": "Who am I?", "previous_response_id": id})
        assert counts == {"sound": 2} and b"I am Marta." in server.vocabulary.join(server.generations[1].prompt)
        direct, ours = (CLIENT.get(f"{each.url}{RESPONSES}/{id}") for each in (server, shadow))
        assert (ours.status_code, ours.content) == (200, direct.content)
