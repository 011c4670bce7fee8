"""Spans, as an OTLP receiver gets them."""

import json
import logging

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proxy.server.logs import JsonFormatter
from tests.fakes import Refusal
from tests.proxy.server.bodies import CALL, CHAT, TOOLS, body
from tests.serving import until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CALLER = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


@pytest.fixture
async def spans(monkeypatch):
    spans = []

    async def receive(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            assert "tokensieve" in [each.value.string_value for each in resource.resource.attributes]
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return web.Response(content_type="application/x-protobuf")

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    async with TestServer(app) as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", str(server.make_url("")))
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        yield spans


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


async def test_a_request_and_each_of_its_generations_join_the_callers_trace(spans, proxy, fake):
    client = await proxy()
    fake.script("A hush of prose.", CALL.partition("\n")[2].partition('"arguments": ')[2])
    request = body(text="A hush.", tools=TOOLS, tool_choice="required", temperature=0.5)
    assert (await client.post(CHAT, json=request, headers=CALLER)).json()["choices"][0]["message"]["tool_calls"]
    await until(lambda: len(spans) == 3)
    *generations, whole = spans
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert (whole.name, whole.parent_span_id.hex()) == (f"POST {CHAT}", PARENT)
    for span, seen in zip(generations, fake.generations, strict=True):
        assert (span.name, span.parent_span_id) == ("chat fake-model", whole.span_id)
        assert seen.headers.getall("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
        assert attributes(span)["gen_ai.usage.input_tokens"] == len(seen.prompt_ids)
        assert attributes(span)["gen_ai.request.temperature"] == 0.5
    assert [attributes(span).get("tokensieve.recovery") for span in generations] == [None, "missing_call"]
    assert not any(word in str(spans) for word in ("hush", "Paris", "get_weather"))


async def test_a_failure_is_marked_without_its_words(spans, proxy, fake):
    client = await proxy()
    fake.script(Refusal(503, "hush"))
    await client.post(CHAT, json=body())
    await until(lambda: len(spans) == 2)
    assert [span.status.code for span in spans] == [spans[0].status.STATUS_CODE_ERROR] * 2
    assert "hush" not in str(spans)


@pytest.mark.parametrize("variables", [{}, {"OTEL_TRACES_EXPORTER": "absent"}])
async def test_without_tracing_the_callers_trace_is_passed_on_and_logged(proxy, fake, caplog, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.INFO, "proxy.server.accounting")
    caplog.handler.setFormatter(JsonFormatter())
    await (await proxy()).post(CHAT, json=body(), headers=CALLER)
    assert fake.generations[0].headers["traceparent"] == CALLER["traceparent"]
    lines = list(map(json.loads, caplog.text.splitlines()))
    assert [line["trace_id"] for line in lines if line["message"] == "request"] == [TRACE]
    assert ("no trace exporter" in caplog.text) == bool(variables)
