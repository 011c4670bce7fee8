"""Real models on the bundled engine, as a newcomer meets it."""

import asyncio
import re
import subprocess
import sys

import pytest

from tests.bench import enforcement
from tests.e2e.manual import blocks, pointed_at
from tests.outside import SMALL_MODEL
from tests.serving import CLIENT, child


@pytest.fixture(scope="module")
def server():
    with child("serve", "--model", SMALL_MODEL, ready="/readyz") as process:
        yield process


def test_the_readme_example_works_on_the_default_model():
    example = blocks("README.md", "python")[0]
    assert "tool_choice" not in example
    with child("serve", ready="/readyz") as server:
        command = [sys.executable, "-c", pointed_at(server.url, example)]
        output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    greeting, call, answer = re.split(r"\n( get_weather .*)\n", output, maxsplit=1)
    assert "hello" in greeting.lower()
    assert call == " get_weather {'city': 'Paris'}"
    assert "sunny" in answer and "tool_call" not in answer


def test_a_required_call_is_valid_at_temperature_one(server):
    if not enforcement.CAPTURED.exists():
        pytest.skip(f"{enforcement.CAPTURED} is absent")
    verdicts = asyncio.run(enforcement.verdicts(server.url, enforcement.requests(8)))
    assert verdicts.keys() <= {"valid call", "length"}
    assert verdicts["valid call"] >= 6


def test_keys_and_salts_keep_cached_prompts_apart():
    def is_cached(key, headers=None, **fields):
        body = {"messages": [{"role": "user", "content": "A secret. " * 20}], "max_tokens": 1, **fields}
        headers = {"Authorization": f"Bearer {key}", **(headers or {})}
        reply = CLIENT.post(f"{server.url}/v1/chat/completions", json=body, headers=headers, timeout=60).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with child("serve", "--model", SMALL_MODEL, "--api-key", "one", "--api-key", "two", ready="/readyz") as server:
        assert [is_cached(key) for key in ("one", "two", "one")] == [False, False, True]
        assert [is_cached("one", cache_salt="a") for _ in range(2)] == [False, True]
        assert [is_cached("one", {"X-Cache-Salt": "a"}) for _ in range(2)] == [False, True]
