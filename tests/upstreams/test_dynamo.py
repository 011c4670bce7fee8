"""The proxy in front of Dynamo's real front end, whose worker is scripted."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from tests.engine_adapter.connected import CALL, QUESTION, TOOLS
from tests.servers.models import GRANITE
from tests.serving import CLIENT, child, free_port, samples
from tests.upstreams.programs import chat, gist, start

LOOPBACK = dict.fromkeys(
    ["DYN_EVENT_PLANE_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_TCP_RPC_HOST", "DYN_SYSTEM_HOST"], "127.0.0.1"
)


@contextmanager
def front_end(home):
    port = free_port()
    address = ("--http-host", "127.0.0.1", "--http-port", port)
    planes = ("--discovery-backend", "file", "--request-plane", "tcp", "--event-plane", "zmq")
    arguments = ("-m", "dynamo.frontend", *address, *planes)
    with start("dynamo", "python", *arguments, home=home, port=port, DYN_FILE_KV=home / "kv", **LOOPBACK) as process:
        yield process.wait_for("/live")


class Worker:
    def __init__(self, home):
        self.home, self.folder = home, GRANITE.download(weights=False)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def play(self, *texts):
        scripts = [self.tokenizer.encode(f"{text}<|end_of_text|>").ids for text in texts]
        (self.home / "scripts.json").write_text(json.dumps(scripts))
        (self.home / "requests.jsonl").write_text("")

    @property
    def requests(self):
        return [json.loads(line) for line in (self.home / "requests.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    return Worker(tmp_path_factory.mktemp("dynamo"))


@pytest.fixture(scope="module")
def server(worker):
    home, arguments = worker.home, (Path(__file__).with_name("dynamo_worker.py"), worker.folder, "granite", 2048)
    with (
        front_end(home) as process,
        start("dynamo", "python", *arguments, home=home, DYN_FILE_KV=home / "kv", **LOOPBACK) as started,
    ):
        started.wait_until(lambda: CLIENT.get(f"{process.url}/v1/models").json()["data"])
        yield process


@pytest.fixture(scope="module", params=["chat", "raw"])
def proxy(server, worker, request):
    flags = ("--tokenizer", worker.folder) if request.param == "raw" else ()
    with child("serve", "--upstream", server.url, *flags) as process:
        assert f"granite on Dynamo: {request.param} mode" in process.output() and "context 2048" in process.output()
        yield process


@pytest.mark.parametrize(
    ("output", "fields"), [("<think>Hm</think>Hi<|start_of_role|>!", {}), (CALL, {"tools": TOOLS})]
)
def test_the_prompt_and_the_reply_are_the_servers_own(server, worker, proxy, output, fields):
    worker.play(output)
    theirs, ours = (gist(chat(side, model="granite", messages=QUESTION, **fields)) for side in (server, proxy))
    assert ours == theirs and (ours["reasoning_content"] or ours["calls"])
    direct, proxied = worker.requests
    assert proxied["token_ids"] == direct["token_ids"]


def test_a_schema_reaches_the_worker(server, worker, proxy):
    worker.play('{"n": 1}')
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "number", "schema": schema}}
    theirs, ours = (gist(chat(side, model="granite", response_format=wanted)) for side in (server, proxy))
    assert ours == theirs and ours["content"] == '{"n": 1}'
    assert worker.requests[-1]["sampling_options"]["guided_decoding"]["json"]["required"] == ["n"]


def test_any_name_means_the_one_model(worker, proxy):
    worker.play("Hi")
    assert gist(chat(proxy, model="any"))["model"] == "granite"


def test_every_metric_stays(server, proxy):
    assert samples(CLIENT.get(f"{server.url}/metrics").text).keys() < proxy.metrics().keys()


def test_a_front_end_with_no_worker_is_not_ready(tmp_path):
    with front_end(tmp_path) as server, child("serve", "--upstream", server.url, ready="/healthz") as proxy:
        proxy.wait_until(lambda: CLIENT.get(f"{proxy.url}/readyz").json()["status"] == "the engine is not ready", 20)
        assert chat(proxy, model="granite").status_code == 503
