import pytest
import yaml

from parsers import FORMATS
from parsers.loading.toml_file import to_toml
from proxy.cli import main
from tests.deploy.manifests import DEPLOY, container, helm_template, output, plain_manifest, pod_of, variables
from tests.proxy.cli.test_flags import settings_from


def settings_of(values):
    rendered = helm_template(values)
    assert rendered.returncode == 0, rendered.stderr
    return settings_from(**variables(container(pod_of(rendered.stdout), "tokensieve")))


def test_it_passes_lint():
    assert "0 chart(s) failed" in output("helm", "lint", "--strict", DEPLOY / "chart")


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


def test_a_format_file_is_mounted_where_the_proxy_looks():
    text = to_toml(FORMATS["deepseek-v3"]).replace("\n", "\r\n")
    rendered = helm_template({"proxy": {"formatFile": text}}).stdout
    pod = pod_of(rendered)
    proxy, (item,) = container(pod, "tokensieve"), pod["volumes"][-1]["downwardAPI"]["items"]
    assert variables(proxy)["TOKENSIEVE_FORMAT"] == f"{proxy['volumeMounts'][-1]['mountPath']}/{item['path']}"
    deployment = next(each for each in yaml.safe_load_all(rendered) if each["kind"] == "Deployment")
    annotations = deployment["spec"]["template"]["metadata"]["annotations"]
    assert annotations[item["fieldRef"]["fieldPath"].split("'")[1]] == text
    assert "prometheus.io/scrape" in annotations
    assert "cannot set format" in helm_template({"proxy": {"formatFile": text, "settings": {"format": "glm"}}}).stderr


@pytest.mark.parametrize("file", ["sidecar.yaml", "patch.yaml"])
def test_a_manifest_uses_real_settings_and_leaves_time_to_drain(file):
    pod = pod_of((DEPLOY / file).read_text())
    given = variables(container(pod, "tokensieve"))
    known = {param.envvar for param in main.commands["serve"].params}
    assert {name for name in given if name.startswith("TOKENSIEVE_")} <= known
    settings = settings_from(**given)
    assert pod["terminationGracePeriodSeconds"] > settings.drain_delay + settings.grace_period
