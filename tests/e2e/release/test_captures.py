"""Captures that the first release wrote open whole."""

import json
import re

import pytest

from tests.e2e.release.artefacts import FIRST_RELEASE, tokensieve

CAPTURES = sorted(FIRST_RELEASE.glob("captures/*.capture.json"))
each_capture = pytest.mark.parametrize("file", CAPTURES, ids=lambda file: file.name.partition(".")[0])


def replayed(file):
    result = tokensieve("replay", file)
    assert result.exit_code == 0, result.output
    return result.stdout


def columns(table):
    """The cells under "Raw tokens", and those under "Parsed now"."""
    rows = [line.split("│") for line in table.splitlines() if "│" in line][1:]
    return [raw.strip() for raw, _ in rows], [parsed.strip() for _, parsed in rows]


def squeezed(text):
    """Without white space, which the table pads, wraps and escapes."""
    return re.sub(r"\s|\\n", "", text)


@each_capture
def test_replay_shows_every_token_the_result_and_the_error(file):
    capture, shown = json.loads(file.read_bytes()), replayed(file)
    assert all(capture[key] in shown for key in ("id", "time", "route", "model"))

    tokens = ["".join(each["pieces"]) for choice in capture["choices"] for each in choice["attempts"]]
    tables = re.split(r"(?m)^Choice \d+, generation \d+$", shown)[1:]
    assert [squeezed("".join(columns(table)[0])) for table in tables] == list(map(squeezed, tokens))

    results = [json.loads(text) for text in re.findall(r"(?ms)^\{$.*?^\}$", shown)]
    assert results == [choice["result"] for choice in capture["choices"]]
    if error := capture["error"]:
        assert str(error["status"]) in shown and error["message"] in shown


@each_capture
def test_replay_parses_what_the_client_got_at_the_time(file):
    choices, (_, parsed) = json.loads(file.read_bytes())["choices"], columns(replayed(file))
    calls = [call for choice in choices for call in choice["result"]["tool_calls"]]
    assert [line for line in parsed if line.startswith("call: ")] == [
        f"call: {call['name']} {call['arguments']}" for call in calls
    ]
    for choice in choices:
        for label, key in [("content", "content"), ("reasoning", "reasoning_content")]:
            assert not choice["result"][key] or f"{label}: {choice['result'][key]}" in parsed
        assert all(f"repaired: {kind}" in parsed for kind in choice["repairs"])


def test_doctor_says_why_it_cannot_send_them_again(vllm):
    """The first release did not capture the request."""
    result = tokensieve("doctor", "--upstream", vllm.url, "--requests", FIRST_RELEASE / "captures")
    assert result.exit_code == 1
    assert f"Skipped {len(CAPTURES)}" in result.output and "older version" in result.output
