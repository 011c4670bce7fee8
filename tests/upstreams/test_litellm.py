"""The proxy in front of a real LiteLLM, which has one listed model and a wildcard route to a fake server."""

import json
from contextlib import contextmanager

import pytest

from tests.engine_adapter.connected import CALL, TOOLS
from tests.fakes import HERMES, FakeVllm, build_tokenizer
from tests.serving import CLIENT, child, free_port, samples
from tests.upstreams.programs import chat, gist, start

KEY = "sk-only-for-these-tests-0123456789abcdef"
BEARER = {"Authorization": f"Bearer {KEY}"}
LOCAL_FILES = {
    f"LITELLM_LOCAL_{name}": True
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
}


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = build_tokenizer(tmp_path_factory.mktemp("tokenizer"), template=HERMES)
    with FakeVllm(folder, model="first", adapters=["second"], parser=True).in_thread() as fake:
        yield fake


@contextmanager
def litellm(home, backend, routes):
    access = {"api_base": f"{backend.url}/v1", "api_key": "none"}
    config = {
        "model_list": [
            {"model_name": name, "litellm_params": {"model": f"hosted_vllm/{model}", **access}}
            for name, model in routes.items()
        ],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False, "callbacks": ["prometheus"]},
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
    }
    (home / "config.yaml").write_text(json.dumps(config))
    port = free_port()
    arguments = ("--config", "config.yaml", "--host", "127.0.0.1", "--port", port)
    with start("litellm", "litellm", *arguments, home=home, port=port, **LOCAL_FILES) as process:
        yield process.wait_for("/health/liveliness")


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    with litellm(tmp_path_factory.mktemp("litellm"), backend, {"listed": "first", "local/*": "*"}) as process:
        yield process


@pytest.fixture(scope="module")
def proxy(server):
    with child("serve", "--upstream", server.url, "--upstream-key", KEY) as process:
        assert "listed on LiteLLM: chat mode" in process.output()
        yield process


def streamed(server, **fields):
    """The fake behind LiteLLM only streams."""
    response = chat(server, BEARER, stream=True, **fields)
    if not response.is_success:
        return response.status_code
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"]]
    texts = {key: "".join(d.get(key) or "" for d in deltas) for key in ("content", "reasoning", "reasoning_content")}
    names = [call["function"].get("name") for delta in deltas for call in delta.get("tool_calls") or ()]
    return {"model": chunks[0]["model"], "calls": [*filter(None, names)], **texts}


@pytest.mark.parametrize(("name", "model"), [("listed", "first"), ("local/second", "second")])
def test_the_model_is_the_one_that_it_routes_to(backend, server, proxy, name, model):
    backend.script(f"<think>Hm</think>Looking.{CALL}")
    theirs, ours = (streamed(side, model=name, tools=TOOLS) for side in (server, proxy))
    assert ours == theirs and ours["calls"] and ours["reasoning_content"]
    assert [seen.body["model"] for seen in backend.generations[-2:]] == [model, model]


@pytest.mark.parametrize("name", ["absent", "local/absent"])
def test_a_name_that_leads_nowhere_is_refused(server, proxy, name):
    assert streamed(proxy, model=name) == streamed(server, model=name) >= 400


def test_with_one_route_any_name_means_it(backend, tmp_path):
    backend.script("Hello!")
    with litellm(tmp_path, backend, {"only": "first"}) as server, child("serve", "--upstream", server.url) as proxy:
        assert streamed(server, model="any") == 400
        reply = gist(chat(proxy, BEARER, model="any"))
    assert (reply["model"], reply["content"]) == ("only", "Hello!")


def test_readiness_calls_no_model(backend, server, proxy):
    backend.requests.clear()
    assert [CLIENT.get(f"{proxy.url}/readyz").status_code for _ in range(3)] == [200] * 3
    assert backend.requests == []
    CLIENT.get(f"{server.url}/health", headers=BEARER, timeout=60)
    assert backend.requests


def test_every_metric_stays(server, proxy):
    theirs = samples(CLIENT.get(f"{server.url}/metrics", headers=BEARER, follow_redirects=True).text)
    assert theirs and theirs.keys() < samples(CLIENT.get(f"{proxy.url}/metrics", headers=BEARER).text).keys()
