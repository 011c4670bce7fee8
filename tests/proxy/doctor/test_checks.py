"""`doctor`'s built-in checks, against servers whose faults are known."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.cli.doctor import DoctorSettings
from proxy.doctor.checks import CHECKS, CheckReply
from proxy.doctor.main import run as run_doctor
from proxy.doctor.run_checks import CheckFailure, fail_if_degraded
from tests.engine_adapter.connected import CALL, MARKERS
from tests.fakes import HERMES, FakeLlamaCpp, FakeVllm, Refusal, Script, build_tokenizer
from tests.fakes.script import ALL
from tests.serving import free_port

FORECAST = '<tool_call>\n{"name": "get_forecast", "arguments": {"city": "Paris", "days": 3}}\n</tool_call>'
BOUNDED = FORECAST.replace("3}", '7, "unit": "C"}')
CITY = '{"city": "Paris", "population": 2100000}'


def able_model(seen):
    if "capital of France" in seen.prompt:
        return Script(CITY, per_chunk=ALL)
    if "23 degrees" in seen.prompt:
        return Script('{"sky": "sunny", "degrees": 23}', per_chunk=ALL)
    if "30 days" in seen.prompt:
        return BOUNDED
    if "Tools:" not in seen.prompt or seen.body.get("tool_choice") == "none":
        return "It is 23 degrees."
    return FORECAST if "3 days" in seen.prompt else CALL


def able_except(words, *, proxied, direct=None):
    """For FakeVllm, where only the proxy uses the completions route."""

    def model(seen):
        output = proxied if seen.path == "/v1/completions" else direct
        return output if output and words in seen.prompt else able_model(seen)

    return model


@pytest.fixture
def examine(tmp_path, capsys):
    async def run(server, script, server_options=None, **settings):
        async with server(build_tokenizer(tmp_path, MARKERS, template=HERMES), **server_options or {}) as fake:
            fake.script(script)
            given = DoctorSettings(upstream=fake.url, **settings)
            status = await run_doctor(given, [given])
        output = capsys.readouterr().out
        rows = [re.split(r"\s{2,}", line) for line in output.splitlines()]
        return status, output, {row[0]: row[1:] for row in rows if len(row) == 3 and row[0] != "Check"}

    return run


async def test_a_good_server_passes_in_both_columns(examine):
    status, output, rows = await examine(
        FakeVllm, able_model, {"parser": True, "key": "k"}, upstream_key="k", api_key=["a"]
    )
    assert (status, list(rows)) == (0, [check.name for check in CHECKS])
    assert all(cell.startswith("ok") for row in rows.values() for cell in row)
    assert "on vLLM: raw mode" in output and "format hermes" in output


async def test_what_the_proxy_corrects_shows_in_one_column_with_its_remedy(examine):
    status, output, rows = await examine(FakeLlamaCpp, able_model, {"parser": False})
    assert (status, rows["a call"]) == (0, ["FAIL a call in the text", "ok"])
    assert (
        "a call, directly: a call in the text: <tool_call>\\n" in output and output.count("\n    Point clients at") == 1
    )


async def test_a_failure_through_the_proxy_fails_the_command_and_is_shown_as_text(examine):
    status, output, rows = await examine(FakeVllm, Refusal(500, "Out of \x1b[2Jmemory"), {"parser": True})
    assert (status, rows["a call"]) == (1, ["FAIL error 500"] * 2)
    assert "Out of \\u001b[2Jmemory" in output and "server's log" in output


@pytest.mark.parametrize(
    ("check", "words", "proxied", "cell"),
    [
        ("JSON output", "capital", CITY.replace(" ", " " * 9), "FAIL costs"),
        ("JSON in 40 tokens", "capital", CITY.replace(" ", " " * 40), "FAIL cut off"),
        ("JSON, with tools", "23 degrees", CALL, "FAIL a call to get_weather"),
        ("a tool's bounds", "30 days", BOUNDED.replace("7", "30"), "FAIL broken arguments"),
        ("a tool's bounds", "30 days", BOUNDED.replace('"C"', '"K"'), "FAIL broken arguments"),
        ("a strict tool", "30 days", BOUNDED.replace("7", "30"), "FAIL an invalid call"),
    ],
)
async def test_doing_worse_than_the_server_alone_fails_the_command(examine, check, words, proxied, cell):
    status, output, rows = await examine(FakeVllm, able_except(words, proxied=proxied), {"parser": True})
    assert status == 1 and rows[check][0].startswith("ok") and rows[check][1].startswith(cell)
    assert "\n    This is worse than the server alone. " in output


async def test_json_that_streams_only_directly_fails(examine):
    model = able_except("capital", direct=CITY, proxied=Script(CITY, per_chunk=ALL))
    _, _, rows = await examine(FakeVllm, model, {"parser": False})
    assert rows["JSON output"] == ["ok, 26 tokens, streamed", "FAIL not streamed"]


async def test_a_limit_that_is_too_tight_for_the_server_too_is_no_failure(examine):
    wordy = CITY.replace(" ", " " * 40)
    model = able_except("capital", proxied=wordy, direct=wordy)
    status, output, rows = await examine(FakeVllm, model, {"parser": True})
    assert (status, rows["JSON in 40 tokens"]) == (0, ["FAIL cut off"] * 2)
    assert "nothing is lost" in output


def test_reasoning_that_the_client_receives_is_not_counted_as_waste():
    check = next(check for check in CHECKS if check.output)
    direct, costly = CheckReply(tokens=20), CheckReply(tokens=200)
    assert isinstance(fail_if_degraded(check, direct, costly), CheckFailure)
    assert isinstance(fail_if_degraded(check, direct, replace(costly, has_reasoning=True)), CheckReply)


async def test_one_of_several_models_is_chosen_by_the_flag(examine):
    _, output, _ = await examine(FakeVllm, able_model, {"adapters": ["sql"]}, model="sql")
    assert output.startswith("sql on vLLM") and "--model" in output


async def test_a_model_that_rambles_is_not_waited_for(examine):
    def rambler(seen):
        if seen.body.get("max_tokens") == 4 or re.search("Say hello|[03] days|capital|23 degrees", seen.prompt):
            return able_model(seen)
        return Script("23 " + "weather " * 80, per_chunk=20, fault="stall")

    status, output, rows = await examine(FakeVllm, rambler, {"parser": True}, first_token_timeout=5)
    assert (status, rows["a call"], rows["no call allowed"]) == (1, ["FAIL no call"] * 2, ["ok", "ok"])
    assert "no call: stopped after 500 characters" in output


async def test_a_model_that_calls_without_end_is_judged_by_its_first_calls(examine):
    def caller(seen):
        endless = able_model(seen) == CALL and seen.body.get("max_tokens") != 4
        return Script(CALL * 6, fault="stall") if endless else able_model(seen)

    _, _, rows = await examine(FakeVllm, caller, {"parser": True}, first_token_timeout=5)
    assert rows["a call"] == ["ok", "ok"]


async def test_a_call_that_the_proxy_refuses_is_not_blamed_on_the_server(examine):
    _, output, rows = await examine(FakeVllm, CALL, {"parser": True})
    assert rows["a named call, typed"] == ["FAIL a call to get_weather", "FAIL an invalid call"]
    assert "server's log" not in output


async def test_a_slow_server_is_waited_for(examine):
    def slow(seen):
        return Script(FORECAST, delay=0.3) if "for 3 days" in seen.prompt else able_model(seen)

    status, _, _ = await examine(FakeVllm, slow, {"parser": True})
    assert status == 0


@pytest.mark.parametrize(
    ("flag", "scripts"),
    [("--first-token-timeout", [Script(fault="stall")]), ("--stall-timeout", [CALL, Script("It", fault="stall")])],
)
def test_a_server_that_hangs_is_waited_for_once(tmp_path, flag, scripts):
    with FakeVllm(build_tokenizer(tmp_path, MARKERS, template=HERMES), parser=True).in_thread() as fake:
        fake.script(*scripts)
        result = CliRunner().invoke(main, ["doctor", "--upstream", fake.url, flag, "0.5"])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and flag in line
    assert len(fake.generations) == len(scripts)


def test_an_unreachable_server_is_one_line():
    result = CliRunner().invoke(main, ["doctor", "--upstream", f"http://127.0.0.1:{free_port()}"])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1 and "Connection refused" in line
