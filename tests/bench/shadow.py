"""What shadow mode costs beside normal mode with `--pacing off`, since both then get one token in an event.

The server is the real vLLM (`tests/servers/setup.sh vllm`), with Granite's tokenizer and template and recited tokens.
"""

import asyncio
import time
from contextlib import ExitStack
from statistics import median

import orjson
import pytest
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.relay_source import ARGUMENTS, CALL, PROSE
from tests.bench.table import print_table
from tests.servers.launch import launch
from tests.servers.models import GRANITE
from tests.serving import child

STREAMS, STEP, ROUNDS = 32, 0.02, 5
MODES = (("--pacing", "off"), ("--shadow",))
WORKLOADS = {
    "Streamed prose, then a call": (PROSE[:1200] + CALL, True),
    "A streamed call": (CALL.lstrip(), True),
    "An unstreamed call": (CALL.lstrip(), False),
}
SECONDS_FOR_CHECKS = 0.3
"""A reply is checked after its client has it, and that work must count."""


async def send(url, model, stream):
    async def read(client, number):
        body = orjson.loads(rig.body(f"What is the weather in city {number}?")) | {"model": model, "stream": stream}
        async with client.post(url + rig.CHAT, data=orjson.dumps(body)) as response:
            return await response.read()

    async with rig.session() as client:
        return await asyncio.gather(*(read(client, number) for number in range(STREAMS)))


def milliseconds_a_request(server, proxy, stream):
    before = proxy.cpu_seconds()
    replies = uvloop.run(send(proxy.url, server.model_id, stream))
    time.sleep(SECONDS_FOR_CHECKS)
    spent = proxy.cpu_seconds() - before
    for reply in replies:
        messages = rig.deltas(reply) if stream else [orjson.loads(reply)["choices"][0]["message"]]
        calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
        assert orjson.loads("".join(call.get("arguments") or "" for call in calls)) == ARGUMENTS, reply
    return 1000 * spent / STREAMS


def measure(server, proxies):
    for name, (text, stream) in WORKLOADS.items():
        server.recite(text)
        # The modes take turns, so that a busy moment on the machine falls on both. The first round is a warm-up.
        rounds = [[milliseconds_a_request(server, each, stream) for each in proxies] for _ in range(1 + ROUNDS)][1:]
        ratios = [shadow / normal for normal, shadow in rounds]
        tokens = len(server.vocabulary.encode(text))
        yield [name, tokens, *map(median, zip(*rounds, strict=True)), median(ratios), max(ratios)]


def main():
    with launch("vllm", GRANITE, RECITAL_STEP=STEP) as server, ExitStack() as stack:
        proxies = [stack.enter_context(child("serve", "--upstream", server.url, *flags)) for flags in MODES]
        rows = list(measure(server, proxies))
        checked = proxies[1].metrics()["tokensieve_shadow_replies_total{result=sound}"]
    assert checked == len(WORKLOADS) * (1 + ROUNDS) * STREAMS, "Some replies went unchecked."
    print_table(
        f"Shadow mode before vLLM: ms of CPU a request, {STREAMS} at once at {1 / STEP:g} tokens/s, median of {ROUNDS}",
        ["workload", "tokens", "--pacing off", "--shadow", "shadow / normal", "in the worst round"],
        rows,
    )


if __name__ == "__main__":
    try:
        main()
    except pytest.skip.Exception as reason:
        print(f"\nShadow mode is left out: {reason}")
