"""What the base adapter does for a server of any kind."""

from dataclasses import replace

import pytest

from engine_adapter.contract import Conversation
from engine_adapter.errors import EngineError
from tests import fakes
from tests.engine_adapter.connected import QUESTION, TOOLS, connected, read
from tests.fakes import FakeVllm

pytestmark = pytest.mark.usefixtures("empty_model_cache")


async def test_unknown_fields_go_upstream_and_cannot_replace_ours(hermes_folder):
    async with connected(FakeVllm(hermes_folder)) as link:
        await read(link.complete(extra={"cache_salt": "a", "skip_special_tokens": True}, logit_bias={5: -1.0}))
    body = link.fake.generations[0].body
    assert (body["cache_salt"], body["skip_special_tokens"], body["logit_bias"]) == ("a", False, {"5": -1.0})


async def test_a_minimal_server_needs_neither_ids_nor_usage(hermes_folder):
    async with connected(fakes.FakeMinimal(hermes_folder, ids=False, usage=False)) as link:
        reply = await read(link.complete())
    assert (reply.text, reply.ids, reply.end.completion_tokens) == ("Hello!", [], None)


async def test_an_unknown_context_is_found_by_trying(hermes_folder):
    def with_room_for_1000(seen):
        return fakes.Refusal(400, "That exceeds the context") if seen.body["max_tokens"] > 1000 else "Hello!"

    async with connected(fakes.FakeMinimal(hermes_folder, context_length=10**6)) as link:
        link.fake.script(with_room_for_1000)
        assert (await read(link.complete())).text == "Hello!"
    assert link.fake.generations[-1].body["max_tokens"] == 512


async def test_a_retry_gives_up_the_hints_that_a_server_rejects(hermes_folder):
    named = {"type": "function", "function": {"name": "get_time"}}
    first = Conversation(QUESTION, TOOLS, template_kwargs={"enable_thinking": False})
    async with connected(fakes.FakeOpenAi(hermes_folder)) as link:
        link.fake.script(lambda seen: fakes.Refusal(400, "No tool_choice here") if "tool_choice" in seen.body else "Hi")
        assert (await read(link.engine.chat(replace(first, tool_choice=named), link.generation()))).text == "Hi"
        with pytest.raises(EngineError, match="chat_template_kwargs"):
            await read(link.engine.chat(first, link.generation()))
    assert [seen.body.get("tool_choice") for seen in link.fake.generations] == [named, "required", None]
