"""An operator prints a format, mends it, and passes it to each command."""

import json

import pytest
from click.testing import CliRunner

import parsers
from proxy.cli import main
from tests.fakes import CHATML
from tests.parsers.detection.templates import INVENTED
from tests.proxy.cli.test_replay import CAPTURES, parsed_side, replay
from tests.proxy.rig import rig, tokenizer_for

CALL = '<act>{"name": "weather", "arguments": {"city": "Oslo"}}</act>'


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


@pytest.fixture
def mended(tmp_path):
    file = tmp_path / "mended.toml"
    file.write_text(run("formats", "hermes").stdout.replace("tool_call>", "act>"))
    return file


def test_parse_takes_a_format_file_as_a_flag_or_a_variable(mended):
    by_flag = run("parse", "--format", mended, input=CALL)
    by_variable = run("parse", input=CALL, env={"TOKENSIEVE_FORMAT": str(mended)})
    assert [call["name"] for call in json.loads(by_flag.stdout)["tool_calls"]] == ["weather"]
    assert by_variable.stdout == by_flag.stdout


def test_replay_takes_a_format_file(mended):
    parsed = parsed_side(replay(CAPTURES / "v1-hermes.json", "--format", str(mended)))
    assert not any(line.startswith("call:") for line in parsed)


async def test_the_server_reads_a_format_file_once_and_a_capture_holds_it(mended, tmp_path):
    async with rig(tokenizer_for(tmp_path / "model"), format=str(mended)) as served:
        mended.unlink()
        assert (await served.ask(CALL)).calls == [("weather", '{"city": "Oslo"}')]
        format = (await served.gateway.model(None, {})).format
    assert parsers.load_format(json.loads(json.dumps(parsers.dump_format(format)))) == format


@pytest.mark.parametrize(
    "command", [["formats"], ["parse", "--format"], ["serve", "--format"], ["doctor", "--format"]], ids=" ".join
)
def test_an_error_in_a_format_file_is_one_line(mended, command):
    mended.write_text(mended.read_text().replace("ends =", "end ="))
    result = run(*command, mended)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2
    assert line.endswith("mended.toml: end: unknown key. Did you mean ends?")


def test_the_format_of_a_template_is_printed(tmp_path):
    template, file = tmp_path / "template.jinja", tmp_path / "derived.toml"
    template.write_text(INVENTED["other keys"])
    file.write_text(run("formats", "--from-template", template).stdout)
    parsed = run("parse", "--format", file, input='<act>{"do": "ping", "with": {}}</act>')
    assert json.loads(parsed.stdout)["tool_calls"] == [{"name": "ping", "arguments": "{}"}]
    template.write_text("{{ 1/0 }}")
    assert "No format was found" in run("formats", "--from-template", template).stderr


async def test_a_format_with_no_calls_serves_a_request_with_tools(tmp_path):
    (tmp_path / "thinks.toml").write_text('name = "thinks"\nreasoning = [{opener = "<m>", closer = "</m>"}]')
    async with rig(tokenizer_for(tmp_path, template=CHATML), format=str(tmp_path / "thinks.toml")) as served:
        said = await served.ask("<m>Hm.</m>Four.")
    assert (said.reasoning, said.content) == ("Hm.", "Four.")
