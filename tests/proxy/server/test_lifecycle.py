"""Start-up errors and shutdown, with the real command in a process of its own."""

import signal
import socket
import subprocess

import pytest

from tests.fakes import FakeVllm, Script
from tests.outside import ROOT
from tests.proxy.server.bodies import CHAT, body, content, events
from tests.serving import CLIENT, TOKENSIEVE, child, environment, free_port, without_torch

WORDS = "Hello! How can I help you today? " * 4


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    return without_torch(tmp_path_factory.mktemp("sidecar"))


@pytest.fixture
def upstream(folder):
    with FakeVllm(folder).in_thread() as fake:
        yield fake


def failure(*command):
    """The one line with which a command fails."""
    result = subprocess.run(list(map(str, command)), env=environment(), capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_sigterm_fails_readiness_and_lets_a_stream_finish(sidecar, upstream):
    upstream.script(Script(WORDS, pause=0.06), "Hello")
    with child("serve", "--drain-delay", 1, command=sidecar, TOKENSIEVE_UPSTREAM=upstream.url) as process:
        with CLIENT.stream("POST", process.url + CHAT, json=body(stream=True)) as stream:
            process.send_signal(signal.SIGTERM)
            process.wait_for_output("Shutting down")
            assert CLIENT.get(f"{process.url}/readyz").status_code == 503
            while (late := CLIENT.post(process.url + CHAT, json=body())).is_success:
                pass
            assert late.json()["error"]["code"] == "shutting_down"
            assert len(upstream.generations) > 1, "requests are served during the drain delay"
            assert CLIENT.get(f"{process.url}/healthz").status_code == 200
            assert content(stream.read().decode()).strip() == WORDS.strip()
        assert process.wait(10) == 0
    assert len(process.log()) == len(process.output().splitlines()), "every line is JSON"


def test_a_second_signal_stops_at_once(sidecar, upstream):
    upstream.script(Script("Hello", fault="stall"))
    with child("serve", "--upstream", upstream.url, "--grace-period", 600, command=sidecar) as process:
        with CLIENT.stream("POST", process.url + CHAT, json=body(stream=True)) as stream:
            process.send_signal(signal.SIGINT)
            process.wait_for_output("Shutting down")
            process.send_signal(signal.SIGINT)
            assert events(stream.read().decode())[-1]["error"]["code"] == "shutting_down"
        assert process.wait(10) == 0


def test_a_busy_port_is_found_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}: Address already in use" in failure(
            TOKENSIEVE, "serve", "--port", port, "--model", tmp_path / "absent"
        )


def test_a_wrong_model_is_named(tmp_path):
    assert "absent" in failure(TOKENSIEVE, "serve", "--port", 0, "--model", tmp_path / "absent")


@pytest.mark.parametrize("command", ["serve", "engine"])
def test_without_the_extra_the_command_that_installs_it_is_named(sidecar, command):
    assert f"{sidecar[0]} -m pip install --editable '{ROOT}[engine]'" in failure(*sidecar, command)


def test_a_wrong_tokenizer_template_or_folder_fails_at_start_with_the_upstream_down(sidecar, tmp_path):
    serve = [*sidecar, "serve", "--port", 0, "--upstream", f"http://127.0.0.1:{free_port()}"]
    broken = tmp_path / "broken.jinja"
    broken.write_text("{{ for }")
    assert "absent" in failure(*serve, "--tokenizer", tmp_path / "absent")
    assert "template" in failure(*serve, "--chat-template", broken)
    assert "--capture" in failure(*serve, "--capture", broken / "below-a-file")
