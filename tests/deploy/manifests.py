"""The files in deploy/, as the tools that read them see them.

`python -m tests.deploy.manifests` writes the plain manifest, which is the chart with its default values.
"""

import json
import subprocess

import yaml

from tests.outside import ROOT, program

DEPLOY = ROOT / "deploy"
HEADING = """\
# vLLM with tokensieve in front of it. Set the model and tokensieve's image, then:
#   kubectl apply --filename deploy/sidecar.yaml
# With more than one replica, set TOKENSIEVE_STORE to a redis:// URL or to "off".
"""


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def output(name, *arguments, **options):
    result = run(name, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def helm_template(values=None):
    text = values if isinstance(values, str) else json.dumps(values or {})
    return run("helm", "template", "tokensieve", DEPLOY / "chart", "--values", "-", input=text)


def plain_manifest():
    lines = helm_template().stdout.splitlines(keepends=True)
    return HEADING + "".join(line for line in lines[1:] if not line.startswith("# Source:"))


def pod_of(manifest):
    (deployment,) = [item for item in yaml.safe_load_all(manifest) if item.get("kind", "Deployment") == "Deployment"]
    return deployment["spec"]["template"]["spec"]


def container(pod, name):
    (found,) = [item for item in pod.get("initContainers", []) + pod["containers"] if item["name"] == name]
    return found


def variables(container):
    return {item["name"]: item["value"] for item in container["env"] if "value" in item}


if __name__ == "__main__":
    (DEPLOY / "sidecar.yaml").write_text(plain_manifest())
