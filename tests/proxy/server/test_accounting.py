"""Each request gets an id and one log line, and no line holds what a client or a model wrote."""

import asyncio
import json
import logging
import re

import pytest

from engine_adapter.errors import EngineError
from proxy.gateway import Gateway
from proxy.server.event_stream import EventStream
from proxy.server.logs import JsonFormatter, PlainFormatter
from proxy.server.request_summary import RequestSummary
from tests.fakes import Refusal, Script
from tests.proxy.server.bodies import CALL, CHAT, RESPONSES, TOOLS, body
from tests.serving import until


@pytest.fixture
def lines(caplog):
    """The request lines so far, as a collector would read them."""
    caplog.set_level(logging.INFO, "proxy")
    return lambda: [json.loads(JsonFormatter().format(line)) for line in caplog.records if line.msg == "request"]


async def test_a_request_is_one_line_with_its_id_and_its_usage(proxy, fake, lines):
    client = await proxy()
    fake.script(f"<think>\nHm.\n</think>\n{CALL}")
    reply = await client.post(CHAT, json=body(tools=TOOLS, n=2))
    usage = reply.json()["usage"]
    (line,) = lines()
    assert line["id"] == reply.headers["X-Request-Id"]
    assert (line["route"], line["status"], line["model"], line["format"]) == (CHAT, 200, "fake-model", "hermes")
    assert line["finishes"] == {"tool_calls": 2}
    assert 0 < line["first_token_ms"] <= line["ms"]
    for kind in ("prompt", "completion"):
        assert line["tokens"][kind] == usage[f"{kind}_tokens"]


async def test_a_callers_id_is_kept_only_if_it_is_plain(proxy):
    client = await proxy()
    plain, odd = [await client.get("/v1/models", headers={"X-Request-Id": id}) for id in ("trace-7", "../a b")]
    assert plain.headers["X-Request-Id"] == "trace-7"
    assert re.fullmatch("req_[0-9a-f]{32}", odd.headers["X-Request-Id"])


async def test_a_stream_is_logged_by_how_it_ended(proxy, fake, lines):
    client = await proxy()
    fake.script(Script("Hello", fault="end"), Script("Hello", fault="stall"))
    assert (await client.post(CHAT, json=body(stream=True))).status_code == 200
    left = asyncio.create_task(client.post(CHAT, json=body(stream=True)))
    await until(lambda: len(fake.generations) == 2)
    left.cancel()
    await until(lambda: len(lines()) == 2)
    assert [line["status"] for line in lines()] == [502, 499]


async def test_a_client_that_hangs_up_after_the_whole_reply_has_not_left(proxy, lines, monkeypatch):
    close = EventStream.close

    async def linger(self, last):
        await close(self, last)
        await asyncio.Future()

    monkeypatch.setattr(EventStream, "close", linger)
    client = await proxy()
    await client.post(CHAT, json=body(stream=True))
    await client.aclose()
    await until(lines)
    assert lines()[0]["status"] == 200


async def test_nothing_that_a_client_or_model_wrote_reaches_logs_or_metrics(proxy, fake, lines, caplog):
    client = await proxy(api_key=["hush-key"])
    client.headers["Authorization"] = "Bearer hush-key"
    tools = [{"type": "function", "function": {"name": "hush_tool"}}]
    fake.script("hush", Refusal(400, "hush"), '<tool_call>{"name": "hush_tool", "arguments": hush}</tool_call>')
    for _ in range(3):
        await client.post(f"{CHAT}?hush", json=body(text="hush", model="hush", tools=tools, user="hush"))
    await client.get("/hush")
    await client.get("/v1/responses/hush")
    await client.get("/v1/models", headers={"Authorization": "Bearer hush-wrong"})
    assert [line["status"] for line in lines()] == [200, 400, 422, 404, 404, 401]
    ours = [JsonFormatter().format(record) for record in caplog.records if record.name != "httpx"]
    assert "hush" not in "".join(ours) + (await client.get("/metrics")).text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"input": [{"role": "user", "content": [{"type": "hush"}]}]}, "input[0].content[0].type"),
        ({"metadata": {"hush": 1}}, "metadata"),
    ],
)
async def test_a_refusal_is_logged_with_its_field(proxy, lines, fields, param):
    await (await proxy()).post(RESPONSES, json={"input": "Hi", **fields})
    assert (lines()[0]["status"], lines()[0]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("status", "code", "logged"),
    [(400, "hush", "upstream_refused"), (500, "hush", "upstream_error"), (504, "upstream_timeout", "upstream_timeout")],
)
def test_an_upstreams_own_words_are_not_logged(status, code, logged):
    fields = RequestSummary(CHAT, status, 0, EngineError(status, "hush", code=code, param="say hush")).log_fields()
    assert fields["error"] == logged and "hush" not in str(fields)


async def test_a_bug_of_ours_is_a_500_whose_log_line_quotes_nothing(proxy, monkeypatch, caplog):
    async def prepare(self, request, headers):
        raise KeyError(request.messages[0].content)

    monkeypatch.setattr(Gateway, "prepare", prepare)
    reply = await (await proxy()).post(CHAT, json=body(text="hush"))
    (line,) = [JsonFormatter().format(record) for record in caplog.records if record.exc_info]
    assert reply.status_code == 500
    assert json.loads(line)["id"] in reply.json()["error"]["message"]
    assert json.loads(line)["exception"] == "KeyError"
    assert "hush" not in line + reply.text


@pytest.mark.parametrize("formatter", [JsonFormatter(), PlainFormatter()])
def test_a_log_line_cannot_be_broken_or_drive_a_terminal(formatter):
    record = logging.makeLogRecord({"msg": "a\nb\x1b[2J\x9b\ud83d", "levelname": "INFO", "fields": {"model": "\r"}})
    assert formatter.format(record).isprintable()
