"""Servers' error bodies, in each shape and wording that they use."""

import json

import pytest

from engine_adapter.wire.error_replies import error_from_response


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "Busy", "code": 503}},
        {"object": "error", "message": "Busy", "code": 503},
        {"error": "Busy"},
        {"detail": "Busy"},
        {"error": json.dumps({"error": {"message": "Busy"}})},
    ],
)
def test_every_shape_gives_the_message(body):
    error = error_from_response(503, {}, json.dumps(body).encode())
    assert (error.status, error.message, error.code) == (503, "Busy", None)


@pytest.mark.parametrize(
    ("message", "overflow"),
    [
        ("This model's maximum context length is 8 tokens. However, your prompt contains 9 input tokens", True),
        ("max_tokens=99 cannot be greater than max_model_len=8. Please request fewer output tokens.", True),
        ("The input (9 tokens) is longer than the model's context length (8 tokens).", True),
        ("request (601 tokens) exceeds the available context size (512 tokens), try increasing it", True),
        ("Input length (9 tokens) exceeds the maximum allowed length (8 tokens). Use a shorter input", True),
        ("max_completion_tokens is too large: 99.This model supports at most 8 completion tokens.", True),
        ("the input length exceeds the context length", True),
        ("The prompt has 9 tokens, but the model takes at most 8, prompt and answer together.", True),
        ("The sum of prompt length (9), query length (0) should not exceed max_num_tokens (8)", True),
        ("The number of tokens to keep from the initial prompt is greater than the context length.", True),
        ("Input validation error: `inputs` must have less than 8 tokens. Given: 9", True),
        ("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8. Given: 4 and 5", True),
        ("Input length exceeds the maximum allowed length", True),
        ("Input length exceeds pipeline capabilities: 9 > 8", True),
        ("top_k must be greater than 0. The context is unchanged.", False),
        ("temperature must be non-negative, got -1.", False),
        ("Request body exceeds the size limit.", False),
    ],
)
def test_an_overflow_is_known_by_its_words(message, overflow):
    error = error_from_response(400, {}, json.dumps({"error": message}).encode())
    assert (error.message, error.code == "context_length_exceeded") == (message, overflow)


def test_text_that_is_not_json_is_quoted_briefly():
    error = error_from_response(502, {}, b"upstream connect error " * 1000)
    assert error.message.startswith("The upstream answered 502 with: upstream connect") and len(error.message) < 300
