"""A reply that holds markup is counted and reported, without its text."""

import logging

import pytest

from proxy.server.logs import JsonFormatter
from tests.proxy.server.bodies import CALL, CHAT, TOOLS, body
from tests.serving import samples


async def leaks(client):
    found = samples((await client.get("/metrics")).text)
    return {
        key.partition("=")[2][:-1]: count for key, count in found.items() if key.startswith("tokensieve_leaks_total")
    }


@pytest.mark.parametrize("stream", [False, True])
async def test_a_wrong_format_is_counted_each_time_and_reported_once(proxy, fake, caplog, stream):
    caplog.set_level(logging.INFO, "proxy")
    client = await proxy(format="gemma4")
    fake.script(CALL)
    replies = [await client.post(CHAT, json=body(tools=TOOLS, stream=stream)) for _ in range(3)]
    assert await leaks(client) == {"call": 3}
    lines = [JsonFormatter().format(record) for record in caplog.records if record.name.startswith("proxy")]
    (warning,) = [line for line in lines if '"level":"warning"' in line]
    assert "--format" in warning and replies[0].headers["X-Request-Id"] in warning
    assert sum('"leaks":{"call":1}' in line for line in lines) == 3
    assert not any("arguments" in line for line in lines)


@pytest.mark.parametrize(
    ("format", "output", "counted"),
    [
        ("gemma4", "<think>\nHm.\n</think>\n\nFour.", {"special_token": 1}),
        ("gemma4", f"Like so:\n```\n{CALL}\n```", {}),
        ("hermes", f"<think>\nHm.\n</think>\n\nIt is the <tool_call> tag.\n{CALL}", {}),
        ("none", "<think>\nHm.\n</think>\n\nFour.", {}),
    ],
)
async def test_what_counts(proxy, fake, format, output, counted):
    client = await proxy(format=format)
    fake.script(output)
    assert (await client.post(CHAT, json=body(tools=TOOLS))).is_success
    assert await leaks(client) == counted
