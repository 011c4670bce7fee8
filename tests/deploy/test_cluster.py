"""A real API server judges the chart, the manifests and their pods."""

import json
from base64 import b64decode

import pytest
import yaml

from tests.deploy.cluster import Namespace, engine_deployment
from tests.deploy.manifests import CHART, DEPLOY, engine_of, pod_of, proxy_of, released_chart, variables

FIRST_VALUES = {
    "model": "/models/ours",
    "replicas": 3,
    "modelClaim": "models",
    "proxy": {"secret": "keys", "secretHasStore": True, "settings": {"format": "hermes", "max-requests": 512}},
    "engine": {"secret": "hub", "args": ["--max-model-len", 8192], "startSeconds": 3600},
    "service": {"type": "NodePort", "port": 80},
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"gpu": "true"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "podAnnotations": {"team": "search"},
}
"""What the first chart took."""
ZONE = {"key": "zone", "operator": "In", "values": ["a"]}
POD_VALUES = {
    "affinity": {
        "nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [ZONE]}]}
        }
    },
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
    "schedulerName": "gang",
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
    ],
}
CONFIG = '[models.coder]\nupstream = "http://127.0.0.1:8000"\n'


def container_values(name):
    return {
        "imagePullPolicy": "Always",
        "env": [
            {"name": "HF_HOME", "value": f"/data/{name}"},
            {"name": "POD", "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}}},
        ],
        "envFrom": [{"configMapRef": {"name": name}}],
        "volumeMounts": [
            {"name": "data", "mountPath": "/data"},
            {"name": "data", "mountPath": "/tmp", "subPath": name},
        ],
    }


EVERYTHING = {
    **FIRST_VALUES,
    **POD_VALUES,
    "proxy": FIRST_VALUES["proxy"] | container_values("proxy") | {"port": 8000, "configFile": CONFIG},
    "engine": FIRST_VALUES["engine"] | container_values("engine") | {"hungSeconds": 45},
    "service": {"port": 80, "annotations": {"internal": True}, "ipFamilyPolicy": "RequireDualStack"},
    "serviceAccount": {"create": True, "annotations": {"role": "reader"}, "automountToken": True},
    "podDisruptionBudget": {"enabled": True, "minAvailable": "50%"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}, "endpoint": {"interval": "15s"}},
    "strategy": {"type": "Recreate"},
    "labels": {"cost-centre": 1234567},
    "annotations": {"owner": "search"},
    "podLabels": {"tier": "gpu"},
    "podSecurityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    "volumes": [{"name": "data", "emptyDir": {}}, {"name": "engine-shm", "emptyDir": {"sizeLimit": "8Gi"}}],
}


