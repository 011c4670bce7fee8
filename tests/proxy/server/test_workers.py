"""`--workers`, with the real command."""

import os
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.fakes import FakeVllm, Script
from tests.outside import SMALL_MODEL
from tests.proxy.server.bodies import CHAT, RESPONSES, body, content, events
from tests.serving import CLIENT, TOKENSIEVE, child, environment, samples
from tests.valkey import valkey

WORDS = "Hello! How can I help you today? " * 4
FRESH = {"Connection": "close"}
ANSWERED = f"tokensieve_requests_total{{route={CHAT}}}{{status=200}}"

IN_PROGRESS = "tokensieve_requests_in_progress"


@pytest.fixture
def upstream(folder):
    """A vLLM that names a model folder which does not exist, so that no worker spends time loading a tokenizer."""
    with FakeVllm(folder, root=str(folder / "absent")).in_thread() as fake:
        yield fake


def two_workers(upstream, *flags):
    return child("serve", "--upstream", upstream.url, "--workers", 2, *(flags or ("--store", "off")))


def workers_of(process):
    process.wait_for_output("Serving on")
    return [pid for pid in process.children() if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()]


def by_each(process):
    """Stops all workers but one in turn, so that it is known which one answers."""
    workers = workers_of(process)
    for worker in workers:
        others = set(workers) - {worker}
        for other in others:
            os.kill(other, signal.SIGSTOP)
            process.wait_until(lambda: "stopped" in Path(f"/proc/{other}/status").read_text())  # noqa: B023
        try:
            yield worker
        finally:
            for other in others:
                os.kill(other, signal.SIGCONT)


def new_client():
    """Its new connection goes to whichever worker is running. `verify=False` saves loading the certificates."""
    return httpx.Client(trust_env=False, verify=False)


def post(process, path=CHAT, **fields):
    with new_client() as client:
        return client.post(process.url + path, json=body(path, **fields), timeout=60)


def until_in_progress(process, count):
    """A worker releases a request just after its reply is sent, so it must not be stopped too soon."""
    with new_client() as client:
        process.wait_until(lambda: samples(client.get(f"{process.url}/metrics").text)[IN_PROGRESS] == count)


def test_the_memory_store_is_refused_with_the_remedy():
    command = [TOKENSIEVE, "serve", "--upstream", "http://127.0.0.1:1", "--workers", "2"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "--store redis://" in line and "--store off" in line


def test_a_failure_at_start_up_is_told_once(upstream, tmp_path):
    flags = ["--upstream", upstream.url, "--workers", "2", "--store", "off", "--port", "0", "--tokenizer", tmp_path]
    result = subprocess.run(
        [TOKENSIEVE, "serve", *flags], env=environment(), capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert result.stderr.count("Cannot load a tokenizer") == 1


def test_limits_and_metrics_are_for_all_workers_and_outlive_one(upstream):
    with two_workers(upstream, "--store", "off", "--max-requests", 2) as process, ExitStack() as streams:
        for _ in by_each(process):
            assert post(process).is_success
            until_in_progress(process, 0)
        upstream.script(Script("Hello", fault="stall"))
        for _ in by_each(process):
            client = streams.enter_context(new_client())
            assert streams.enter_context(client.stream("POST", process.url + CHAT, json=body(stream=True))).is_success
        for _ in by_each(process):
            assert post(process).json()["error"]["code"] == "overloaded"
        metrics = process.metrics()
        assert (metrics[ANSWERED], metrics[IN_PROGRESS]) == (2, 2)
        assert all(metrics[f"tokensieve_process_cpu_seconds_total{{worker={index}}}"] for index in (0, 1))

        killed = workers_of(process)[0]
        os.kill(killed, signal.SIGKILL)
        process.wait_until(lambda: killed not in (workers := workers_of(process)) and len(workers) == 2)
        assert process.metrics()[IN_PROGRESS] == 1
        upstream.script("Hello")
        for _ in by_each(process):
            assert post(process).is_success
            until_in_progress(process, 1)
        assert process.metrics()[ANSWERED] == 4


def test_a_stored_response_continues_on_another_worker(upstream):
    with valkey() as store, two_workers(upstream, "--store", store) as process:
        previous = None
        for _ in by_each(process):
            previous = post(process, RESPONSES, previous_response_id=previous).json()["id"]
    assert upstream.generations[-1].prompt.count("Hi") == 2


@pytest.mark.parametrize("to_every_process", [False, True])
def test_sigterm_lets_every_stream_finish(upstream, to_every_process):
    upstream.script(Script(WORDS, pause=0.015))
    with two_workers(upstream) as process, ExitStack() as stack:
        clients = (stack.enter_context(new_client()) for _ in by_each(process))
        streams = [
            stack.enter_context(each.stream("POST", process.url + CHAT, json=body(stream=True))) for each in clients
        ]
        for pid in [process.pid, *(workers_of(process) if to_every_process else ())]:
            os.kill(pid, signal.SIGTERM)
        assert [content(stream.read().decode()).strip() for stream in streams] == [WORDS.strip()] * 2
        assert process.wait(20) == 0
    assert len(process.log()) == len(process.output().splitlines()), "every line is JSON"


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGKILL])
def test_a_second_signal_or_a_killed_parent_stops_the_workers_at_once(upstream, second):
    upstream.script(Script("Hello", fault="stall"))
    with two_workers(upstream, "--store", "off", "--grace-period", 600) as process:
        workers = workers_of(process)
        with CLIENT.stream("POST", process.url + CHAT, json=body(stream=True), headers=FRESH, timeout=30) as stream:
            process.send_signal(signal.SIGINT)
            process.wait_for_output("Shutting down")
            process.send_signal(second)
            assert events(stream.read().decode())[-1]["error"]["code"] == "shutting_down"
        process.wait(20)
        if second == signal.SIGINT:
            assert not any(Path(f"/proc/{pid}").exists() for pid in workers)


def test_the_workers_share_one_bundled_engine():
    with child("serve", "--model", SMALL_MODEL, "--workers", 2, "--store", "off") as process:
        for _ in by_each(process):
            assert post(process, max_tokens=2).json()["usage"]["completion_tokens"] == 2
        assert process.metrics()["tokensieve_engine_generated_tokens_total"] == 4
        engines = [pid for pid in process.children() if "engine_adapter" in Path(f"/proc/{pid}/cmdline").read_text()]
    assert len(engines) == 1
    assert not Path(f"/proc/{engines[0]}").exists()
