"""The files in deploy/, as the tools that read them see them.

`python -m tests.deploy.manifests` writes the plain manifest, which is the chart with its default values.
"""

import json
import subprocess

import pytest
import yaml

from tests.outside import ROOT, program

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
RELEASED = "947ed6a"
"""The commit of the first chart that people installed."""
HEADING = """\
# vLLM with tokensieve in front of it. Set the model and tokensieve's image, then:
#   kubectl apply --filename deploy/sidecar.yaml
# With more than one replica, set TOKENSIEVE_STORE to a redis:// URL or to "off".
"""


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def output(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr
    return result.stdout


def helm_template(values=None, chart=CHART, release="tokensieve"):
    text = values if isinstance(values, str) else json.dumps(values or {})
    return run("helm", "template", release, chart, "--values", "-", input=text)


def rendered(values=None, **options):
    result = helm_template(values, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def released_chart(folder):
    if run("git", "-C", ROOT, "archive", "--output", folder / "chart.tar", RELEASED, "deploy/chart").returncode:
        pytest.skip(f"this clone lacks commit {RELEASED}")
    output("tar", "-xf", "chart.tar", cwd=folder)
    return folder / "deploy/chart"


def plain_manifest():
    lines = rendered().splitlines(keepends=True)
    return HEADING + "".join(line for line in lines[1:] if not line.startswith("# Source:"))


def objects(manifest):
    """The objects in a YAML text, by kind. The patch has no kind."""
    return {item.get("kind", "Deployment"): item for item in yaml.safe_load_all(manifest) if item}


def pod_of(manifest):
    found = objects(manifest)
    if "InferenceService" in found:
        return found["InferenceService"]["spec"]["predictor"]
    return found["Deployment"]["spec"]["template"]["spec"]


def container(pod, *names):
    (found,) = [item for item in pod.get("initContainers", []) + pod["containers"] if item["name"] in names]
    return found


def proxy_of(pod):
    return container(pod, "tokensieve", "transformer-container")


def engine_of(pod):
    return container(pod, "vllm", "kserve-container")


def variables(container):
    return {item["name"]: item["value"] for item in container["env"] if "value" in item}


if __name__ == "__main__":
    (DEPLOY / "sidecar.yaml").write_text(plain_manifest())
