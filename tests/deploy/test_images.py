"""What the Dockerfiles build. GPU_IMAGE=1 adds the image with the bundled engine, which downloads 3 GB."""

import os
import re
import signal
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.deploy.images import built
from tests.deploy.manifests import DEPLOY
from tests.outside import ROOT, SMALL_MODEL
from tests.proxy.server.bodies import CHAT, TOOLS, body
from tests.servers.launch import launch
from tests.servers.models import GRANITE
from tests.serving import CLIENT, free_port


def instructions(name):
    lines = (DEPLOY / name).read_text().splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


@pytest.fixture(scope="module")
def gpu_image(tmp_path_factory):
    if not os.environ.get("GPU_IMAGE"):
        pytest.skip("set GPU_IMAGE=1 to build it")
    with built("Dockerfile.gpu", tmp_path_factory.mktemp("gpu-image")) as image:
        yield image


def serve(image, model_folder, user=None, **variables):
    """The image's own command. A Hugging Face snapshot links to files two folders up."""
    port, cache = free_port(), Path(model_folder).parent.parent
    variables |= {"TOKENSIEVE_HOST": "127.0.0.1", "TOKENSIEVE_PORT": str(port), "HF_HUB_OFFLINE": "1"}
    read_only = {f"/models/hub/{cache.name}": cache}
    return image.start(image.command, port, variables | {"HF_HOME": "/models"}, read_only, ["/tmp"], user)


def check_a_call_and_a_stop(proxy, user):
    proxy.wait_for("/readyz")
    status = Path(f"/proc/{proxy.children()[0]}/status").read_text()
    assert re.search(rf"^Uid:(\t{user}){{4}}$", status, re.MULTILINE)
    assert re.search(r"^CapBnd:\t0+$", status, re.MULTILINE)
    assert re.search(r"^NSpid:.*\t1$", status, re.MULTILINE)
    request = body(tools=TOOLS, tool_choice="required", max_tokens=80, temperature=0)
    (call, *_) = CLIENT.post(proxy.url + CHAT, json=request, timeout=300).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] in [tool["function"]["name"] for tool in TOOLS]
    proxy.send_signal(signal.SIGTERM)
    assert proxy.wait(30) == 0
    assert [line for line in proxy.log() if line["level"] == "error"] == []
    assert "Read-only" not in proxy.output()


def test_only_the_scratch_folder_is_writable(image):
    assert "Read-only file system" in image.run("touch", "/var/tmp/file", scratch=["/tmp"])[1]
    assert image.run("touch", "/tmp/file", scratch=["/tmp"]) == (0, "")


def test_the_sidecar_holds_neither_torch_nor_the_source(image):
    assert "No module named 'torch'" in image.run("python", "-c", "import torch")[1]
    assert image.run("python", "-c", "import proxy; print(proxy.__file__)")[1].startswith("/opt/tokensieve/")
    assert not Path(image.root, "src").exists()
    assert (image.variables["TOKENSIEVE_HOST"], list(image.config["ExposedPorts"])) == ("0.0.0.0", ["8080/tcp"])


def test_the_sidecar_serves_a_real_model_on_vllm_as_its_own_user_or_any_other(image):
    with launch("vllm", GRANITE) as server:
        # Offline, vLLM reports the model's path on this machine, which the container lacks.
        variables = {"TOKENSIEVE_UPSTREAM": server.url, "TOKENSIEVE_TOKENIZER": GRANITE.source}
        for user, uid in [(None, 2000), ("1000650000:0", 1000650000)]:
            with serve(image, server.folder, user, **variables) as proxy:
                check_a_call_and_a_stop(proxy, uid)
                assert "Long prompts are rendered here" in proxy.output(), "the mounted tokenizer was read"
        assert "POST /v1/completions" in server.output(), "raw mode"


def test_the_gpu_image_serves_a_real_model_on_the_cpu(gpu_image):
    folder = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with serve(gpu_image, folder, TOKENSIEVE_MODEL=SMALL_MODEL) as proxy:
        check_a_call_and_a_stop(proxy, 2000)


def test_the_gpu_image_can_compile_an_extension_as_triton_does(gpu_image):
    include = "$(python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))')"
    script = f"echo '#include <Python.h>' | gcc -x c -shared -fPIC -I {include} -o /tmp/launcher.so -"
    assert gpu_image.run("sh", "-c", script, scratch=["/tmp"]) == (0, "")


def test_the_gpu_image_has_the_kernels_for_hybrids(gpu_image):
    status, output = gpu_image.run("python", "-c", "import fla.ops.gated_delta_rule", scratch=["/tmp"])
    assert status == 0, output


def test_the_gpu_image_is_the_sidecar_with_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    sidecar, gpu = instructions("Dockerfile"), instructions("Dockerfile.gpu")
    (_, install), (_, variables) = [(word, text) for word, text in sidecar if [word, text] not in gpu]
    command, _, wanted = install.rpartition(" ")
    assert set(re.findall(r"\w+", wanted)) == extras - {"cuda", "engine"}
    assert ["RUN", f"{command} '.[{','.join(sorted(extras))}]'"] in gpu
    assert ["ENV", variables + " HF_HOME=/models"] in gpu
