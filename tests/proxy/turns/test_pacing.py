"""Pacing asks for several tokens in an event only where the client would not notice."""

from contextlib import ExitStack

import pytest

from proxy.turns import pacing
from proxy.turns.pacing import MAX_GAP_SECONDS, UNSTREAMED_INTERVAL, StreamPacer
from tests.proxy.rig import CITY, REQUIRED, call, rig, tokenizer_for


def interval_under(pacer, load, seconds_a_token=None):
    with ExitStack() as stack:
        for _ in range(load):
            stack.enter_context(pacer.running())
        for _ in range(20 if seconds_a_token else 0):
            pacer.observe(seconds_a_token)
        return pacer.interval(is_streamed=True)


@pytest.mark.parametrize(("seconds", "interval"), [(0.001, 4), (0.012, 3), (0.02, 2), (0.025, 1), (0.2, 1)])
def test_events_of_a_stream_stay_close_together(seconds, interval):
    assert interval_under(StreamPacer(), 32, seconds) == interval
    assert interval == 1 or interval * seconds < MAX_GAP_SECONDS


def test_a_stream_is_paced_only_under_a_load_whose_pace_is_known(monkeypatch):
    pacer = StreamPacer()
    assert interval_under(pacer, 32) == 1
    assert interval_under(pacer, 4, 0.005) == 4
    assert [interval_under(pacer, load) for load in (0, 1, 4, 40)] == [1, 4, 4, 1]
    now = pacing.monotonic()
    monkeypatch.setattr(pacing, "monotonic", lambda: now + 60)
    assert interval_under(pacer, 4) == 1


@pytest.mark.parametrize(
    ("settings", "fields", "interval"),
    [
        ({}, {}, UNSTREAMED_INTERVAL),
        ({}, {"stream": True}, None),
        ({"pacing": "off"}, {}, None),
        ({"mode": "chat"}, {}, None),
        ({}, {"extra": {"stream_interval": 1}}, 1),
        ({}, {"extra": {"stream_interval": 3}}, 3),
        ({}, {"stop": ["never"]}, None),
        ({}, {"tool_choice": REQUIRED}, None),
        ({}, {"reasoning_budget": 50}, None),
        ({}, {"output_schema": CITY}, None),
    ],
)
async def test_only_a_generation_that_nobody_watches_is_paced(tmp_path, settings, fields, interval):
    async with rig(tokenizer_for(tmp_path), **settings) as proxy:
        assert (await proxy.ask(call(), **fields)).calls
        assert proxy.fake.generations[0].body.get("stream_interval") == interval
