"""API keys, origins, and which of a caller's headers reach the upstream."""

import pytest

from tests.proxy.server.bodies import CHAT, COUNT, MESSAGES, RESPONSES, body

GUARDED = [
    *(("POST", path) for path in (CHAT, RESPONSES, MESSAGES, COUNT)),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/fake-model"),
    ("GET", "/v1/responses/resp_1"),
    ("DELETE", "/v1/responses/resp_1"),
    ("POST", "/v1/completions"),
]


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def statuses(client, headers):
    return {
        (await client.request(method, path, json=body(path), headers=headers)).status_code for method, path in GUARDED
    }


async def test_our_key_guards_every_route_but_the_health_checks_and_metrics(proxy, fake):
    client = await proxy(api_key=["ours"], pass_route=["/tokenize"])
    for headers in ({}, bearer("our"), bearer("ours2"), {"x-api-key": ""}, {"X-Other": "ours"}):
        assert await statuses(client, headers) == {401}
    assert (await client.post("/tokenize", json={"prompt": "a"})).status_code == 401
    assert (await client.get("/unknown")).status_code == 401
    assert not fake.generations
    await client.post(CHAT, json=body(), headers=bearer("ours"))
    assert {(await client.get(path)).status_code for path in ("/healthz", "/readyz", "/health", "/metrics")} == {200}


async def test_a_refusal_is_in_the_callers_dialect(proxy):
    client = await proxy(api_key=["ours"])
    chat, messages = [await client.post(path, json=body(path)) for path in (CHAT, MESSAGES)]
    assert chat.json()["error"]["code"] == "invalid_api_key"
    assert chat.headers["WWW-Authenticate"] == "Bearer"
    assert messages.json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    "headers",
    [bearer("ours-2"), {"Authorization": "bearer ours-1"}, {"x-api-key": "ours-1", "api-key": "ours-1"}],
)
async def test_any_of_our_keys_opens_and_none_goes_upstream(proxy, fake, headers):
    client = await proxy(api_key=["ours-1", "ours-2"])
    assert (await client.post(CHAT, json=body(), headers=headers)).status_code == 200
    assert (await client.post("/v1/completions", json={"prompt": "a"}, headers=headers)).status_code == 200
    assert not [seen for seen in fake.requests if "ours" in str(seen.headers)]


@pytest.mark.parametrize("upstream_key", [None, "theirs"])
async def test_a_protected_server_stays_protected(proxy, fake, upstream_key):
    fake.key = "theirs"
    client = await proxy(upstream_key=upstream_key)
    assert (await client.post(CHAT, json=body(), headers=bearer("theirs"))).status_code == 200
    assert (await client.post(MESSAGES, json=body(MESSAGES), headers={"x-api-key": "theirs"})).status_code == 200
    assert await statuses(client, {}) == await statuses(client, bearer("wrong")) == {401}
    assert len(fake.generations) == 2


async def test_with_both_keys_the_upstreams_replaces_the_callers(proxy, fake):
    fake.key = "theirs"
    client = await proxy(api_key=["ours"], upstream_key="theirs")
    assert (await client.post(CHAT, json=body(), headers={**bearer("ours"), "x-api-key": "mine"})).status_code == 200
    assert fake.generations[0].headers.getall("Authorization") == ["Bearer theirs"]
    assert "x-api-key" not in fake.generations[0].headers
    assert await statuses(client, bearer("theirs")) == {401}


async def test_a_credential_beside_our_key_goes_upstream(proxy, fake):
    client = await proxy(api_key=["ours"])
    await client.post(CHAT, json=body(), headers={**bearer("mine"), "x-api-key": "ours"})
    assert fake.generations[0].headers["Authorization"] == "Bearer mine"


async def test_end_to_end_headers_go_upstream_and_others_do_not(proxy, fake):
    client = await proxy()
    kept = [("X-Session-ID", "s1"), ("X-Vllm-Priority", "2"), ("X-Tag", "a"), ("X-Tag", "b")]
    dropped = [("Connection", "X-Hop"), ("X-Hop", "1"), ("Proxy-Authorization", "x"), ("X-Title", b"caf\xe9")]
    assert (await client.post(CHAT, json=body(), headers=kept + dropped)).status_code == 200
    seen = fake.generations[0].headers
    assert (seen["X-Session-ID"], seen["X-Vllm-Priority"], seen["X-Tag"]) == ("s1", "2", "a, b")
    assert not any(name in seen for name in ("X-Hop", "Proxy-Authorization", "X-Title"))
    assert seen["Host"] == f"127.0.0.1:{fake.port}"


async def test_browser_pages_are_refused_by_default(proxy, fake):
    client = await proxy()
    for origin in ("https://site.example", "null", str(client.base_url).rstrip("/")):
        assert await statuses(client, {"Origin": origin}) == {403}
        assert "Access-Control-Allow-Origin" not in (await client.options(CHAT, headers={"Origin": origin})).headers
    assert not fake.generations


async def test_an_allowed_origin_gets_its_preflight_its_stream_and_its_errors(proxy):
    client = await proxy(allow_origin=["https://chat.example"], api_key=["ours"])
    origin = {"Origin": "https://chat.example"}
    preflight = await client.options(CHAT, headers={**origin, "Access-Control-Request-Headers": "authorization"})
    stream = await client.post(CHAT, json=body(stream=True), headers={**origin, **bearer("ours")})
    refusal = await client.post(CHAT, json=body(), headers=origin)
    assert [reply.status_code for reply in (preflight, stream, refusal)] == [204, 200, 401]
    assert {reply.headers["Access-Control-Allow-Origin"] for reply in (preflight, stream, refusal)} == {
        *origin.values()
    }
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    assert await statuses(client, {"Origin": "https://chat.example.net", **bearer("ours")}) == {403}
