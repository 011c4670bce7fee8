"""`tokensieve parse`, with outputs and tool files as people have them."""

import json

import pytest
from click.testing import CliRunner

import parsers
from proxy.cli import main

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTION = {"name": "get_weather", "parameters": SCHEMA}
OUTPUT = (
    "<think>\nHm.\n</think>\n\nOne moment.\n<tool_call>\n<function=get_weather>\n"
    "<parameter=city>\n8001\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
)


@pytest.fixture
def parse(tmp_path):
    def run(output, *flags, tools=None, format="qwen-xml"):
        if tools is not None:
            (tmp_path / "tools.json").write_bytes(tools if isinstance(tools, bytes) else json.dumps(tools).encode())
            flags = (*flags, "--tools", str(tmp_path / "tools.json"))
        return CliRunner().invoke(main, ["parse", "--format", format, *flags], input=output)

    return run


def arguments(result):
    assert result.exit_code == 0, result.output
    return [json.loads(call["arguments"]) for call in json.loads(result.stdout)["tool_calls"]]


def test_it_prints_the_collected_message(parse, tmp_path):
    (tmp_path / "output.txt").write_text(OUTPUT)
    message = json.loads(parse("", str(tmp_path / "output.txt")).stdout)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "One moment.")
    assert [call["name"] for call in message["tool_calls"]] == ["get_weather"]


@pytest.mark.parametrize(
    "tools",
    [
        [{"type": "function", "function": FUNCTION}],
        {"model": "m", "messages": [], "tools": [{"type": "function", "function": FUNCTION}]},
        {"input": "", "tools": [{"type": "web_search"}, {"type": "function", **FUNCTION}]},
        [{"name": "get_weather", "input_schema": SCHEMA}],
        [{"type": "custom", "name": "get_weather", "input_schema": SCHEMA}],
        {"tools": [{"name": "get_weather", "inputSchema": SCHEMA}]},
        {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "get_weather", "inputSchema": SCHEMA}]}},
        {"type": "function", "function": FUNCTION},
        {"messages": [], "functions": [FUNCTION]},
        {"input": [{"role": "user", "content": ""}, {"type": "additional_tools", "tools": [FUNCTION]}]},
        [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **FUNCTION}]}],
        json.dumps([FUNCTION]).encode("utf-16"),
    ],
)
def test_tools_of_any_dialect_give_values_their_types(parse, tools):
    assert arguments(parse(OUTPUT, tools=tools)) == [{"city": "8001", "days": 3}]


@pytest.mark.parametrize("tool", [{"name": "say"}, {"custom": {"name": "say"}}], ids=["responses", "chat"])
def test_a_custom_tool_takes_one_string(parse, tool):
    output = "<tool_call>\n<function=say>\n<parameter=input>\n42\n</parameter>\n</function>\n</tool_call>"
    assert arguments(parse(output, tools=[{"type": "custom", **tool}])) == [{"input": "42"}]


def test_with_a_request_that_has_no_tools_nothing_is_a_call(parse):
    assert arguments(parse(OUTPUT, tools={"messages": []})) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_output_as_editors_save_it(parse, encoding, line_end):
    saved = (OUTPUT.replace("8001", "Zürich") + "\n").replace("\n", line_end).encode(encoding)
    assert arguments(parse(saved, tools=[FUNCTION])) == [{"city": "Zürich", "days": 3}]


def test_a_carriage_return_that_the_model_wrote_is_kept(parse):
    assert arguments(parse(OUTPUT.replace("8001", "a\r\nb").encode(), tools=[FUNCTION]))[0]["city"] == "a\r\nb"


def test_the_prompt_and_the_finish_reason_count(parse):
    assert json.loads(parse("Hm.</think>Yes.", "--prompt", "<think>\n").stdout)["reasoning_content"] == "Hm."
    assert arguments(parse(OUTPUT.partition("</parameter>")[0], "--finish", "length")) == []


def test_control_characters_survive_as_json_and_never_reach_the_terminal(parse):
    text = "é\x1b[2J\x9b\x7f\u202e\U000e0041😀"
    printed = parse(text, format="none").stdout
    assert json.loads(printed)["content"] == text
    assert printed.replace("\n", "").isprintable()
    assert "😀" in printed


@pytest.mark.parametrize(
    ("output", "options", "said"),
    [
        ("", {"format": "qwen"}, "qwen-xml"),
        ("caf\xe9 ".encode("latin-1"), {}, "not UTF-8"),
        ("", {"tools": b"[{,]"}, "line 1 column 3"),
        ("", {"tools": {"weather": 1}}, "a list of tools"),
        ("", {"tools": [{"type": "function", "function": {}}]}, "tool 1 has no name"),
        ("", {"tools": [{"name": "a", "parameters": "none"}]}, "not a JSON schema"),
        ("", {"tools": [{"name": "a", "args_schema": SCHEMA}]}, "under 'args_schema'"),
        ("", {"tools": {"messages": [], "tools": {"a": SCHEMA}}}, "a list of tools"),
    ],
)
def test_bad_input_is_one_line(parse, output, options, said):
    result = parse(output, **options)
    assert result.exit_code != 0
    (line,) = result.stderr.splitlines()
    assert said in line


def test_formats_lists_every_format():
    lines = CliRunner().invoke(main, ["formats"]).stdout.splitlines()
    assert [line.split()[0] for line in lines] == list(parsers.FORMATS)
