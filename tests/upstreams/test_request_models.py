"""vLLM and SGLang need a GPU to run, but their request models do not. Every kind of body that we send must fit them."""

import asyncio
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from engine_adapter.contract import Conversation, Generation, Sampling
from tests.engine_adapter.connected import MARKERS, QUESTION, TOOLS, connected, read
from tests.fakes import HERMES, FakeSglang, FakeVllm, build_tokenizer

CALL = {"id": "call_1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sunny", "tool_call_id": "call_1"},
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CONVERSATIONS = [
    Conversation(QUESTION),
    Conversation([{"role": "user", "content": [{"type": "text", "text": "What is it?"}, IMAGE]}]),
    Conversation(HISTORY, TOOLS, template_kwargs={"enable_thinking": False}, reasoning_effort="low"),
    Conversation(QUESTION, TOOLS, "required"),
    Conversation(QUESTION, TOOLS, {"type": "function", "function": {"name": "get_time"}}),
    Conversation([*QUESTION, {"role": "assistant", "content": "<tool_call>"}], TOOLS, continue_final=True),
]
EVERY_SETTING = Sampling(50, 0.5, 0.9, 20, 0.1, 7, 0.1, 0.2, 1.1, {5: -100.0}, 2)


async def every_request(fake):
    async with connected(fake) as link:
        engine, plain = link.engine, Generation(link.card)
        full = Generation(link.card, EVERY_SETTING, stop_ids={3}, markers=MARKERS)
        for generation in (plain, full, replace(plain, json_schema={"type": "object"})):
            await read(engine.complete("Hello", generation))
            await read(engine.chat(CONVERSATIONS[0], generation))
        for conversation in CONVERSATIONS:
            await read(engine.chat(conversation, full))
            await engine.detokenize(link.card, await engine.render(link.card, conversation, {}), {})
    return [{"path": seen.path, "body": seen.body} for seen in fake.requests if seen.body]


@pytest.mark.parametrize(("server", "fake"), [("vllm", FakeVllm), ("sglang", FakeSglang)])
def test_the_server_reads_every_field_that_we_send(their_python, tmp_path, server, fake):
    requests = asyncio.run(every_request(fake(build_tokenizer(tmp_path, MARKERS, template=HERMES))))
    controls = [
        {"path": "/v1/completions", "body": {"model": "m", "prompt": [1], "no_such_field": 1}},
        {"path": "/v1/completions", "body": {"model": "m", "prompt": [1], "max_tokens": "many"}},
    ]
    checked = subprocess.run(
        [their_python, Path(__file__).with_name("validate_bodies.py"), server],
        input=json.dumps(requests + controls),
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stderr
    *complaints, ignored, rejected = json.loads(checked.stdout.splitlines()[-1])
    assert complaints == []
    assert "ignores no_such_field" in ignored and "rejects" in rejected
    assert len({request["path"] for request in requests}) == 4
