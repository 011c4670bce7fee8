"""The model that answers is the one that the server would use, whatever its list shows."""

import asyncio
import logging

import httpx
import pytest

from engine_adapter.errors import EngineError
from engine_adapter.upstream import Upstream
from proxy.gateway import Gateway
from proxy.settings import Settings
from tests import fakes
from tests.bodies import CLOCK, WEATHER
from tests.engine_adapter.asking import asking
from tests.engine_adapter.connected import CALL, connected, find, opened
from tests.fakes.llama_swap import FakeLlamaSwap
from tests.fakes.server import SEEN, Refused
from tests.replies import PATHS
from tests.serving import in_process

pytestmark = pytest.mark.usefixtures("empty_model_cache")


class Reticent(fakes.FakeOpenAi):
    """Has every model whose name starts with `hidden`, besides those that it lists."""

    def __init__(self, folder, listed, refusal=(404, "Not Found")):
        super().__init__(folder)
        self.listed, self.refusal = listed, refusal

    def entries(self):
        return [{"id": name, "owned_by": "acme"} for name in self.listed]

    def body(self, request):
        body = request[SEEN].body
        if not (body["model"] in self.listed or body["model"].startswith("hidden")):
            raise Refused(*self.refusal)
        return body


def asked(fake):
    return [seen.body["model"] for seen in fake.requests if seen.path.endswith("/chat/completions")]


@pytest.mark.parametrize("listed", [[], ["one"], ["one", "two"]])
async def test_a_name_that_is_not_listed_goes_to_the_server(hermes_folder, listed):
    async with Reticent(hermes_folder, listed) as fake, asking(fake.url) as ask, opened(fake.url) as upstream:
        reply = await ask(model="hidden")
        assert await upstream.ready()
    assert (reply.text, reply.wire["model"], asked(fake)) == ("Hello!", "hidden", ["hidden"])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "refusal", [(404, "Not Found"), (400, "Invalid model name"), (400, "The server is pinned to 'one'.")]
)
async def test_the_only_model_answers_to_a_name_that_the_server_lacks(hermes_folder, path, refusal):
    async with Reticent(hermes_folder, ["one"], refusal) as fake, asking(fake.url) as ask:
        for stream in (True, False):
            reply = await ask(path, model="any", stream=stream)
            assert reply.text == "Hello!"
    assert (reply.wire["model"], asked(fake)) == ("one", ["any", "one", "one"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/responses/input_tokens", {"input": "Hi"}),
    ],
)
async def test_the_only_model_counts_for_a_name_that_the_server_lacks(hermes_folder, path, body):
    async with (
        Reticent(hermes_folder, ["one"]) as fake,
        in_process(upstream=fake.url) as url,
        httpx.AsyncClient(base_url=url) as client,
    ):
        lacking, listed = [await client.post(path, json={**body, "model": name}) for name in ("any", "one")]
    assert (lacking.status_code, lacking.json()) == (200, listed.json())


@pytest.mark.parametrize(
    ("listed", "refusal"),
    [
        (["one", "two"], (404, "Not Found")),
        (["one"], (400, "This model does not support images.")),
        (["one"], (429, "The model is not available just now.")),
        (["one"], (401, "Unauthorized")),
    ],
)
async def test_no_other_refusal_brings_another_model(hermes_folder, listed, refusal):
    async with Reticent(hermes_folder, listed, refusal) as fake, asking(fake.url) as ask:
        assert (await ask(model="any")).error["message"] == refusal[1]
    assert asked(fake) == ["any"]


async def test_a_refusal_is_not_believed_for_long(hermes_folder, monkeypatch):
    monkeypatch.setattr("engine_adapter.servers.catalog.Catalog.refusal_seconds", 0.5)
    async with Reticent(hermes_folder, ["one"]) as fake, asking(fake.url) as ask:
        await ask(model="any")
        await asyncio.sleep(0.5)
        await ask(model="any")
    assert asked(fake) == ["any", "one"] * 2


