"""The health checks, /metrics and the model list follow the upstream's state."""

import itertools
import re
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from proxy.gateway import Gateway
from tests.fakes import FakeVllm
from tests.proxy.server.bodies import CHAT, MESSAGES, body
from tests.serving import free_port, samples, until


async def readiness(client):
    return {(await client.get(path)).status_code for path in ("/readyz", "/health")}


async def becomes(client, status):
    async def reached():
        return await readiness(client) == {status}

    await until(reached)


async def test_an_upstream_that_starts_late_or_goes_away_is_followed(proxy, folder, caplog):
    port = free_port()
    client = await proxy(upstream=f"http://127.0.0.1:{port}/v1")
    assert await readiness(client) == {503}
    assert (await client.get("/healthz")).status_code == 200
    assert (await client.post(CHAT, json=body())).status_code == 502
    assert samples((await client.get("/metrics")).text)["tokensieve_upstream_errors_total{status=502}"] == 1
    for model in ("first", "second"):
        async with FakeVllm(folder, port=port, model=model) as fake:
            await becomes(client, 200)
            assert (await client.post(CHAT, json=body())).status_code == 200
            assert fake.generations[0].body["model"] == model
        assert await readiness(client) == {503}
    assert caplog.text.count("Waiting for the upstream") == 1


async def test_readiness_follows_the_engines_health(proxy, fake):
    client = await proxy()
    await becomes(client, 200)
    fake.healthy = False
    assert await readiness(client) == {503}


async def test_a_refusal_at_discovery_names_the_flag(proxy, fake, caplog):
    fake.key = "theirs"
    await becomes(await proxy(), 200)  # callers can bring that key
    assert "--upstream-key" in caplog.text


async def test_we_are_not_ready_if_no_key_can_reach_the_upstream(proxy, fake, caplog):
    fake.key = "theirs"
    client = await proxy(api_key=["ours"])
    await until(lambda: "--upstream-key" in caplog.text)
    assert await readiness(client) == {503}


async def test_metrics_are_the_engines_and_then_ours(proxy):
    theirs, start, ours = (await (await proxy()).get("/metrics")).text.partition("# HELP tokensieve_")
    assert theirs == "# TYPE fake_requests_total counter\nfake_requests_total 0\n"
    assert all(name.startswith("tokensieve_") for name in samples(start + ours))


async def test_metrics_stay_valid_behind_a_server_that_answers_in_json(proxy, folder):
    class Talkative(FakeVllm):
        async def metrics(self, _):
            return web.json_response([{"iter": 1}])

    async with Talkative(folder) as fake:
        page = (await (await proxy(upstream=fake.url)).get("/metrics")).text
    assert page.startswith("# HELP tokensieve_") and "tokensieve_tasks" in samples(page)


async def test_no_family_is_doubled_behind_another_tokensieve(proxy):
    inner = await proxy()
    outer = await proxy(upstream=str(inner.base_url))
    for client in (inner, outer):
        await client.get("/v1/models")
    families = re.findall(r"^# TYPE (\S+)", (await outer.get("/metrics")).text, re.MULTILINE)
    assert len(families) == len(set(families))
    assert {"fake_requests_total", "tokensieve_requests_total"} <= set(families)


async def test_an_endless_page_of_metrics_is_cut_at_a_line(proxy, folder, monkeypatch):
    class Endless(FakeVllm):
        async def metrics(self, request):
            response = web.StreamResponse()
            await response.prepare(request)
            for number in itertools.count():
                await response.write(b"series_%d 1000\n" % number)

    monkeypatch.setattr("engine_adapter.wire.scrape._MAX_BYTES", 25)
    async with Endless(folder) as fake:
        page = samples((await (await proxy(upstream=fake.url)).get("/metrics")).text)
    assert {name: value for name, value in page.items() if name.startswith("series")} == {"series_0": 1000}


async def test_a_long_header_passes_in_both_directions(proxy, folder):
    class Verbose(FakeVllm):
        async def models(self, request):
            response = await super().models(request)
            response.headers["Content-Security-Policy"] = "a" * 30_000
            return response

    async with Verbose(folder) as fake:
        client = await proxy(upstream=fake.url)
        assert (await client.get("/healthz", headers={"Cookie": "a" * 30_000})).status_code == 200
        assert (await client.post(CHAT, json=body())).status_code == 200


async def test_a_bug_of_ours_at_discovery_is_logged_and_tried_again(proxy, monkeypatch, caplog):
    monkeypatch.setattr(Gateway, "warm_up", AsyncMock(side_effect=[KeyError, None]))
    await becomes(await proxy(), 200)
    assert "discovery failed (KeyError)" in caplog.text


@pytest.mark.parametrize(
    ("api_key", "headers", "shown"),
    [
        ([], {}, False),
        ([], {"Authorization": "Bearer theirs"}, True),
        (["ours"], {}, False),
        (["ours"], {"Authorization": "Bearer wrong"}, False),
        (["ours"], {"Authorization": "Bearer ours"}, True),
    ],
)
async def test_protected_metrics_stay_protected(proxy, fake, api_key, headers, shown):
    fake.key, fake.public = "theirs", ()
    client = await proxy(api_key=api_key, upstream_key="theirs")
    page = (await client.get("/metrics", headers=headers)).text
    assert ("fake_requests_total" in page) == shown
    assert "tokensieve_tasks" in page


async def test_a_setting_that_has_no_effect_is_named(proxy, caplog):
    await proxy(draft_model="small", context_length=100)
    assert "no effect: draft_model." in caplog.text


async def test_the_model_list(proxy):
    client = await proxy()
    assert [model["id"] for model in (await client.get("/v1/models")).json()["data"]] == ["fake-model"]
    assert (await client.get("/v1/models/fake-model")).json()["id"] == "fake-model"
    assert (await client.get("/v1/models/org/other")).status_code == 404


async def test_an_unknown_route_is_an_error_in_json_and_never_reaches_the_upstream(proxy, fake):
    client = await proxy()
    missing, wrong_method = await client.post("/sleep"), await client.get(MESSAGES)
    assert (missing.status_code, missing.json()["error"]["message"]) == (
        404,
        "Not Found: POST /sleep. If the upstream has this route, open it with --pass-route.",
    )
    assert (wrong_method.status_code, wrong_method.json()["type"]) == (405, "error")
    assert "/sleep" not in [seen.path for seen in fake.requests]
