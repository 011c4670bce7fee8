"""What the first release's manual told a user to type, call or scrape still works."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.release.artefacts import COMMAND, FIRST_RELEASE, load, tokensieve
from tests.fakes import Refusal
from tests.outside import ROOT
from tests.serving import CLIENT

DOCUMENTED = load("documented.json")
SETTINGS = DOCUMENTED["settings"]
FLAGS = {"serve": list(SETTINGS), "doctor": list(SETTINGS), **DOCUMENTED["other_commands"]}
CHANGED_DEFAULTS = {"--model"}
"""Each has a row in CHANGELOG.md's upgrade table."""

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def options_of(command):
    return {flag: option for option in COMMAND.commands[command].params for flag in option.opts}


@pytest.mark.parametrize("command", FLAGS)
def test_each_command_keeps_its_flags_and_their_variables(command):
    options = options_of(command)
    assert set(FLAGS[command]) <= set(options)
    for flag in FLAGS[command]:
        assert options[flag].envvar == SETTINGS[flag]["variable"]


def test_each_setting_keeps_its_choices_and_its_default():
    options, changed = options_of("serve"), set()
    for flag, setting in SETTINGS.items():
        assert set(setting.get("choices", ())) <= set(options[flag].metavar.split("|")), flag
        default = re.search(r"\[default: (.*)]", options[flag].help)
        if (default and default[1]) != setting["default"]:
            changed.add(flag)
    assert changed == CHANGED_DEFAULTS
    changelog = (ROOT / "CHANGELOG.md").read_text()
    assert all(f"{flag} {SETTINGS[flag]['default']}" in changelog for flag in changed)


@pytest.mark.parametrize("name", DOCUMENTED["formats"])
def test_each_format_keeps_its_name(name):
    result = tokensieve("parse", "--format", name, input="")
    assert result.exit_code == 0, result.output


def test_the_parse_example():
    output = '<think>Cold?</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n'
    assert json.loads(tokensieve("parse", "--format", "hermes", input=output).stdout) == {
        "content": None,
        "reasoning_content": "Cold?",
        "tool_calls": [{"name": "weather", "arguments": '{"city": "Oslo"}'}],
    }


def test_the_readme_example(client, vllm, capsys):
    example = (FIRST_RELEASE / "readme-example.txt").read_text()
    vllm.script("Hello!", CALL, "It is sunny.")
    exec(example.replace("http://127.0.0.1:8080", str(client.base_url)).replace('"unused"', '"alice"'), {})
    assert capsys.readouterr().out == "Hello!\n get_weather {'city': 'Paris'}\nIt is sunny.\n"


def test_make_targets_and_deployment_files_exist():
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(DOCUMENTED["make_targets"]) <= set(targets)
    assert [name for name in DOCUMENTED["deploy_files"] if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("route", DOCUMENTED["probe_routes"])
def test_health_checks_and_metrics_need_no_key(client, route):
    assert client.get(route, headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize("route", [*DOCUMENTED["relayed_routes"], "/listed"])
def test_other_routes_reach_the_server(client, vllm, route):
    vllm.script("Hello!")
    body = {"model": vllm.model, "prompt": "Hi", "stream": True}
    assert client.post(route, json=body).status_code == 200
    # With --api-key, a route that generates also gets a cache_salt.
    assert [seen.body for seen in vllm.requests if seen.path == route][-1].items() >= body.items()


def test_tokens_are_counted(client):
    """The other tests call the dialects' other routes."""
    assert client.post("/v1/messages/count_tokens", json={"model": "any", "messages": QUESTION}).json()["input_tokens"]


def metric_names(page):
    return set(re.findall(r"(?m)^# TYPE (\S+)", page))


def test_metrics_keep_their_names_and_labels(client, vllm):
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    # Labels appear once a counter counts. These scripts give a repair; a drop, a retry and a failure; and a refusal.
    for script in [CALL.removesuffix("</tool_call>"), "No.", Refusal(429)]:
        vllm.script(script)
        client.post("/v1/chat/completions", json={"messages": QUESTION, "tools": tools, "tool_choice": "required"})
    page = client.get("/metrics").text
    assert set(DOCUMENTED["metrics"]) <= metric_names(page)
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    labels = {sample.name.removesuffix("_count"): set(sample.labels) for sample in samples}
    for name, documented in DOCUMENTED["metrics"].items():
        assert set(documented) <= labels[name], name


def test_the_bundled_engines_metrics_keep_their_names(bundled):
    assert set(DOCUMENTED["engine_metrics"]) <= metric_names(CLIENT.get(f"{bundled.url}/metrics").text)
