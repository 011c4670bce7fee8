"""Each manifest's proxy runs in the built image, with its own command, variables, mounts and probes.

Only addresses change: ports become free ones on loopback. The engine is a scripted vLLM.
"""

import json
import re
import signal
import subprocess
import sys
from base64 import b64decode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from parsers import FORMATS
from parsers.loading.toml_file import to_toml
from tests.deploy.manifests import DEPLOY, engine_of, objects, output, pod_of, proxy_of, rendered, variables
from tests.fakes import HERMES, FakeVllm, Script, build_tokenizer
from tests.proxy.server.bodies import CALL, CHAT, TOOLS, body, content
from tests.serving import CLIENT, Child, child, free_port

MODEL = "org/model"
ACME = to_toml(FORMATS["hermes"]).replace('name = "hermes"', 'name = "acme"')


class Pod:
    """A manifest's pod, with a scripted vLLM as its engine."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        repository = folder / "models/hub" / f"models--{MODEL.replace('/', '--')}"
        revision = "0" * 40
        self.snapshot = build_tokenizer(repository / "snapshots" / revision, template=HERMES)
        self.engine = FakeVllm(self.snapshot, root=MODEL)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(revision)

    def local(self, text):
        addresses = {
            "8080": str(self.port),
            "8000": str(self.engine.port),
            "0.0.0.0": "127.0.0.1",
            "vllm:": "127.0.0.1:",
        }
        return re.sub(r"\b8080\b|\b8000\b|0\.0\.0\.0|vllm:", lambda found: addresses[found[0]], text)

    def start(self, image, command, variables, **options):
        given = {"TOKENSIEVE_PORT": "8080", **image.variables, **variables}
        given = {name: self.local(value) for name, value in given.items() if value is not None}
        return image.start(map(self.local, command), self.port, given, **options)

    def start_proxy(self, image, manifest):
        spec, found = proxy_of(pod_of(manifest)), objects(manifest)
        volumes = {volume["name"]: volume for volume in pod_of(manifest)["volumes"]}
        read_only, scratch = {}, []
        for mount in spec["volumeMounts"]:
            if mount["name"] == "models":
                read_only[mount["mountPath"]] = self.folder / "models"
            elif secret := volumes[mount["name"]].get("secret"):
                assert secret["secretName"] == found["Secret"]["metadata"]["name"]
                read_only[mount["mountPath"]] = self._unpacked(found["Secret"])
            else:
                scratch.append(mount["mountPath"])
        if "InferenceService" in found:  # KServe adds this mount itself.
            read_only["/mnt/models"], self.engine.root = self.snapshot, engine_of(pod_of(manifest))["command"][2]
        return self.start(image, spec["command"], variables(spec), read_only=read_only, scratch=scratch)

    def _unpacked(self, secret):
        """A folder with the Secret's files as the kubelet lays them out, each behind a link."""
        data = self.folder / "secret/..data"
        data.mkdir(parents=True)
        for name, text in secret["data"].items():
            (data / name).write_text(self.local(b64decode(text).decode()))
            (data.parent / name).symlink_to(f"..data/{name}")
        return data.parent

    def in_the_engines_container(self, action):
        """Run a command of the engine's container. That image is not ours, so our own Python stands in."""
        python, *arguments = action["exec"]["command"]
        assert python == "python3"
        return Child([sys.executable, *map(self.local, arguments)], 0)

    def call_a_tool(self, proxy, **fields):
        self.engine.requests.clear()
        self.engine.script(CALL)
        reply = CLIENT.post(proxy.url + CHAT, json=body(tools=TOOLS, **fields))
        assert reply.json()["choices"][0]["finish_reason"] == "tool_calls"
        assert isinstance(self.engine.generations[-1].body["prompt"], list), "raw mode"

    @contextmanager
    def serving(self, proxy):
        with proxy:
            self.call_a_tool(proxy.wait_for("/readyz"))
            assert "/detokenize" not in [seen.path for seen in self.engine.requests], "the shared tokenizer was found"
            yield proxy


@pytest.fixture
def pod(tmp_path):
    pod = Pod(tmp_path)
    with pod.engine.in_thread():
        yield pod


def test_the_compose_service_serves(pod, image):
    config = output("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json", env={})
    service = json.loads(config)["services"]["tokensieve"]
    check = list(map(pod.local, service["healthcheck"]["test"][1:]))
    assert image.run(*check)[0] != 0
    mounts = {"read_only": {service["volumes"][0]["target"]: pod.folder / "models"}, "scratch": service["tmpfs"]}
    with pod.serving(pod.start(image, image.command, service["environment"], **mounts)):
        assert image.run(*check)[0] == 0


