"""What the chart renders and refuses, and that the plain manifest and the other files agree with it."""

from base64 import b64decode

import pytest

from parsers import FORMATS
from parsers.loading.toml_file import to_toml
from proxy.cli import main
from tests.deploy.manifests import (
    CHART,
    DEPLOY,
    engine_of,
    helm_template,
    objects,
    output,
    plain_manifest,
    pod_of,
    proxy_of,
    rendered,
    variables,
)
from tests.proxy.cli.test_flags import settings_from


def settings_of(values):
    return settings_from(**variables(proxy_of(pod_of(rendered(values)))))


def test_it_passes_lint():
    assert "0 chart(s) failed" in output("helm", "lint", "--strict", CHART)


def test_the_plain_manifest_is_the_chart():
    assert (DEPLOY / "sidecar.yaml").read_text() == plain_manifest(), "run python -m tests.deploy.manifests"


def test_several_replicas_need_a_shared_store_or_none():
    assert "redis://" in helm_template("replicas: 2").stderr
    assert settings_of("{replicas: 2, store: off}").store == "off"
    assert settings_of("{replicas: 2, store: 'redis://cache'}").store == "redis://cache"
    assert "cannot set store" in helm_template({"proxy": {"settings": {"store": "memory"}}}).stderr


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ("proxy: {secrets: llm-keys}", "secrets"),
        ("replicaCount: 2", "replicaCount"),
        ("engine: {args: --max-model-len 8192}", "args"),
        ("proxy: {settings: {grace_period: 600}}", "cannot set grace_period"),
        ("proxy: {env: [{name: TOKENSIEVE_PORT, value: '1'}]}", "cannot set TOKENSIEVE_PORT"),
        ("proxy: {env: {OTEL_SERVICE_NAME: llm}}", "env"),
        ("proxy: {settings: {workers: 4}}", "redis://"),
        ({"proxy": {"configFile": '\ufeffstore = "redis://cache"\r\n'}}, "cannot set store"),
        ({"proxy": {"configFile": 'port = 8080\n  "grace_period"=600\n'}}, "cannot set grace-period"),
        ({"proxy": {"configFile": 'upstream = "http://elsewhere"\n[models.coder]\n'}}, "cannot set upstream"),
        ("proxy: {configFile: x, settings: {config: /other.toml}}", "cannot set config"),
        ("proxy: {formatFile: x, settings: {format: glm}}", "cannot set format"),
        ("proxy: {configFile: x, files: {config.toml: z}}", "proxy.configFile takes that name"),
        ("proxy: {files: {formats/acme.toml: x}}", "formats/acme.toml"),
        ("upstream: vllm:8000", "upstream"),
        ("engine: {enabled: false}", "set upstream"),
        ("podLabels: {app.kubernetes.io/name: llm}", "finds its pods"),
        ("podDisruptionBudget: {enabled: true, minAvailable: 1, maxUnavailable: 1}", "not both"),
        ("serviceAccount: {name: theirs, annotations: {role: reader}}", "needs serviceAccount.create"),
        ("serviceMonitor: {enable: true}", "enable"),
        ("strategy: {maxSurge: 1}", "maxSurge"),
    ],
)
def test_a_value_that_would_be_ignored_or_misread_is_refused(values, said):
    assert said in helm_template(values).stderr


def test_settings_of_every_type_arrive():
    given = {
        "max-held-chars": 9_000_000,
        "stream-arguments": True,
        "allow-origin": ["https://a.example", "https://b.example"],
        "chat-template-kwargs": {"enable_thinking": False},
        "format": "glm",
    }
    settings = settings_of({"proxy": {"settings": given}})
    assert {name: getattr(settings, name.replace("-", "_")) for name in given} == given


def test_files_arrive_as_written_and_a_change_replaces_the_pod():
    text = to_toml(FORMATS["deepseek-v3"]).replace("\n", "\r\n")
    files = {"ours.jinja": "{{ messages }}\t \n", "1": ""}
    first, same, changed = (
        objects(rendered({"proxy": {"formatFile": given, "files": files}})) for given in (text, text, text + "#")
    )
    stored = {name: b64decode(data).decode() for name, data in first["Secret"]["data"].items()}
    assert stored == {"format.toml": text, **files}
    assert first["Deployment"] == same["Deployment"] != changed["Deployment"]


def test_the_engine_makes_way_for_a_proxy_on_its_port():
    pod = pod_of(rendered({"proxy": {"port": 8000}}))
    settings = settings_from(**variables(proxy_of(pod)))
    assert (settings.port, settings.upstream) == (8000, "http://127.0.0.1:8001")
    assert engine_of(pod)["command"][-2:] == ["--port", "8001"]
    assert "8000" not in str(engine_of(pod))


def test_a_proxy_alone_may_download_a_tokenizer_unless_it_has_the_models_claim():
    alone = {"upstream": "https://llm.example/v1"}
    assert "HF_HUB_OFFLINE" not in variables(proxy_of(pod_of(rendered(alone))))
    proxy = proxy_of(pod_of(rendered(alone | {"modelClaim": "models"})))
    assert variables(proxy)["HF_HUB_OFFLINE"] == "1"
    assert {"name": "models", "mountPath": variables(proxy)["HF_HOME"], "readOnly": True} in proxy["volumeMounts"]


def test_a_budget_of_zero_is_kept():
    budget = objects(rendered("podDisruptionBudget: {enabled: true, maxUnavailable: 0}"))["PodDisruptionBudget"]
    assert budget["spec"]["maxUnavailable"] == 0


def test_the_kserve_recipe_probes_as_the_chart_does():
    ours, theirs = (pod_of((DEPLOY / file).read_text()) for file in ("sidecar.yaml", "recipes/kserve.yaml"))
    for find in (engine_of, proxy_of):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert find(theirs).get(probe) == find(ours).get(probe)


@pytest.mark.parametrize("file", ["sidecar.yaml", "patch.yaml", "recipes/kserve.yaml"])
def test_a_manifest_uses_real_settings_and_leaves_time_to_drain(file):
    pod = pod_of((DEPLOY / file).read_text())
    given = variables(proxy_of(pod))
    known = {param.envvar for param in main.commands["serve"].params}
    assert {name for name in given if name.startswith("TOKENSIEVE_")} <= known
    settings = settings_from(**given)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_delay + settings.grace_period
