"""A real API server judges the chart and the manifests. There is no kubelet, so no pod runs."""

import json
import secrets
from itertools import count

import pytest

from tests.deploy.manifests import DEPLOY, container, output, run
from tests.outside import program
from tests.serving import Child, free_port

EVERYTHING = {
    "replicas": 3,
    "modelClaim": "models",
    "proxy": {"secret": "keys", "secretHasStore": True, "settings": {"format": "hermes", "max-requests": 512}},
    "engine": {"secret": "hub", "args": ["--max-model-len", 8192]},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"gpu": "true"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
}
CONFINED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
NAMESPACES = (f"test-{number}" for number in count())


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, config = free_port(), folder / "accounts.key", folder / "kubeconfig"
    output("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
    }
    apiserver = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
    sections = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
    config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **sections}))

    def start(name, flags):
        return Child([program(name), *(f"--{flag}={value}" for flag, value in flags.items())], port)

    with start("etcd", etcd), start("kube-apiserver", apiserver) as server:
        server.wait_until(lambda: run("kubectl", "--kubeconfig", config, "get", "--raw", "/readyz").returncode == 0)
        yield config


class Namespace:
    """It enforces the restricted pod security level."""

    def __init__(self, kubeconfig):
        name = next(NAMESPACES)
        self.flags = ["--kubeconfig", kubeconfig, "--namespace", name]
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "default")

    def kubectl(self, *arguments, input=None):
        return output("kubectl", *self.flags, "--cache-dir=", "--warnings-as-errors", *arguments, input=input)

    def create(self, resource):
        return json.loads(self.kubectl("create", "--filename", "-", "--output", "json", input=json.dumps(resource)))

    def admit_pod_of(self, deployment):
        """The level is enforced on pods, so this creates one as the controller would."""
        template = json.loads(self.kubectl("get", "deployment", deployment, "--output", "json"))["spec"]["template"]
        metadata = {**template["metadata"], "name": deployment}
        return self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})["spec"]


@pytest.fixture
def namespace(kubeconfig):
    return Namespace(kubeconfig)


def test_the_level_is_really_enforced(namespace):
    spec = {"containers": [{"name": "root", "image": "any"}]}
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        namespace.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "root"}, "spec": spec})


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_installs(namespace, values):
    output("helm", "install", "llm", DEPLOY / "chart", *namespace.flags, "--values", "-", input=json.dumps(values))
    pod = namespace.admit_pod_of("llm")
    assert container(pod, "vllm")["restartPolicy"] == "Always"
    assert pod.get("nodeSelector") == values.get("nodeSelector")


def test_the_plain_manifest_applies(namespace):
    namespace.kubectl("apply", "--filename", DEPLOY / "sidecar.yaml")
    assert container(namespace.admit_pod_of("tokensieve"), "tokensieve")["securityContext"]["readOnlyRootFilesystem"]


def test_the_patch_adds_the_sidecar_and_keeps_the_engine(namespace):
    mount = {"name": "models", "mountPath": "/models"}
    engine = {"name": "vllm", "image": "vllm/vllm-openai", "securityContext": CONFINED, "volumeMounts": [mount]}
    template = {
        "metadata": {"labels": {"app": "llm"}},
        "spec": {"containers": [engine], "volumes": [{"name": "models", "emptyDir": {}}]},
    }
    spec = {"selector": {"matchLabels": {"app": "llm"}}, "template": template}
    namespace.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}, "spec": spec})
    namespace.kubectl("patch", "deployment", "llm", "--patch-file", DEPLOY / "patch.yaml")
    pod = namespace.admit_pod_of("llm")
    assert container(pod, "vllm")["image"] == "vllm/vllm-openai"
    assert "preStop" in container(pod, "vllm")["lifecycle"]
    assert {**mount, "readOnly": True} in container(pod, "tokensieve")["volumeMounts"]
