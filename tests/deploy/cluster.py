"""A real Kubernetes control plane on loopback. There is no kubelet, so no pod runs."""

import json
import secrets
from contextlib import ExitStack
from itertools import count

from tests.deploy.manifests import CHART, output, run
from tests.outside import program
from tests.serving import Child, free_port

NAMESPACES = (f"test-{number}" for number in count())


class Cluster(ExitStack):
    """etcd and a kube-apiserver, and on request the controllers and the scheduler."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.config = folder, folder / "kubeconfig"

    def __enter__(self):
        folder, token, port, key = self.folder, secrets.token_hex(), free_port(), self.folder / "accounts.key"
        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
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
            "service-cluster-ip-range": "10.96.0.0/24,fd00:96::/112",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        }
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
        entries = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
        sections = {f"{kind}s": [{"name": "test", kind: entry}] for kind, entry in entries.items()}
        self.config.write_text(
            json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **sections})
        )
        self.config.chmod(0o600)
        ready = ("kubectl", "--kubeconfig", self.config, "get", "--raw", "/readyz")
        try:
            self._start("etcd", etcd)
            self._start("kube-apiserver", apiserver).wait_until(lambda: run(*ready).returncode == 0)
        except BaseException:
            self.close()
            raise
        return self

    def start_controllers(self):
        """Deployments then make pods, and the scheduler places them."""
        common = {"kubeconfig": self.config, "leader-elect": "false", "secure-port": 0}
        self._start("kube-controller-manager", common | {"controllers": "deployment,replicaset,disruption"})
        self._start("kube-scheduler", common)

    def _start(self, name, flags):
        return self.enter_context(Child([program(name), *(f"--{flag}={value}" for flag, value in flags.items())], 0))


class Namespace:
    """A namespace that enforces the restricted pod security level."""

    def __init__(self, cluster):
        self.name = next(NAMESPACES)
        self.flags = ["--kubeconfig", cluster.config, "--namespace", self.name]
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")
        self.kubectl("create", "serviceaccount", "default")

    def kubectl(self, *arguments, input=None):
        return output("kubectl", *self.flags, "--cache-dir=", "--warnings-as-errors", *arguments, input=input)

    def helm(self, verb, values, *flags, chart=CHART):
        """Run a Helm command on the release called llm."""
        output("helm", verb, "llm", chart, *self.flags, *flags, "--values", "-", input=json.dumps(values))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output", "json"))

    def create(self, resource):
        return json.loads(self.kubectl("create", "--filename", "-", "--output", "json", input=json.dumps(resource)))

    def admit(self, name, template):
        metadata = {**template.get("metadata", {}), "name": name}
        return self.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})

    def admit_pod_of(self, deployment):
        """The level is enforced on pods, so this creates one as the controller would."""
        return self.admit(deployment, self.get("deployment", deployment)["spec"]["template"])


def engine_deployment(**fields):
    """Someone's own Deployment of vLLM, called llm, for the patch. `fields` go into its container."""
    engine = {
        "name": "vllm",
        "image": "vllm/vllm-openai",
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        **fields,
    }
    template = {
        "metadata": {"labels": {"app": "llm"}},
        "spec": {"containers": [engine], "volumes": [{"name": "models", "emptyDir": {}}]},
    }
    spec = {"selector": {"matchLabels": {"app": "llm"}}, "template": template}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "llm"}, "spec": spec}
