"""`doctor` against servers whose faults are known."""

import re

import pytest
from click.testing import CliRunner

from proxy import doctor
from proxy.cli import main
from proxy.doctor.probes import PROBES
from proxy.settings import Settings
from tests.engine_adapter.connected import CALL, MARKERS
from tests.fakes import HERMES, FakeLlamaCpp, FakeVllm, Refusal, Script, build_tokenizer
from tests.serving import free_port

FORECAST = '<tool_call>\n{"name": "get_forecast", "arguments": {"city": "Paris", "days": 3}}\n</tool_call>'


def able_model(seen):
    if "23 degrees" in seen.prompt or "Tools:" not in seen.prompt or seen.body.get("tool_choice") == "none":
        return "It is 23 degrees."
    return FORECAST if "3 days" in seen.prompt else CALL


@pytest.fixture
def examine(tmp_path, capsys):
    async def run(server, script, server_options=None, **settings):
        async with server(build_tokenizer(tmp_path, MARKERS, template=HERMES), **server_options or {}) as fake:
            fake.script(script)
            status = await doctor.run(Settings(upstream=fake.url, **settings))
        output = capsys.readouterr().out
        rows = [re.split(r"\s{2,}", line) for line in output.splitlines()]
        return status, output, {row[0]: row[1:] for row in rows if len(row) == 3 and row[0] != "Probe"}

    return run


async def test_a_sound_server_passes_in_both_columns(examine):
    status, output, rows = await examine(
        FakeVllm, able_model, {"parser": True, "key": "k"}, upstream_key="k", api_key=["a"]
    )
    assert (status, rows) == (0, {probe.name: ["ok", "ok"] for probe in PROBES})
    assert "on vLLM: raw mode" in output and "format hermes" in output


async def test_what_the_proxy_corrects_shows_in_one_column_with_its_remedy(examine):
    status, output, rows = await examine(FakeLlamaCpp, able_model, {"parser": False})
    assert (status, rows["a call"]) == (0, ["FAIL <tool_call> leaked", "ok"])
    assert "a call, directly: <tool_call> leaked\n" in output and output.count("\n    Point clients at") == 1


async def test_a_failure_through_the_proxy_fails_the_command_and_is_shown_as_text(examine):
    status, output, rows = await examine(FakeVllm, Refusal(500, "Out of \x1b[2Jmemory"), {"parser": True})
    assert (status, rows["a call"]) == (1, ["FAIL error 500"] * 2)
    assert "Out of \\u001b[2Jmemory" in output and "server's log" in output


async def test_one_of_several_models_is_chosen_by_the_flag(examine):
    _, output, _ = await examine(FakeVllm, able_model, {"adapters": ["sql"]}, model="sql")
    assert output.startswith("sql on vLLM") and "--model" in output


async def test_a_model_that_rambles_is_not_waited_for(examine):
    def rambler(seen):
        if seen.body.get("max_tokens") == 4 or "Say hello" in seen.prompt or "3 days" in seen.prompt:
            return able_model(seen)
        return Script("23 " + "weather " * 80, per_chunk=20, fault="stall")

    status, output, rows = await examine(FakeVllm, rambler, {"parser": True}, first_token_timeout=5)
    assert (status, rows["a call"], rows["no call allowed"]) == (1, ["FAIL no call"] * 2, ["ok", "ok"])
    assert "none in the first 500 characters" in output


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
    status, _, _ = await examine(FakeVllm, lambda seen: Script(able_model(seen), delay=0.3), {"parser": True})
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
