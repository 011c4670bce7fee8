"""What the metrics count, and that the manual lists them all."""

import pytest

from engine_adapter.local.metrics import EngineMetrics
from proxy.budget import Budget
from proxy.server.metrics import Metrics
from proxy.settings import Settings
from tests.fakes import Refusal, Script
from tests.outside import ROOT
from tests.proxy.server.bodies import CALL, CHAT, TOOLS, body
from tests.serving import samples


async def scrape(client):
    return samples((await client.get("/metrics")).text)


def total(metrics, name):
    return sum(value for key, value in metrics.items() if key.startswith(f"tokensieve_{name}_total"))


async def test_a_request_is_counted_once_with_its_usage(proxy, fake):
    client = await proxy()
    fake.script(f"<think>\nHm.\n</think>\n{CALL}")
    usage = (await client.post(CHAT, json=body(tools=TOOLS, n=2))).json()["usage"]
    metrics = await scrape(client)
    for kind in ("prompt", "completion"):
        assert metrics[f"tokensieve_tokens_total{{kind={kind}}}"] == usage[f"{kind}_tokens"]
    assert metrics[f"tokensieve_requests_total{{route={CHAT}}}{{status=200}}"] == total(metrics, "requests") == 1
    assert metrics["tokensieve_time_to_first_token_seconds_count"] == 1
    assert metrics["tokensieve_requests_in_progress"] == 0


@pytest.mark.parametrize(
    ("script", "fields", "counted"),
    [
        (CALL.removesuffix("\n</tool_call>"), {}, {"repairs"}),
        (Script(CALL[:50], finish="length"), {}, {"dropped"}),
        ("No.", {"tool_choice": "required"}, {"recoveries", "turn_failures"}),
        (Refusal(429), {}, {"upstream_errors"}),
        (Script("Hello", fault="error"), {"stream": True}, {"upstream_errors"}),
    ],
)
async def test_what_went_wrong_is_counted(proxy, fake, script, fields, counted):
    client = await proxy()
    fake.script(script)
    await client.post(CHAT, json=body(tools=TOOLS, **fields))
    metrics = await scrape(client)
    assert all(total(metrics, name) for name in counted)
    assert not any(total(metrics, name) for name in {"turn_failures", "upstream_errors"} - counted)


async def test_the_manual_lists_every_metric():
    """If this fails, add the metric to the table under "Metrics" in docs/operations.md."""
    manual = (ROOT / "docs/operations.md").read_text()
    families = [*Metrics(Budget(Settings())).registry.collect(), *EngineMetrics().registry.collect()]
    assert len(families) > 20
    assert [each.name for each in families if f"`{each.name}" not in manual and "_process_" not in each.name] == []
