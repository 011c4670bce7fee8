"""Building a prompt: call ids, our own tools prompt, thinking, and the limit on its length."""

import pytest

from proxy.errors import ApiError
from proxy.request import Message, Request, ToolChoice
from tests.fakes import CHATML, HERMES, FakeLlamaCpp, FakeMinimal, FakeVllm, build_tokenizer
from tests.outside import shared_text
from tests.proxy.prompting.samples import ASK, HISTORY, local, prompt_for
from tests.proxy.rig import CLOCK, WEATHER, rig, tokenizer_for


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("Mistral-Small-3.2-24B-Instruct-2506", ["call00000", "call00001"]),
        ("moonshotai-Kimi-K2", ["functions.weather:1"]),
    ],
)
async def test_call_ids_are_rewritten_for_models_that_know_one_kind(tmp_path, name, ids):
    async with local(build_tokenizer(tmp_path, template=shared_text(f"templates/{name}.jinja"))) as raw:
        prompt = (await prompt_for(raw, HISTORY)).prompt
    assert all(prompt.count(id) == 2 for id in ids) and "call_1" not in prompt


async def test_a_template_that_knows_no_tools_is_given_them(tmp_path):
    async with local(build_tokenizer(tmp_path, template=CHATML)) as raw:
        prompt = (await prompt_for(raw, HISTORY[2:3] + HISTORY[4:7], tools=[WEATHER])).prompt
    system, rest = prompt.split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\n") and '"name": "weather"' in system and "<tool_call>" in system
    assert rest == (
        "<|im_start|>user\nQuestion one.<|im_end|>\n<|im_start|>assistant\nLooking.\n"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "weather", "arguments": {"unreadable_arguments": "{\\"city\\": \\"Rom"}}\n</tool_call>'
        "<|im_end|>\n<|im_start|>user\nThe tool weather returned:\nResult one.\n\n"
        "The tool weather returned:\nResult two.\n\n"
        "Tell me the answer if you now have it.<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("server", [FakeMinimal, FakeVllm, FakeLlamaCpp])
async def test_effort_reaches_the_template_whoever_renders(tmp_path, server):
    folder = tokenizer_for(tmp_path, template="Effort: {{ reasoning_effort }}." + HERMES)
    async with rig(folder, server, tokenizer=str(folder) if server is FakeMinimal else None) as raw:
        assert "Effort: high." in (await prompt_for(raw, [ASK], reasoning_effort="high")).prompt


@pytest.mark.parametrize(
    "fields", [{"thinking": False}, {"reasoning_effort": "none"}, {"template_kwargs": {"enable_thinking": False}}]
)
async def test_thinking_can_be_switched_off(hermes_folder, fields):
    async with local(hermes_folder) as raw:
        assert (await prompt_for(raw, HISTORY[2:3], **fields)).prompt.endswith("<think>\n\n</think>\n\n")


async def test_a_named_choice_keeps_the_prompt(raw):
    named = ToolChoice("auto", frozenset({"clock"}))
    assert (await prompt_for(raw, HISTORY, tool_choice=named)).prompt == (await prompt_for(raw, HISTORY)).prompt


async def test_a_prompt_that_is_too_long_is_refused_and_can_still_be_counted(raw):
    messages = [Message("user", "é" * 5000)]
    with pytest.raises(ApiError, match="prompt is too long") as raised:
        await raw.ask("", messages=messages)
    assert (raised.value.status, raised.value.code) == (400, "context_length_exceeded")
    assert await raw.gateway.count_tokens(Request(None, messages, [CLOCK]), {}) > 10_000
