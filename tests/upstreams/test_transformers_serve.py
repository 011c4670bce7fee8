"""The proxy in front of a real `transformers serve`, which stands for any OpenAI-compatible server."""

import os

import openai
import pytest

from tests.engine_adapter.connected import QUESTION, TOOLS, find, opened
from tests.engine_adapter.drop_in import DropIn
from tests.engine_adapter.real_servers import ask, calls_of, client_of
from tests.outside import SMALL_MODEL
from tests.serving import Child, child, free_port


@pytest.fixture(scope="module")
def server(their_python):
    port = free_port()
    command = [their_python, "-m", "transformers.cli.transformers", "serve", SMALL_MODEL, "--port", port]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with Child([*command, "--host", "127.0.0.1", "--dtype", "float32"], port, env) as process:
        yield process.wait_for("/health")


@pytest.fixture(scope="module")
def proxy(server):
    with child("serve", "--upstream", server.url) as process:
        yield process


class TestTransformersServe(DropIn):
    def endless(self):
        return {"max_tokens": 4000, "extra_body": {"generation_config": '{"min_new_tokens": 4000}'}}

    @pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get_weather"}}])
    def test_a_demanded_call_is_made(self, proxy, choice):
        """This server can neither force a call nor continue a message, so a model this small may fail, explicitly."""
        try:
            reply = ask(client_of(proxy), QUESTION, tools=TOOLS[:1], tool_choice=choice)
        except openai.APIError as error:
            assert error.code in ("required_tool_call_missing", "invalid_tool_call")
        else:
            assert reply.finish_reason == "length" or calls_of(reply)[0][0] == "get_weather"


async def test_it_is_taken_for_what_it_is(server):
    async with opened(server.url) as upstream:
        engine, card = await find(upstream, None, {})
    assert (engine.name, card.reasoning_key) == ("an OpenAI-compatible server", "reasoning_content")
    assert card.raw_obstacle and card.folder