@pytest.mark.parametrize("file", ["sidecar.yaml", "patch.yaml", "recipes/kserve.yaml"])
def test_a_manifests_container_serves_answers_its_probes_and_drains(pod, image, file):
    manifest = (DEPLOY / file).read_text()
    spec = proxy_of(pod_of(manifest))
    (port,) = spec["ports"]
    assert str(port["containerPort"]) == variables(spec)["TOKENSIEVE_PORT"]
    probes = [spec[name]["httpGet"] for name in ("livenessProbe", "readinessProbe")]
    assert {probe["port"] for probe in probes} == {port["name"]}
    with pod.serving(pod.start_proxy(image, manifest)) as proxy:

        def answers():
            return [CLIENT.get(proxy.url + probe["path"]).status_code for probe in probes]

        assert answers() == [200, 200]
        pod.engine.script(Script("Hello! How can I help you today?", pause=0.7))
        with CLIENT.stream("POST", proxy.url + CHAT, json=body(stream=True)) as stream:
            proxy.send_signal(signal.SIGTERM)
            proxy.wait_for_output("Shutting down")
            assert answers() == [200, 503]
            assert content(stream.read().decode()) == "Hello! How can I help you today?"
        assert proxy.wait(15) == 0


def test_a_proxy_alone_serves_without_the_models_files(pod, image):
    pod.engine.root = "/on/another/machine"
    with pod.start_proxy(image, rendered({"upstream": "http://vllm:8000", "proxy": {"drainDelay": 0}})) as proxy:
        pod.call_a_tool(proxy.wait_for("/readyz"))


def test_the_format_file_is_read(pod, image):
    manifest = rendered({"proxy": {"formatFile": ACME, "drainDelay": 0}})
    with pod.serving(pod.start_proxy(image, manifest)) as proxy:
        assert "format acme;" in proxy.output()


@pytest.mark.parametrize("has_engine", [True, False], ids=["beside an engine", "alone"])
def test_workers_serve_the_config_file_and_the_files_that_it_names(pod, image, has_engine):
    lines = ["\ufeffport = 1", "[models.coder]", 'model = "fake-model"', 'aliases = ["haiku"]', 'format = "acme.toml"']
    if not has_engine:
        lines.append('upstream = "http://vllm:8000"')
        pod.engine.root = "/on/another/machine"
    proxy = {
        "configFile": "\r\n".join(lines),
        "files": {"acme.toml": ACME},
        "settings": {"workers": 2},
        "drainDelay": 0,
    }
    manifest = rendered({"store": "off", "engine": {"enabled": has_engine}, "proxy": proxy})
    with pod.start_proxy(image, manifest) as proxy:
        pod.call_a_tool(proxy.wait_for_output("Serving on").wait_for("/readyz"), model="haiku")
        assert "format acme;" in proxy.output()
        assert "tokensieve_requests_total{" in CLIENT.get(f"{proxy.url}/metrics").text
        proxy.send_signal(signal.SIGTERM)
        assert proxy.wait(15) == 0


def test_variables_turn_tracing_on(pod, image):
    received = []

    class Collector(BaseHTTPRequestHandler):
        """An OTLP receiver, for the proxy's traces."""

        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.timeout = 30
        given = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_BSP_SCHEDULE_DELAY": "1000",
        }
        env = [{"name": name, "value": value} for name, value in given.items()]
        with pod.serving(pod.start_proxy(image, rendered({"proxy": {"env": env, "drainDelay": 0}}))):
            collector.handle_request()
    ((path, spans),) = received
    assert path == "/v1/traces"
    assert b"gen_ai." in spans


def test_with_ipv6_it_answers_in_both_families(pod, image):
    if image.run("grep", "--quiet", "^0*1 ", "/proc/net/if_inet6")[0]:
        pytest.skip("this machine has no IPv6 loopback")
    manifest = rendered({"service": {"ipFamilies": ["IPv6"]}, "proxy": {"drainDelay": 0}})
    with pod.serving(pod.start_proxy(image, manifest)):
        assert CLIENT.get(f"http://[::1]:{pod.port}/readyz").is_success


@pytest.mark.parametrize("probe", ["startupProbe", "livenessProbe"])
def test_the_engines_probes_follow_its_health(pod, probe):
    """This vLLM has no /health_generate, like those before 0.36."""
    action = engine_of(pod_of((DEPLOY / "sidecar.yaml").read_text()))[probe]
    for pod.engine.healthy in (True, False):
        with pod.in_the_engines_container(action) as check:
            assert (check.wait(10) == 0) == pod.engine.healthy


@contextmanager
def proxy_and_hook(pod, file, drain_delay):
    with child("serve", "--upstream", pod.engine.url, "--drain-delay", drain_delay, HF_HUB_OFFLINE="1") as proxy:
        pod.port = int(proxy.url.rpartition(":")[2])
        action = engine_of(pod_of((DEPLOY / file).read_text()))["lifecycle"]["preStop"]
        with pod.in_the_engines_container(action) as hook:
            yield proxy, hook


@pytest.mark.parametrize("file", ["patch.yaml", "recipes/kserve.yaml"])
def test_the_hook_holds_the_engine_until_the_proxys_last_stream_has_ended(pod, file):
    pod.engine.script(Script("Hello! How can I help you today?", pause=1))
    with (
        proxy_and_hook(pod, file, drain_delay=1) as (proxy, hook),
        CLIENT.stream("POST", proxy.url + CHAT, json=body(stream=True)),
    ):
        proxy.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            hook.wait(5)
        assert proxy.wait(60) == hook.wait(5) == 0


def test_the_patchs_hook_does_not_hold_an_engine_that_failed_its_probe(pod):
    with proxy_and_hook(pod, "patch.yaml", drain_delay=0) as (proxy, hook):
        pod.engine.healthy = False
        assert hook.wait(10) == 0
        assert proxy.poll() is None
