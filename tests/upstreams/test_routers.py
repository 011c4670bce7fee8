"""Real routers in front of two proxies, each in front of a real vLLM."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.outside import program
from tests.servers.comparison import QUESTION, Route, proxy_for
from tests.servers.examples import PARIS, THOUGHT, TOOLS, after_thought, written
from tests.servers.launch import launch
from tests.servers.models import JSON_CALLER
from tests.servers.outcome import Choice, outcome_of
from tests.serving import CLIENT, Child, environment, free_port

ROUTERS = {"vllm-router": [], "smg": ["launch", "--disable-tokenizer-autoload"]}
FLAGS = [
    *("--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--policy", "round_robin", "--disable-retries"),
    *("--worker-startup-check-interval", 1, "--health-check-interval-secs", 1, "--health-failure-threshold", 1),
]


@contextmanager
def router_before(name, proxies):
    port = free_port()
    command = [program(name), *ROUTERS[name], *FLAGS, "--port", port, "--prometheus-port", free_port()]
    with Child(
        [*command, "--worker-urls", *(each.url for each in proxies)], port, environment(HF_HUB_OFFLINE="1")
    ) as router:
        yield router.wait_until(lambda: healthy(router) == {each.url for each in proxies})


def healthy(router):
    response = CLIENT.get(f"{router.url}/workers")
    return response.is_success and {worker["url"] for worker in response.json()["workers"] if worker["is_healthy"]}


def ask(router, model, **fields):
    body = {"model": model, "messages": QUESTION, "tools": TOOLS, "tool_choice": "required", **fields}
    return outcome_of(CLIENT.post(f"{router.url}/v1/chat/completions", json=body, timeout=60), []).reply


@pytest.mark.parametrize("name", ROUTERS)
def test_a_router_serves_calls_from_both_and_sees_an_engine_die(name):
    program(name)
    expected = Choice("", THOUGHT, [PARIS], "tool_calls")
    with ExitStack() as stack:
        servers = [stack.enter_context(launch("vllm", JSON_CALLER)) for _ in range(2)]
        proxies = [stack.enter_context(proxy_for(server, Route("raw", has_folder=False))) for server in servers]
        router, model = stack.enter_context(router_before(name, proxies)), servers[0].model_id
        for server in servers:
            server.play(after_thought(written(JSON_CALLER, PARIS)))

        assert [ask(router, model, stream=stream) for stream in (True, True, False, False)] == [expected] * 4
        assert [len(server.generations) for server in servers] == [2, 2]

        servers[0].terminate()
        router.wait_until(lambda: healthy(router) == {proxies[1].url}, seconds=60)
        assert proxies[0].poll() is None
        assert [ask(router, model) for _ in range(4)] == [expected] * 4
