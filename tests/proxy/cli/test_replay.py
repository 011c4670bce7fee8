"""`tokensieve replay`. The proxy wrote the files in captures/. Never edit them: they must always stay readable."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from proxy.cli import main

CAPTURES = Path(__file__).with_name("captures")
COLOUR = re.compile(r"\x1b\[[\d;]*m")


def replay(file, *flags, **variables):
    return CliRunner().invoke(
        main, ["replay", *flags, str(file)], env={"COLUMNS": "200", "NO_COLOR": None, **variables}
    )


def parsed_side(result):
    assert result.exit_code == 0, result.output
    cells = [line.partition("│")[2].strip() for line in result.stdout.splitlines()]
    return list(filter(None, cells))[1:]


def edited(tmp_path, old, new):
    (tmp_path / "edited.json").write_text((CAPTURES / "v1-hermes.json").read_text().replace(old, new))
    return tmp_path / "edited.json"


def test_version_1_with_a_spelled_marker_and_a_repair():
    result = replay(CAPTURES / "v1-hermes.json")
    assert parsed_side(result) == [
        "reasoning: I end with </think> soon.",
        "content: One moment.",
        "repaired: missing_closer",
        'call: get_weather {"city": "Paris"}',
    ]
    assert re.search(r"<tool_call>\\n +│ call", result.stdout)
    assert json.loads(result.stdout.partition("tool_calls)")[2])["content"] == "One moment."


def test_version_1_with_a_format_that_was_derived_from_a_template():
    assert parsed_side(replay(CAPTURES / "v1-derived.json")) == [
        "content: Hello!",
        'call: get_weather {"city": "Paris"}',
    ]


def test_another_format_can_be_tried():
    assert parsed_side(replay(CAPTURES / "v1-derived.json", "--format", "none"))[0] == "content: Hello!<act>"


def test_neighbouring_tokens_differ_in_colour():
    shown = replay(CAPTURES / "v1-derived.json", FORCE_COLOR="1", TERM="xterm-256color").stdout
    first, second = re.search(r"\x1b\[([\d;]+)mHello\x1b\[0m\x1b\[([\d;]+)m!", shown).groups()
    assert first != second


@pytest.mark.parametrize("place", ["v1-hermes", "fake-model", "assistant", "Paris", "get_weather", "/v1/chat"])
def test_nothing_in_a_capture_can_drive_the_terminal(tmp_path, place):
    file = edited(tmp_path, place, json.dumps("\x1b]0;title\x07\x9b2J\r\u202e\ud83d[/bold]")[1:-1])
    result = replay(file, FORCE_COLOR="1", TERM="xterm-256color")
    assert result.exit_code == 0, result.output
    assert "[/bold]" in result.stdout
    assert COLOUR.sub("", result.stdout).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"version": 1', '"version": 2', "needs a newer tokensieve"),
        ('"choices"', '"options"', "choices Field required"),
        ('"hermes"', '"hermez"', "unknown format"),
        ('"name": "get_weather"', '"name": null', "tool 1 has no name"),
        ("}", "", "line 1"),
    ],
)
def test_a_file_that_cannot_be_read_is_one_line(tmp_path, old, new, said):
    result = replay(edited(tmp_path, old, new))
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert said in line
