"""What only SGLang's adapter does, against a fake."""

from dataclasses import replace

import pytest
from aiohttp import web

from engine_adapter.contract import Generation
from tests import fakes
from tests.engine_adapter.connected import connected, read
from tests.fakes import FakeSglang, FakeVllm

pytestmark = pytest.mark.usefixtures("empty_model_cache")


@pytest.mark.parametrize(("options", "wanted", "sent"), [({}, 0, 0), ({"sampling_defaults": "openai"}, None, None)])
async def test_sglang_samples_as_its_chat_route_would(hermes_folder, options, wanted, sent):
    async with connected(FakeSglang(hermes_folder, **options)) as link:
        await read(link.complete(temperature=wanted))
    assert link.fake.generations[0].body.get("temperature") == sent


async def test_sglang_needs_a_folder_if_its_chat_route_takes_no_ids(hermes_folder):
    class Older(FakeSglang):
        tokenize = FakeVllm.tokenize

    async with connected(Older(hermes_folder, root="/models/elsewhere")) as link:
        assert "--tokenizer" in link.card.raw_obstacle
        await read(link.engine.complete([1], Generation(replace(link.card, folder=str(hermes_folder)))))
    assert link.fake.generations[0].body["temperature"] == 0.6


async def test_sglang_enforces_a_grammar_on_the_completions_route_where_its_chat_route_would_wait(tmp_path):
    class AlwaysReasoning(FakeSglang):
        async def model_info(self, _):
            return web.json_response({"model_path": "/models/elsewhere", "reasoning_parser": "deepseek-r1"})

    async with connected(AlwaysReasoning(fakes.build_tokenizer(tmp_path))) as link:
        for grammar in (None, 'root ::= "a"'):
            await read(link.engine.complete([1], Generation(link.card, grammar=grammar)))
    assert [seen.path for seen in link.fake.generations] == ["/v1/chat/completions", "/v1/completions"]
