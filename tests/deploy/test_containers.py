"""The containers' own commands, variables and probes, run as local processes. No image is built.

Only addresses change: ports become free ones on loopback, and mount points become temporary folders.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from string import Template

import pytest

from tests.deploy.manifests import DEPLOY, container, output, pod_of, variables
from tests.fakes import HERMES, FakeVllm, Script, build_tokenizer
from tests.outside import ROOT
from tests.proxy.server.bodies import CALL, CHAT, TOOLS, body, content
from tests.serving import CLIENT, Child, free_port

MODEL = "org/model"


def instructions(name):
    lines = (DEPLOY / name).read_text().splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


class Image:
    """deploy/Dockerfile, carried out in a folder."""

    def __init__(self, root):
        self.root, self.variables, self.command = root, {"PATH": os.defpath}, []
        source = root / "src"
        source.mkdir()
        for word, text in instructions("Dockerfile"):
            text = text.replace("/opt/", f"{root}/opt/")
            if word == "COPY" and not text.startswith("--from"):
                *names, target = text.split()
                for name in names:
                    (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
            elif word == "RUN":
                path = f"{Path(sys.executable).parent}:{os.defpath}"
                subprocess.run(text, shell=True, check=True, cwd=source, env={**os.environ, "PATH": path})
            elif word == "ENV":
                self.variables |= (pair.split("=") for pair in shlex.split(Template(text).substitute(self.variables)))
            elif word in ("ENTRYPOINT", "CMD"):
                self.command += json.loads(text)
        shutil.rmtree(source)


class Pod:
    def __init__(self, image, folder):
        self.image, self.folder, self.port = image, folder, free_port()
        repository = folder / "models/hub" / f"models--{MODEL.replace('/', '--')}"
        revision = "0" * 40
        self.engine = FakeVllm(build_tokenizer(repository / "snapshots" / revision, template=HERMES), root=MODEL)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(revision)
        (folder / "tmp").mkdir()

    def local(self, text):
        text = re.sub("^/(models|tmp)(?=/modules$|$)", lambda found: f"{self.folder}{found[0]}", text)
        addresses = {
            "8080": str(self.port),
            "8000": str(self.engine.port),
            "0.0.0.0": "127.0.0.1",
            "vllm:": "127.0.0.1:",
        }
        return re.sub(r"\b8080\b|\b8000\b|0\.0\.0\.0|vllm:", lambda found: addresses[found[0]], text)

    def start(self, command, variables=()):
        given = {"TOKENSIEVE_PORT": "8080", **self.image.variables, **dict(variables)}
        given = {name: self.local(value) for name, value in given.items() if value is not None}
        return Child(map(self.local, command), self.port, given)

    def passes(self, command):
        with self.start(command) as process:
            return process.wait(30) == 0

    @contextmanager
    def serving(self, command, variables):
        """Checks a tool call in raw mode, offline, with nothing written beside the model."""
        before = {path: path.stat().st_mtime_ns for path in (self.folder / "models").rglob("*")}
        with self.start(command, variables) as proxy:
            proxy.wait_for("/readyz")
            self.engine.requests.clear()
            self.engine.script(CALL)
            reply = CLIENT.post(proxy.url + CHAT, json=body(tools=TOOLS)).json()
            assert reply["choices"][0]["finish_reason"] == "tool_calls"
            assert isinstance(self.engine.generations[0].body["prompt"], list)
            assert "/detokenize" not in [seen.path for seen in self.engine.requests], "the shared tokenizer was found"
            yield proxy
        assert {path: path.stat().st_mtime_ns for path in (self.folder / "models").rglob("*")} == before


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return Image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def pod(image, tmp_path):
    pod = Pod(image, tmp_path)
    with pod.engine.in_thread():
        yield pod


def test_the_sidecar_has_no_torch(pod):
    assert pod.passes(["python", "-c", "import proxy.cli"])
    assert not pod.passes(["python", "-c", "import torch"])


def test_the_gpu_image_is_built_and_started_in_the_same_way():
    sidecar, gpu = instructions("Dockerfile"), instructions("Dockerfile.gpu")
    differing = [(word, text) for word, text in sidecar if [word, text] not in gpu]
    assert [word for word, _ in differing] == ["RUN", "ENV"]
    assert ["RUN", differing[0][1].removesuffix(".") + "'.[engine]'"] in gpu
    assert ["ENV", differing[1][1] + " HF_HOME=/models"] in gpu


def test_the_compose_service_serves(pod):
    config = output("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json", env={})
    service = json.loads(config)["services"]["tokensieve"]
    check = service["healthcheck"]["test"][1:]
    assert not pod.passes(check)
    with pod.serving(pod.image.command, service["environment"]):
        assert pod.passes(check)


@pytest.mark.parametrize("file", ["sidecar.yaml", "patch.yaml"])
def test_a_manifests_container_serves_answers_its_probes_and_drains(pod, file):
    spec = container(pod_of((DEPLOY / file).read_text()), "tokensieve")
    (port,) = spec["ports"]
    assert str(port["containerPort"]) == variables(spec)["TOKENSIEVE_PORT"]
    probes = [spec[name]["httpGet"] for name in ("livenessProbe", "readinessProbe")]
    assert {probe["port"] for probe in probes} == {port["name"]}
    with pod.serving(spec["command"], variables(spec)) as proxy:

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


@pytest.mark.parametrize("probe", ["startupProbe", "livenessProbe"])
def test_the_engines_probes_follow_its_health(pod, probe):
    command = container(pod_of((DEPLOY / "sidecar.yaml").read_text()), "vllm")[probe]["exec"]["command"]
    assert pod.passes(command)
    pod.engine.healthy = False
    assert not pod.passes(command)


def test_the_patch_holds_the_engine_until_the_proxy_has_gone(pod):
    spec = pod_of((DEPLOY / "patch.yaml").read_text())
    sidecar = container(spec, "tokensieve")
    with (
        pod.serving(sidecar["command"], variables(sidecar)) as proxy,
        pod.start(container(spec, "vllm")["lifecycle"]["preStop"]["exec"]["command"]) as hook,
    ):
        proxy.send_signal(signal.SIGTERM)
        with pytest.raises(subprocess.TimeoutExpired):
            hook.wait(3)
        assert proxy.wait(15) == hook.wait(5) == 0
