"""Flags and environment variables: their defaults, their precedence, and the errors that they give."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.cli.flags import flags_of
from proxy.settings import Settings
from tests import settings_reference


def settings_from(*arguments, **variables):
    seen = []

    @flags_of(Settings)
    def command(settings):
        seen.append(settings)

    result = CliRunner().invoke(command, arguments, env=variables)
    assert result.exit_code == 0, result.output
    return seen[0]


def test_the_defaults_are_the_safe_ones():
    settings = settings_from()
    assert settings == Settings()
    assert (settings.host, settings.port, settings.allow_origin, settings.capture) == ("127.0.0.1", 8080, [], None)
    assert not settings.trust_remote_code


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("port", "9000", 9000),
        ("upstream", "http://engine:8000/v1/", "http://engine:8000/v1"),
        ("max_body_bytes", "2MiB", 2 * 2**20),
        ("max_body_bytes", "1000", 1000),
        ("grace_period", "0", 0),
        ("chat_template_kwargs", '{"enable_thinking": false}', {"enable_thinking": False}),
        ("allow_origin", "https://Chat.example.com/", ["https://chat.example.com"]),
        ("format", "muse-spark", "muse-spark"),
    ],
)
def test_a_flag_and_its_variable_mean_the_same(name, text, value):
    assert getattr(settings_from("--" + name.replace("_", "-"), text), name) == value
    assert getattr(settings_from(**{f"TOKENSIEVE_{name.upper()}": text}), name) == value


def test_every_flag_of_every_command_has_its_variable():
    options = [param for command in main.commands.values() for param in command.params if param.opts[0][0] == "-"]
    assert len(options) > len(Settings.model_fields)
    assert all(option.envvar == "TOKENSIEVE" + option.opts[0][1:].upper().replace("-", "_") for option in options)


def test_a_flag_wins_over_its_variable():
    assert settings_from("--port", "1", TOKENSIEVE_PORT="2").port == 1


def test_switches():
    assert settings_from("--stream-arguments").stream_arguments
    assert settings_from(TOKENSIEVE_STREAM_ARGUMENTS="1").stream_arguments
    assert not settings_from(TOKENSIEVE_STREAM_ARGUMENTS="false").stream_arguments


def test_a_misspelled_switch_is_an_error():
    result = CliRunner().invoke(main, ["doctor"], env={"TOKENSIEVE_STREAM_ARGUMENTS": "ture"})
    assert result.exit_code == 2
    assert "ture" in result.output


def test_several_keys():
    assert settings_from("--api-key", "a", "--api-key", "b").api_key == ["a", "b"]
    assert settings_from(TOKENSIEVE_API_KEY="a,b\nc\n").api_key == ["a,b", "c"]


def test_the_variables_that_kubernetes_sets_for_a_service_are_harmless():
    link = "tcp://10.0.0.7:8080"
    variables = {"TOKENSIEVE_PORT": link, "TOKENSIEVE_PORT_8080_TCP": link, "TOKENSIEVE_SERVICE_HOST": "10.0.0.7"}
    assert settings_from(**variables) == Settings()
    services = [f"TOKENSIEVE_{name}" for name in ("", "STORE_", "UPSTREAM_", "ENGINE_", "MODEL_", "API_", "A_")]
    links = {service + end: link for service in services for end in ("PORT", "SERVICE_HOST", "SERVICE_PORT")}
    assert CliRunner().invoke(main, ["formats"], env=links).exit_code == 0


def test_secrets_stay_out_of_the_repr():
    assert "hush" not in repr(Settings(api_key=["hush"], upstream_key="hush", store="redis://:hush@cache"))


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        ("serve --port 70000", {}, "--port"),
        ("serve", {"TOKENSIEVE_PORT": "eighty"}, "TOKENSIEVE_PORT"),
        ("serve", {"TOKENSIEVE_API_KEY": " \n"}, "TOKENSIEVE_API_KEY"),
        ("doctor", {"TOKENSIEVE_APIKEY": "hush"}, "Did you mean TOKENSIEVE_API_KEY?"),
        ("doctor", {"TOKENSIEVE_API_KEYS": "hush"}, "Did you mean TOKENSIEVE_API_KEY?"),
        ("doctor", {"TOKENSIEVE_UPSTREAM_API_KEY": "hush"}, "Did you mean TOKENSIEVE_UPSTREAM_KEY?"),
        ("serve Qwen/Qwen3-0.6B", {}, "--model"),
        ("doctor http://engine:8000", {}, "after --upstream"),
        ("serve --stream-arguments false", {}, "A switch takes no value"),
        ("serve --api-key one hush", {}, "Repeat a flag"),
        ("--upstream http://engine:8000 serve", {}, "Flags go after a command"),
        ("serve --model models/Qwen3-Q8_0.GGUF", {}, "llama.cpp"),
        ("engine --model Qwen3.gguf", {}, "llama.cpp"),
        ("serve --model https://huggingface.co/Qwen/Qwen3-0.6B", {}, "an id such as"),
        ("serve", {"TOKENSIEVE_MODEL": sys.executable}, "the model's folder"),
        ("serve --api-key=", {}, "--api-key"),
        ("serve --upstream localhost:8000", {}, "http://"),
        ("serve --upstream http://engine:port", {}, "--upstream"),
        ("serve --upstream http://user:hush@engine", {}, "--upstream-key"),
        ("serve --upstream http://engine/v1/chat/completions", {}, "leave out /chat/completions"),
        ("serve --format hermez", {}, "hermes"),
        ("serve --mode fast", {}, "'raw'"),
        ("serve --mode chat", {}, "needs --upstream"),
        ("serve --chat-template absent.jinja", {}, "absent.jinja"),
        ("serve --chat-template-kwargs {", {}, "JSON"),
        ("serve --chat-template-kwargs []", {}, "--chat-template-kwargs"),
        ("serve --store mysql://:hush@db", {}, "redis://"),
        ("serve --allow-origin example.com", {}, "https://"),
        ("serve --grace-period nan", {}, "--grace-period"),
        ("serve --upstrem x", {}, "--upstream"),
        ("engine --dtype int3", {}, "--dtype"),
        ("doctor", {}, "--upstream"),
        ("parse", {}, "--format"),
        ("replay absent.json", {}, "absent.json"),
    ],
)
def test_a_bad_setting_is_one_line_that_names_it(arguments, variables, said):
    result = CliRunner().invoke(main, arguments.split(), env=variables)
    assert result.exit_code == 2
    (line,) = result.stderr.splitlines()
    assert said in line
    assert "hush" not in line


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    code = f"import sys, proxy.cli; proxy.cli.main({arguments}, standalone_mode=False); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "Usage:" in words
    assert not {"aiohttp", "transformers", "torch", "httpx", "rich", "parsers.session"} & set(words)


def test_the_settings_reference_is_current():
    assert settings_reference.PAGE.read_text() == settings_reference.page(), "run python -m tests.settings_reference"


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"", "no Jinja"), ("{{ messages }}".encode("utf-16"), "UTF-8"), (b'{"chat_template": "{{ messages }}"}', "JSON")],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, data, said):
    (tmp_path / "template").write_bytes(data)
    result = CliRunner().invoke(main, ["doctor", "--chat-template", str(tmp_path / "template")])
    assert result.exit_code == 2 and said in result.stderr
