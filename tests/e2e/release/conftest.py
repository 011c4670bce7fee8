"""One `tokensieve serve` process for these tests, started with every flag that the first release had."""

import httpx
import pytest
from aiohttp import web

from tests.e2e.release.artefacts import FIRST_RELEASE, load
from tests.fakes import FakeVllm, build_tokenizer
from tests.serving import child
from tests.valkey import valkey


class EchoingVllm(FakeVllm):
    """A scripted vLLM that answers any other POST with its path."""

    def routes(self):
        async def echo(request):
            return web.json_response({"path": request.path})

        return [*super().routes(), web.post("/{path:.*}", echo)]


@pytest.fixture(scope="package")
def vllm(tmp_path_factory):
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    template = (FIRST_RELEASE / "template.jinja").read_text()
    with EchoingVllm(build_tokenizer(tmp_path_factory.mktemp("model"), markers, template=template)).in_thread() as fake:
        yield fake


@pytest.fixture(scope="package")
def store_url():
    with valkey() as url:
        yield url


@pytest.fixture(scope="package")
def client(vllm, store_url, tmp_path_factory):
    """An HTTP client of the proxy, with the key "alice"."""
    documented = load("documented.json")["settings"]
    values = {flag: setting["default"] for flag, setting in documented.items()} | {
        "--api-key": "alice",
        "--allow-origin": "http://localhost",
        "--upstream": vllm.url,
        "--upstream-key": "unchecked",
        "--tokenizer": vllm.vocabulary.folder,
        "--pass-route": "/listed",
        "--format": "hermes",
        "--chat-template": FIRST_RELEASE / "template.jinja",
        "--chat-template-kwargs": "{}",
        "--reasoning-key": "reasoning",
        "--model": vllm.model,
        "--context-length": 8192,
        "--draft-model": "unused",
        "--cache-tokens": 8192,
        "--store": store_url,
        "--capture": tmp_path_factory.mktemp("captures"),
    }
    del values["--port"]  # `child` gives a free one.
    # Only the switches have no value by now.
    flags = [flag if value is None else f"{flag}={value}" for flag, value in values.items()]
    with (
        child("serve", *flags) as proxy,
        httpx.Client(
            base_url=proxy.url, headers={"Authorization": "Bearer alice"}, trust_env=False, timeout=30
        ) as http,
    ):
        yield http