async def test_invented_names_share_one_discovery(hermes_folder, caplog):
    caplog.set_level(logging.INFO)
    async with Reticent(hermes_folder, ["one", "two"]) as fake, asking(fake.url) as ask:
        for number in range(50):
            assert (await ask(model=f"hidden-{number}")).wire["model"] == f"hidden-{number}"
    assert caplog.text.count("chat mode, because") == 1


async def test_only_so_many_unlisted_models_are_remembered(hermes_folder):
    names = [f"alias-{number}" for number in range(40)]
    async with FakeLlamaSwap(hermes_folder, hidden=names) as fake:
        gateway = Gateway(upstream := Upstream(fake.url), Settings(upstream=fake.url))
        for name in names:
            assert (await gateway.model(name, {})).summary().startswith(f"{name} on llama-swap")
        await upstream.close()
    assert len(gateway._models) == 32


async def test_a_server_that_lists_all_its_models_is_not_ready_with_none(hermes_folder):
    class Empty(fakes.FakeOllama):
        def entries(self):
            return []

    async with Empty(hermes_folder) as fake, opened(fake.url) as upstream:
        assert not await upstream.ready()
        with pytest.raises(EngineError, match="serves no model"):
            await find(upstream, "any", {})


@pytest.mark.parametrize(
    ("name", "sent"), [("big:cloud", "big:cloud"), ("Fake-Model:latest",) * 2, ("any", "fake-model:latest")]
)
async def test_ollama_says_which_names_it_takes(hermes_folder, name, sent):
    async with fakes.FakeOllama(hermes_folder) as fake, asking(fake.url) as ask:
        fake.elsewhere = ["big:cloud"]
        assert (await ask(model=name)).text == "Hello!"
    assert [seen.body["model"] for seen in fake.generations] == [sent]


async def test_sglang_is_asked_for_an_adapter_in_its_own_way(hermes_folder):
    async with connected(fakes.FakeSglang(hermes_folder, adapters=["sql"], context_length=512)) as link:
        _, card = await find(link.upstream, "fake-model:sql", {})
    assert (card.id, card.context_length) == ("fake-model:sql", 512)


async def test_the_operator_names_the_kind(hermes_folder):
    class Disguised(fakes.FakeVllm):
        owner = "acme"

    for kind, route in [("auto", "/v1/chat/completions"), ("vllm", "/v1/completions")]:
        async with Disguised(hermes_folder) as fake, asking(fake.url, upstream_kind=kind) as ask:
            assert (await ask()).text == "Hello!"
        assert fake.generations[0].path == route


async def test_llama_swap_loads_only_the_model_that_is_asked_for(hermes_folder):
    async with FakeLlamaSwap(hermes_folder, others=["b"], hidden=["org/alias"]) as fake, asking(fake.url) as ask:
        async with opened(fake.url) as upstream:
            assert await upstream.ready()
        assert (await ask(model="absent")).error["message"] == "model not found"
        assert fake.loaded == set()
        assert (await ask(model="org/alias")).text == "Hello!"
    assert (fake.loaded, fake.generations[0].body["model"]) == ({"org/alias"}, "org/alias")


async def test_behind_llama_swap_the_template_gives_the_format(hermes_folder):
    async with FakeLlamaSwap(hermes_folder, parser=False) as fake, asking(fake.url) as ask:
        fake.script("No.", CALL)
        reply = await ask(tools=[WEATHER, CLOCK], choice="get_weather")
    assert reply.calls == [("get_weather", {"city": "Paris"})]
    assert fake.generations[1].body["tool_choice"] == "required"


async def test_llama_swap_with_a_new_command_has_a_new_model(hermes_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("engine_adapter.upstream._LIST_TRUSTED_SECONDS", 0)
    async with connected(FakeLlamaSwap(hermes_folder, context_length=512)) as link:
        assert (link.engine.name, link.card.context_length) == ("llama-swap", 512)
        assert (await find(link.upstream, None, {}))[1] is link.card
        link.fake.vocabulary = fakes.Vocabulary(fakes.build_tokenizer(tmp_path / "plain"))
        link.fake.command = "llama-server -m second.gguf"
        assert (await find(link.upstream, None, {}))[1].template == fakes.CHATML
