"""What only vLLM's adapter does, against a fake."""

import pytest

from engine_adapter.contract import Conversation
from tests.engine_adapter.connected import QUESTION, TOOLS, connected, read
from tests.fakes import FakeVllm

pytestmark = pytest.mark.usefixtures("empty_model_cache")


@pytest.mark.parametrize("effort", [None, "none", "high"])
async def test_vllm_renders_with_the_operators_defaults_and_the_effort(hermes_folder, effort):
    conversation = Conversation(QUESTION, reasoning_effort=effort)
    async with connected(FakeVllm(hermes_folder, template_kwargs={"enable_thinking": False})) as link:
        await read(link.engine.chat(conversation, link.generation()))
        by_chat = link.fake.generations[0]
        assert await link.engine.render(link.card, conversation, {}) == by_chat.prompt_ids
    assert by_chat.prompt.endswith("</think>\n\n") == (effort != "high")


async def test_vllm_with_no_parser_refuses_only_once(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        for _ in range(2):
            await read(link.engine.chat(Conversation(QUESTION, TOOLS), link.generation()))
    choices = [seen.body.get("tool_choice") for seen in link.fake.requests if seen.path == "/v1/chat/completions"]
    assert choices == [None, "none", "none"]
