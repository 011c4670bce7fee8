"""The real controllers and scheduler roll pods out on a node that has no spare GPU. The tests play its kubelet."""

import json
import time

import pytest

from tests.deploy.cluster import engine_deployment
from tests.deploy.manifests import DEPLOY, released_chart

READY = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})


class Node:
    """A node whose pods are ready at once, and gone as soon as they are deleted."""

    def __init__(self, namespace, gpus):
        self.namespace, self.selector, self.fewest_ready = namespace, {"nodeSelector": {"for": namespace.name}}, None
        room = {"cpu": "64", "memory": "256Gi", "pods": "16", "nvidia.com/gpu": str(gpus)}
        metadata = {"name": namespace.name, "labels": self.selector["nodeSelector"]}
        namespace.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": {"capacity": room}})
        namespace.kubectl("taint", "node", namespace.name, "node.kubernetes.io/not-ready-")

    def roll_out(self):
        """Gives "done", or the scheduler's reason if a pod cannot be placed and none is making way for it."""
        counts, stuck, deadline = [], 0, time.monotonic() + 90
        while time.monotonic() < deadline:
            deployment, *pods = self.namespace.get("deployments,pods")["items"]
            leaving = [pod for pod in pods if "deletionTimestamp" in pod["metadata"]]
            waiting = [pod for pod in pods if pod not in leaving and pod["status"]["phase"] == "Pending"]
            counts.append(len(pods) - len(leaving) - len(waiting))
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            if is_current and len(pods) == status.get("updatedReplicas") == status.get("readyReplicas") == wanted:
                self.fewest_ready = min(counts)
                return "done"
            for pod in leaving:
                self.namespace.kubectl("delete", "--raw", self._path(pod) + "?gracePeriodSeconds=0")
            placed = [pod["metadata"]["name"] for pod in waiting if "nodeName" in pod["spec"]]
            for name in placed:
                self.namespace.kubectl("patch", "pod", name, "--subresource=status", "--patch", READY)
            # A pod that waits for a GPU is retried within ten seconds of one coming free.
            stuck = stuck + 1 if waiting and not placed and not leaving else 0
            if stuck > 50:
                return waiting[0]["status"]["conditions"][0]["message"]
            time.sleep(0.2)
        raise AssertionError(f"The rollout has neither ended nor stalled: {status}")

    def _path(self, pod):
        return f"/api/v1/namespaces/{self.namespace.name}/pods/{pod['metadata']['name']}"

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
        self.namespace.kubectl("create", "--raw", self._path(pod) + "/eviction", "-f-", input=json.dumps(eviction))


@pytest.fixture(scope="module", autouse=True)
def _controllers(cluster):
    cluster.start_controllers()


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_upgrade_needs_no_spare_gpu_and_stops_one_pod_at_a_time(namespace, replicas):
    node = Node(namespace, gpus=replicas)
    values = node.selector | {"replicas": replicas, "store": "off"}
    namespace.helm("install", values)
    assert node.roll_out() == "done"
    namespace.helm("upgrade", values | {"model": "org/other"})
    assert node.roll_out() == "done"
    assert node.fewest_ready == replicas - 1


def test_it_frees_an_upgrade_that_stalled_under_the_first_chart(namespace, tmp_path):
    node, first = Node(namespace, gpus=1), released_chart(tmp_path)
    namespace.helm("install", node.selector, chart=first)
    assert node.roll_out() == "done"
    namespace.helm("upgrade", node.selector | {"model": "org/other"}, chart=first)
    assert "Insufficient nvidia.com/gpu" in node.roll_out()
    namespace.helm("upgrade", node.selector | {"model": "org/other"})
    assert node.roll_out() == "done"


def test_the_patch_needs_no_spare_gpu(namespace):
    node, deployment = Node(namespace, gpus=1), engine_deployment()
    deployment["spec"]["template"]["spec"] |= node.selector
    namespace.create(deployment)
    assert node.roll_out() == "done"
    namespace.kubectl("patch", "deployment", "llm", "--patch-file", DEPLOY / "patch.yaml")
    assert node.roll_out() == "done"
    (pod,) = namespace.get("pods")["items"]
    assert len(pod["spec"]["containers"]) == 2


def test_a_proxy_alone_needs_no_gpu_and_is_upgraded_without_a_gap(namespace):
    node = Node(namespace, gpus=0)
    namespace.helm("install", node.selector | {"upstream": "http://one:8000"})
    assert node.roll_out() == "done"
    namespace.helm("upgrade", node.selector | {"upstream": "http://two:8000"})
    assert node.roll_out() == "done"
    assert node.fewest_ready == 1


def test_the_budget_lets_one_pod_go_and_keeps_the_next(namespace):
    node = Node(namespace, gpus=2)
    namespace.helm("install", node.selector | {"replicas": 2, "store": "off", "podDisruptionBudget": {"enabled": True}})
    assert node.roll_out() == "done"
    namespace.kubectl("wait", "--for=jsonpath={.status.disruptionsAllowed}=1", "poddisruptionbudget/llm")
    first, second = namespace.get("pods")["items"]
    node.evict(first)
    with pytest.raises(AssertionError, match="disruption budget"):
        node.evict(second)
