"""`Upstream`: which server, which model and whose key, and what happens when any of them changes."""

import asyncio
import shutil
import tempfile
from typing import get_args

import pytest
from aiohttp import web

from engine_adapter.errors import EngineError
from engine_adapter.servers.kinds import KINDS
from engine_adapter.upstream import Upstream
from engine_adapter.wire.timeouts import Timeouts
from proxy.settings import ServerKind
from tests import fakes
from tests.engine_adapter.connected import Connected, connected, find, opened, read
from tests.fakes import FakeLlamaCpp, FakeVllm, build_tokenizer

pytestmark = pytest.mark.usefixtures("empty_model_cache")
KEY = {"authorization": "Bearer secret"}


@pytest.fixture
def nothing_trusted(monkeypatch):
    """As if a second had passed between any two calls."""
    monkeypatch.setattr("engine_adapter.upstream._LIST_TRUSTED_SECONDS", 0)


@pytest.mark.parametrize(
    ("server", "name", "context_length", "raw", "reasoning_key"),
    [
        (fakes.FakeVllm, "vLLM", 512, True, "reasoning"),
        (fakes.FakeSglang, "SGLang", 512, True, "reasoning_content"),
        (fakes.FakeLlamaCpp, "llama.cpp", 512, True, "reasoning_content"),
        (fakes.FakeOllama, "Ollama", None, False, "reasoning"),
        (fakes.FakeOvms, "OpenVINO Model Server", None, False, "reasoning_content"),
        (fakes.FakeTensorRt, "TensorRT-LLM", None, False, "reasoning_content"),
        (fakes.FakeBundled, "the bundled engine", 512, True, "reasoning"),
        (fakes.FakeMinimal, "an OpenAI-compatible server", None, False, "reasoning"),
    ],
)
@pytest.mark.parametrize("suffix", ["", "/v1/"])
async def test_each_server_is_recognised(hermes_folder, server, name, context_length, raw, reasoning_key, suffix):
    async with server(hermes_folder, context_length=512) as fake, opened(fake.url + suffix) as upstream:
        choice = await upstream.choose("any name", {})
        engine, card = choice.engine, choice.card
        assert await upstream.ready()
    assert (engine.name, card.id, card.context_length) == (name, fake.model, context_length)
    assert (card.raw_obstacle is None, card.reasoning_key) == (raw, reasoning_key)


async def test_a_version_route_alone_does_not_make_an_ollama(hermes_folder):
    class Imitator(fakes.FakeOpenAi):
        def routes(self):
            return [*super().routes(), web.get("/api/version", self.version)]

        async def version(self, _):
            return web.json_response({"version": "1"})

    async with connected(Imitator(hermes_folder)) as link:
        assert (await read(link.chat())).text == "Hello!"


async def test_a_server_that_was_silent_is_identified_later(hermes_folder):
    class Slow(fakes.FakeOllama):
        delay = 60

        async def show_version(self, request):
            await asyncio.sleep(self.delay)
            return await super().show_version(request)

    async with Slow(hermes_folder) as fake, opened(fake.url, timeouts=Timeouts(connect=0.5)) as upstream:
        assert not await upstream.ready()
        fake.delay = 0
        assert (await upstream.engine({})).name == "Ollama"


def test_the_flag_names_every_kind():
    assert set(get_args(ServerKind)) == {"auto", *KINDS}


async def test_the_bundled_engine_is_reached_over_its_socket(hermes_folder):
    with tempfile.TemporaryDirectory() as folder:
        fake = fakes.FakeBundled(hermes_folder, socket=f"{folder}/engine")
        async with opened("http://engine", socket=fake.socket) as upstream:
            with pytest.raises(EngineError, match="bundled engine is not running"):
                await find(upstream, None, {})
            async with fake:
                link = Connected(fake, upstream, *await find(upstream, None, {}))
                assert (await read(link.complete())).text == "Hello!"


async def test_a_folder_is_used_only_where_it_can_be_read(hermes_folder, empty_model_cache):
    snapshot = empty_model_cache / "models--acme--cached" / "snapshots" / ("a" * 40)
    shutil.copytree(hermes_folder, snapshot)
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs" / "main").write_text("a" * 40)
    roots = {str(hermes_folder): str(hermes_folder), "acme/cached": str(snapshot)}
    for root in [*roots, "acme/absent", "/models/elsewhere", "not a name"]:
        async with connected(FakeVllm(hermes_folder, root=root)) as link:
            assert link.card.folder == roots.get(root)


async def test_a_lora_adapter_has_its_parents_tokenizer_and_context(hermes_folder):
    async with connected(FakeVllm(hermes_folder, adapters=["sql"], context_length=512)) as link:
        _, card = await find(link.upstream, "sql", {})
        assert (await find(link.upstream, None, {}))[1] is link.card
        with pytest.raises(EngineError) as caught:
            await find(link.upstream, "other", {})
        assert (caught.value.status, caught.value.param) == (404, "model")
    assert (card.id, card.folder, card.context_length) == ("sql", str(hermes_folder), 512)


async def test_only_a_request_for_a_model_loads_it(hermes_folder, nothing_trusted):
    async with FakeLlamaCpp(hermes_folder, others=["b/c d"]) as fake, opened(fake.url) as upstream:
        assert (await upstream.ready(), await upstream.metrics(), len(await upstream.models({}))) == (True, b"", 2)
        await upstream.authorize({})
        assert fake.loaded == set()
        await find(upstream, "b/c d", {})
        assert fake.loaded == {"b/c d"}


