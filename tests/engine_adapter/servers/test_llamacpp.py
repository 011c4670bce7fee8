"""What llama.cpp's adapter does in cases that the real server cannot be made to show."""

import pytest

from engine_adapter.contract import Conversation, Generation
from tests import fakes
from tests.engine_adapter.connected import TOOLS, connected, read

pytestmark = pytest.mark.usefixtures("empty_model_cache")


async def test_llama_cpp_continues_after_an_image_with_its_parser_off(hermes_folder):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "<tool_call>"}]
    async with connected(fakes.FakeLlamaCpp(hermes_folder)) as link:
        generation = Generation(link.card, json_schema={"type": "object"})
        await read(link.engine.chat(Conversation(messages, TOOLS, continue_final=True), generation))
    body = link.fake.generations[0].body
    assert (body["messages"], body["tool_choice"], "response_format" in body) == (messages, "none", False)
