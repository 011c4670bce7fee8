"""What the model is shown for awkward histories, with every real template."""

from itertools import product

import pytest

from proxy.errors import ApiError
from proxy.request import Message, Request, Tool, ToolCall, ToolChoice
from tests.fakes import CHATML, HERMES, FakeLlamaCpp, FakeMinimal, FakeVllm, build_tokenizer
from tests.outside import shared_text
from tests.proxy.prompting.samples import ASK, CALL_A, CALL_B, REAL, RESULT_A, RESULT_B, local, prompt_for
from tests.proxy.rig import CLOCK, WEATHER, rig, tokenizer_for

HISTORY = [
    Message("system", "Rule one."),
    Message("developer", "Rule two."),
    Message("user", "Question one."),
    Message("user", "Question two."),
    Message(
        "assistant",
        "Looking.",
        "Thought one.",
        [ToolCall("call_1", "weather", '{"city": "Oslo"}'), ToolCall("call_2", "weather", '{"city": "Rom')],
    ),
    Message("tool", "Result one.", call_id="call_1"),
    Message("tool", "Result two.", call_id="call_2"),
    Message("developer", "Rule three."),
    Message("user", "Question three."),
    Message("assistant", calls=[ToolCall("", "clock", "")], reasoning="Thought two."),
    Message("tool", "Result three."),
]


@pytest.mark.parametrize("name", REAL)
async def test_every_real_template_shows_an_awkward_history_whole(tmp_path, name):
    source = shared_text(f"templates/{name}")
    folder = build_tokenizer(tmp_path, template=source, bos="<s>")
    async with local(folder, mode="raw") as raw:
        prompt = (await prompt_for(raw, HISTORY)).prompt
    expected = [
        "Question one.",
        "Question two.",
        "Oslo",
        "Result one.",
        "Result two.",
        "Question three.",
        "Result three.",
    ]
    assert [prompt.index(text) for text in expected] == sorted(prompt.index(text) for text in expected)
    assert all(text in prompt for text in ("Rule one.", "Rule two.", "Rule three.", "Rom", "The weather."))
    assert prompt.count("<s>") <= 1
    assert '\\"Oslo' not in prompt
    if any(key in source for key in ("reasoning_content", ".thinking", "'thinking'")) and "V3.2" not in name:
        assert "Thought two." in prompt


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


DISORDERLY = [
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), RESULT_B, RESULT_A],
    [ASK, Message("assistant", calls=[CALL_A]), Message("assistant", calls=[CALL_B]), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), Message("system", "Rule."), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), Message("assistant", "Wait."), RESULT_A, RESULT_B, ASK],
    [Message("assistant", calls=[CALL_A, CALL_B]), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), RESULT_A, RESULT_B, Message("system", "Rule.")],
    [ASK, Message("assistant"), RESULT_A, Message("assistant", calls=[CALL_A]), ASK, RESULT_B],
]


@pytest.mark.parametrize("name", REAL)
async def test_a_real_template_takes_the_roles_in_any_order(tmp_path, name):
    def turn(at, role):
        if role != "call":
            return [Message(role, f"Word{at}")]
        return [
            Message("assistant", calls=[ToolCall(str(at), "clock", "{}")]),
            Message("tool", f"Word{at}", call_id=str(at)),
        ]

    async with local(build_tokenizer(tmp_path, template=shared_text(f"templates/{name}")), mode="raw") as raw:
        for roles in product(("user", "assistant", "developer", "call"), repeat=2):
            history = [message for each in enumerate(("user", *roles, "user")) for message in turn(*each)]
            prompt = (await prompt_for(raw, history)).prompt
            assert all(f"Word{at}" in prompt for at in range(4)), roles


@pytest.mark.parametrize("name", REAL)
async def test_no_history_and_no_valid_schema_makes_a_real_template_fail(tmp_path, name):
    odd = {"n": {"type": "integer", "enum": [1, 2], "default": 1}, "any": True, "list": {"type": ["array", "null"]}}
    async with local(build_tokenizer(tmp_path, template=shared_text(f"templates/{name}")), mode="raw") as raw:
        for history in DISORDERLY:
            prompt = (await prompt_for(raw, history)).prompt
            assert prompt.index("ResultA") < prompt.index("ResultB") and "CityA" in prompt
        tool = Tool("odd_one", parameters={"type": "object", "properties": odd})
        assert "odd_one" in (await prompt_for(raw, [ASK], tools=[tool])).prompt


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