async def test_a_burst_of_first_requests_discovers_once(hermes_folder):
    async with FakeVllm(hermes_folder) as fake, opened(fake.url) as upstream:
        found = await asyncio.gather(*(find(upstream, None, {}) for _ in range(50)))
    assert len({(id(engine), id(card)) for engine, card in found}) == 1
    assert len(fake.requests) < 8


@pytest.mark.parametrize("server", [fakes.FakeVllm, fakes.FakeSglang, fakes.FakeLlamaCpp, fakes.FakeOllama])
async def test_the_objects_last_while_nothing_changes(hermes_folder, nothing_trusted, server):
    async with connected(server(hermes_folder)) as link:
        engine, card = await find(link.upstream, None, {})
    assert engine is link.engine and card is link.card


async def test_a_late_start_and_a_restart_as_another_server_are_picked_up(hermes_folder):
    async with FakeVllm(hermes_folder) as first:
        pass
    async with opened(f"http://user:password@127.0.0.1:{first.port}") as upstream:
        assert (await upstream.ready(), await upstream.metrics()) == (False, b"")
        with pytest.raises(EngineError, match=rf"{first.url} \(Connection refused\).*--upstream") as caught:
            await find(upstream, None, {})
        assert caught.value.status == 502
        async with first:
            assert await upstream.ready()
            assert (await find(upstream, None, {}))[0].name == "vLLM"
            first.healthy = False
            assert not await upstream.ready()
        assert not await upstream.ready()
        async with FakeLlamaCpp(hermes_folder, model="next", port=first.port):
            engine, card = await find(upstream, None, {})
            assert (engine.name, card.id) == ("llama.cpp", "next")


async def test_a_restart_that_nobody_saw_is_picked_up(hermes_folder, tmp_path, nothing_trusted):
    async with FakeLlamaCpp(hermes_folder) as first, opened(first.url) as upstream:
        assert (await find(upstream, None, {}))[1].renders_tools
        first.vocabulary = fakes.Vocabulary(build_tokenizer(tmp_path / "plain"))
        assert (await find(upstream, None, {}))[1].template == fakes.CHATML


async def test_something_else_at_the_address_is_named(hermes_folder):
    async with FakeVllm(hermes_folder) as fake, opened(fake.url + "/wrong") as upstream:
        with pytest.raises(EngineError, match=r"/wrong has no /v1/models\. Check"):
            await find(upstream, None, {})
        assert not await upstream.ready()


@pytest.mark.parametrize("server", [fakes.FakeVllm, fakes.FakeSglang, fakes.FakeLlamaCpp])
async def test_our_key_serves_discovery_and_opens_nothing_to_a_caller(hermes_folder, server):
    async with connected(server(hermes_folder, key="secret"), key="secret") as link:
        assert await link.engine.tokenize(link.card, "Hello", {})
        for attempt in (link.upstream.authorize({}), read(link.complete()), read(link.chat())):
            with pytest.raises(EngineError) as caught:
                await attempt
            assert caught.value.status == 401
        await link.upstream.authorize(KEY)
        assert (await read(link.complete(headers=KEY))).text == "Hello!"
    assert "secret" not in repr(link.card)


async def test_our_key_does_not_load_or_list_models_for_a_caller_with_none(hermes_folder):
    async with (
        FakeLlamaCpp(hermes_folder, others=["b"], key="secret") as fake,
        opened(fake.url, key="secret") as upstream,
    ):
        with pytest.raises(EngineError, match="Unauthorized"):
            await find(upstream, "b", {})
        assert fake.loaded == set()
    async with connected(FakeVllm(hermes_folder, key="secret"), key="secret") as link:
        with pytest.raises(EngineError, match="Unauthorized"):
            await link.upstream.models({})


@pytest.mark.parametrize("server", [fakes.FakeVllm, fakes.FakeLlamaCpp])
async def test_with_no_key_of_our_own_a_callers_key_does_the_discovery(hermes_folder, server):
    async with server(hermes_folder, key="secret") as fake, opened(fake.url) as upstream:
        with pytest.raises(EngineError, match="--upstream-key") as caught:
            await find(upstream, None, {})
        assert (caught.value.status, await upstream.ready()) == (401, True)
        assert (await find(upstream, None, KEY))[1].id == fake.model


async def test_a_server_too_busy_to_list_its_models_still_generates(hermes_folder, nothing_trusted):
    class Busy(FakeVllm):
        async def models(self, request):
            await asyncio.sleep(60 if self.generations else 0)
            return await super().models(request)

    async with connected(Busy(hermes_folder), timeouts=Timeouts(connect=0.5)) as link:
        await read(link.complete())
        assert await find(link.upstream, None, {}) == (link.engine, link.card)


async def test_protected_metrics_need_the_scrapers_own_key(hermes_folder):
    fake = FakeVllm(hermes_folder, key="secret")
    fake.public = ()
    async with connected(fake, key="secret") as link:
        assert await link.upstream.metrics() == b""
        assert (await link.upstream.metrics(KEY)).endswith(b"fake_requests_total 0\n")


@pytest.mark.parametrize(
    ("given", "base"),
    [("http://v1", "http://v1"), ("https://a/b/v3/", "https://a/b"), ("http://a/v1/v1", "http://a/v1")],
)
def test_only_a_last_version_is_taken_off_the_url(given, base):
    assert Upstream(given).transport.url == base


async def test_one_callers_list_does_not_choose_anothers_model(hermes_folder):
    class Gateway(fakes.FakeOpenAi):
        async def models(self, request):
            return web.json_response({"data": [{"id": request.headers["Authorization"].removeprefix("Bearer ")}]})

    async with Gateway(hermes_folder) as fake, opened(fake.url) as upstream:
        for name in ("small", "large", "small"):
            assert (await find(upstream, name, {"authorization": f"Bearer {name}"}))[1].id == name
