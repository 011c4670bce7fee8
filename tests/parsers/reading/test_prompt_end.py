"""Where a prompt leaves the model."""

import pytest

import parsers
from parsers import Position, position_after
from parsers.formats import find_format
from parsers.writing.layout import prompt_after_reasoning, prompt_in_reasoning

TURN = "<|start|>user<|message|>Hi<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("format", "prompt", "position"),
    [
        ("hermes", "<|im_start|>user\n<think> is a tag<|im_end|>\n<|im_start|>assistant\n", Position.START),
        ("hermes", "<|im_start|>assistant\n<think>\nOkay, ", Position.REASONING),
        ("hermes", "<|im_start|>assistant\n<think>\n\n</think>\n\n", Position.AFTER_REASONING),
        ("hermes", "<|im_start|>assistant\n<tool_call>\n", Position.CALL),
        ("kimi-k3", "<|close|>think<|sep|><|open|>response<|sep|>", Position.ANSWER),
        ("kimi-k3", "<|open|>response<|sep|><|close|>response<|sep|>", Position.AFTER_ANSWER),
        ("harmony", TURN, Position.START),
        ("harmony", f"{TURN}<|channel|>analysis<|message|>Hm<|end|><|start|>assistant", Position.AFTER_REASONING),
        ("harmony", f"{TURN}<|channel|>analysis<|message|>Hm<|end|>{TURN}", Position.START),
        ("harmony", f"{TURN}<|channel|>final<|message|>", Position.ANSWER),
        ("none", "<think>", Position.START),
    ],
)
def test_positions(format, prompt, position):
    assert position_after(find_format(format), prompt) is position


@pytest.mark.parametrize(
    "format",
    [each for each in parsers.FORMATS.values() if parsers.reasoning_span(each)],
    ids=lambda format: format.name,
)
def test_a_session_starts_where_the_position_says(format):
    for prompt in (prompt_in_reasoning(format), prompt_in_reasoning(format) + "Hm" + prompt_after_reasoning(format)):
        session = parsers.open_session(format, [], prompt)
        message = parsers.collect(session.feed("Some words.") + session.finalize("length"))
        is_reasoning = position_after(format, prompt) is Position.REASONING
        assert is_reasoning == (prompt == prompt_in_reasoning(format))
        assert message["reasoning_content" if is_reasoning else "content"] == "Some words."