@pytest.fixture(scope="module", autouse=True)
def _what_an_administrator_installs(cluster):
    """The ServiceMonitor's definition is a stand-in for the operator's, and takes any field."""
    admin = Namespace(cluster)
    admin.kubectl("create", "priorityclass", "serving", "--value=1000")
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    admin.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **runtime})
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    name = "servicemonitors.monitoring.coreos.com"
    definition = {"metadata": {"name": name}, "spec": spec}
    admin.create({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", **definition})
    admin.kubectl("wait", "--for=condition=Established", f"crd/{name}")


@pytest.fixture(scope="module")
def everything(cluster):
    """What the server has stored, by kind."""
    namespace = Namespace(cluster)
    namespace.helm("install", EVERYTHING)
    namespace.admit_pod_of("llm")
    kinds = "deployment,pod,service,serviceaccount,secret,poddisruptionbudget,servicemonitor"
    items = namespace.get(kinds, "--selector", "app.kubernetes.io/instance=llm")["items"]
    assert len(items) == len(kinds.split(","))
    return {item["kind"]: item for item in items}


def test_the_level_is_really_enforced(namespace):
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        namespace.admit("root", {"spec": {"containers": [{"name": "root", "image": "any"}]}})


def test_no_value_goes_untried():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    assert defaults.keys() - EVERYTHING.keys() == {"store", "upstream"}


def test_the_defaults_install(namespace):
    namespace.helm("install", {})
    assert engine_of(namespace.admit_pod_of("llm")["spec"])["restartPolicy"] == "Always"


def test_the_pod_takes_its_values(everything):
    pod = everything["Pod"]["spec"]
    assert {name: pod[name] for name in POD_VALUES} == POD_VALUES
    assert (pod["nodeSelector"], pod["priority"]) == (FIRST_VALUES["nodeSelector"], 1000)
    assert pod["securityContext"] == EVERYTHING["podSecurityContext"]
    assert pod["serviceAccountName"] == everything["ServiceAccount"]["metadata"]["name"]
    assert pod["automountServiceAccountToken"]
    assert all(volume in pod["volumes"] for volume in EVERYTHING["volumes"])
    assert everything["Deployment"]["spec"]["strategy"] == {"type": "Recreate"}


@pytest.mark.parametrize(("name", "find"), [("proxy", proxy_of), ("engine", engine_of)])
def test_a_container_takes_its_values_in_place_of_the_charts(everything, name, find):
    found, given = find(everything["Pod"]["spec"]), EVERYTHING[name]
    assert found["imagePullPolicy"] == "Always"
    assert [item for item in found["env"] if item["name"] in ("HF_HOME", "POD")] == given["env"]
    assert found["envFrom"] == [{"secretRef": {"name": given["secret"]}}, *given["envFrom"]]
    assert [item for item in found["volumeMounts"] if item["mountPath"] in ("/data", "/tmp")] == given["volumeMounts"]


def test_labels_and_annotations_reach_their_objects(everything):
    metadata = {kind: item["metadata"] for kind, item in everything.items()}
    assert {item["labels"]["cost-centre"] for item in metadata.values()} == {"1234567"}
    assert [kind for kind, item in metadata.items() if "tier" in item["labels"]] == ["Pod"]
    assert [kind for kind, item in metadata.items() if "release" in item["labels"]] == ["ServiceMonitor"]
    for kind, name, value in [
        ("Deployment", "owner", "search"),
        ("Pod", "team", "search"),
        ("Service", "internal", "true"),
        ("ServiceAccount", "role", "reader"),
    ]:
        assert metadata[kind]["annotations"][name] == value


def test_the_monitor_and_the_service_lead_to_the_proxy(everything):
    monitor, service, pod = everything["ServiceMonitor"]["spec"], everything["Service"], everything["Pod"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    (port,), (listening,) = service["spec"]["ports"], proxy_of(pod["spec"])["ports"]
    assert monitor["endpoints"] == [{"port": port["name"], "path": "/metrics", "interval": "15s"}]
    assert port["targetPort"] == listening["name"]
    assert pod["metadata"]["annotations"]["prometheus.io/port"] == str(listening["containerPort"]) == "8000"


def test_the_config_file_is_stored_as_a_secret(everything):
    assert b64decode(everything["Secret"]["data"]["config.toml"]).decode() == CONFIG


def test_a_slow_start_is_within_the_deadline_and_a_hang_is_cut_short(everything):
    deployment, engine = everything["Deployment"]["spec"], engine_of(everything["Pod"]["spec"])
    start, alive = engine["startupProbe"], engine["livenessProbe"]
    assert deployment["progressDeadlineSeconds"] > start["periodSeconds"] * start["failureThreshold"] == 3600
    assert alive["periodSeconds"] * alive["failureThreshold"] + alive["terminationGracePeriodSeconds"] == 60


@pytest.mark.parametrize(
    ("service", "families", "host"),
    [
        ({}, ["IPv4"], "0.0.0.0"),
        ({"ipFamilies": ["IPv6"]}, ["IPv6"], "::"),
        ({"ipFamilyPolicy": "PreferDualStack"}, ["IPv4", "IPv6"], "::"),
    ],
)
def test_the_proxy_listens_on_the_services_families(namespace, service, families, host):
    namespace.helm("install", {"service": service})
    assert namespace.get("service", "llm")["spec"]["ipFamilies"] == families
    assert variables(proxy_of(namespace.admit_pod_of("llm")["spec"]))["TOKENSIEVE_HOST"] == host


@pytest.mark.parametrize(
    "values",
    [{"upstream": "http://vllm:8000"}, {"engine": {"enabled": False}, "proxy": {"configFile": CONFIG}}],
    ids=["upstream", "config"],
)
def test_the_proxy_stands_alone(namespace, values):
    namespace.kubectl("create", "serviceaccount", "theirs")
    namespace.helm("install", values | {"serviceAccount": {"name": "theirs"}})
    pod = namespace.admit_pod_of("llm")["spec"]
    assert "initContainers" not in pod
    assert "nvidia" not in json.dumps(pod)
    assert variables(proxy_of(pod)).get("TOKENSIEVE_UPSTREAM") == values.get("upstream")
    assert pod["serviceAccountName"] == "theirs"


@pytest.mark.parametrize("reuse", [False, True], ids=["same file", "--reuse-values"])
def test_a_release_of_the_first_chart_upgrades(namespace, tmp_path, reuse):
    namespace.helm("install", FIRST_VALUES, chart=released_chart(tmp_path))
    before = namespace.get("deployment", "llm")["spec"]["template"]
    namespace.helm("upgrade", *([{}, "--reuse-values"] if reuse else [FIRST_VALUES]))
    after = namespace.get("deployment", "llm")["spec"]
    assert after["strategy"]["rollingUpdate"]["maxSurge"] == 0
    for template in (before, after["template"]):
        del engine_of(template["spec"])["startupProbe"], engine_of(template["spec"])["livenessProbe"]
        del proxy_of(template["spec"])["livenessProbe"], proxy_of(template["spec"])["image"]
    assert after["template"] == before, "nothing but the probes and the proxy's version has changed"


def test_a_release_changes_its_strategy(namespace):
    namespace.helm("install", {})
    namespace.helm("upgrade", {"strategy": {"type": "Recreate"}})
    assert namespace.get("deployment", "llm")["spec"]["strategy"] == {"type": "Recreate"}


def test_the_plain_manifest_applies(namespace):
    namespace.kubectl("apply", "--filename", DEPLOY / "sidecar.yaml")
    assert proxy_of(namespace.admit_pod_of("tokensieve")["spec"])["securityContext"]["readOnlyRootFilesystem"]


def test_the_patch_adds_the_sidecar_and_keeps_the_engine(namespace):
    namespace.create(engine_deployment())
    namespace.kubectl("patch", "deployment", "llm", "--patch-file", DEPLOY / "patch.yaml")
    pod = namespace.admit_pod_of("llm")["spec"]
    assert engine_of(pod)["image"] == "vllm/vllm-openai"
    assert "preStop" in engine_of(pod)["lifecycle"]
    assert {"name": "models", "mountPath": "/models", "readOnly": True} in proxy_of(pod)["volumeMounts"]


def test_the_patchs_marked_lines_move_the_port_and_bound_a_restart(namespace):
    namespace.create(engine_deployment(livenessProbe={"httpGet": {"path": "/health", "port": 8080}}))
    lines = (DEPLOY / "patch.yaml").read_text().replace("# livenessProbe", "livenessProbe").splitlines()
    patch = "\n".join(line.replace("8080", "9090") if "# the proxy's port" in line else line for line in lines)
    assert "8080" not in patch
    namespace.kubectl("patch", "deployment", "llm", "--patch", patch)
    pod = namespace.admit_pod_of("llm")["spec"]
    probe = engine_of(pod)["livenessProbe"]
    assert (probe["httpGet"]["port"], probe["terminationGracePeriodSeconds"]) == (8080, 20)
    assert variables(proxy_of(pod))["TOKENSIEVE_PORT"] == "9090"


def test_the_patch_outlives_an_upgrade_with_production_stacks_values(namespace):
    """Helm applies on the server, which refuses a field that the patch has set to something else."""
    values = yaml.safe_load((DEPLOY / "recipes/production-stack.yaml").read_text())

    def apply(strategy):
        deployment = engine_deployment()
        deployment["spec"] |= {"strategy": strategy, "progressDeadlineSeconds": 1200}
        namespace.kubectl("apply", "--server-side", "--field-manager=helm", "-f-", input=json.dumps(deployment))

    apply({"rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}})
    namespace.kubectl("patch", "deployment", "llm", "--patch-file", DEPLOY / "patch.yaml")
    apply(values["servingEngineSpec"]["strategy"])
    port = variables(proxy_of(namespace.admit_pod_of("llm")["spec"]))["TOKENSIEVE_PORT"]
    assert values["routerSpec"]["extraArgs"] == ["--k8s-port", port]


def test_the_kserve_predictor_is_a_valid_deployment_and_pod(namespace):
    pod, deployment = pod_of((DEPLOY / "recipes/kserve.yaml").read_text()), engine_deployment()
    deployment["spec"]["strategy"] = pod.pop("deploymentStrategy")
    deployment["spec"]["template"]["spec"] = pod
    namespace.create(deployment)
    names = [item["name"] for item in namespace.admit_pod_of("llm")["spec"]["containers"]]
    assert names == ["kserve-container", "transformer-container"]


def test_the_routers_recipes_select_the_charts_pods_and_dial_the_proxy(namespace):
    namespace.helm("install", {})
    (port,) = proxy_of(namespace.admit_pod_of("llm")["spec"])["ports"]
    pool, route = yaml.safe_load_all((DEPLOY / "recipes/inference-pool.yaml").read_text())
    words = yaml.safe_load((DEPLOY / "recipes/production-stack-router.yaml").read_text())["routerSpec"]["extraArgs"]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    pools_labels = ",".join(map("=".join, pool["spec"]["selector"]["matchLabels"].items()))
    for selector in (pools_labels, flags["--k8s-label-selector"]):
        assert len(namespace.get("pods", "--selector", selector)["items"]) == 1
    assert pool["spec"]["targetPorts"] == [{"number": port["containerPort"]}]
    assert flags["--k8s-port"] == str(port["containerPort"])
    assert route["spec"]["rules"][0]["backendRefs"][0]["name"] == pool["metadata"]["name"]
