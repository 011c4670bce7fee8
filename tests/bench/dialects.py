"""The proxy's CPU for each token in each dialect, streamed and not, beside Chat's."""

import asyncio
from itertools import product
from statistics import median

import orjson
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.relay_source import ARGUMENTS, MODEL, output
from tests.bench.table import print_table
from tests.bodies import request_body
from tests.replies import CHAT, MESSAGES, RESPONSES, read_body, read_stream
from tests.serving import child

STREAMS, RATE, TOKENS, ROUNDS = 64, 50, 250, 3
NAMES = {CHAT: "Chat", RESPONSES: "Responses, stored", MESSAGES: "Messages"}


async def ask_together(url, path, stream):
    async def ask(client, number):
        text = f"What is the weather in city {number}?"
        body = request_body(path, text, tools=[rig.TOOL["function"]], model=MODEL, stream=stream)
        async with client.post(url + path, data=orjson.dumps(body)) as response:
            return await response.read()

    async with rig.session() as client:
        return await asyncio.gather(*(ask(client, number) for number in range(STREAMS)))


def microseconds_a_token(proxy, path, stream):
    """All of the process's CPU, that spent on each request included."""
    before = proxy.cpu_seconds()
    bodies = uvloop.run(ask_together(proxy.url, path, stream))
    spent = proxy.cpu_seconds() - before
    for body in bodies[:: STREAMS // 4]:  # the SDKs' types take longer to check than the proxy takes to write
        reply = read_stream(path, body) if stream else read_body(path, orjson.loads(body))
        assert (reply.text.strip(), reply.calls) == (output(TOKENS)[1].strip(), [("get_weather", ARGUMENTS)])
    return spent / (STREAMS * TOKENS) * 1e6


def main():
    cases = list(product([True, False], NAMES))
    with rig.helper("relay_source", "vllm") as source, child("serve", "--upstream", source.url) as proxy:
        rig.plan(source, TOKENS, 10_000)
        for path in NAMES:
            uvloop.run(ask_together(proxy.url, path, True))
        rig.plan(source, TOKENS, RATE)
        rounds = [[microseconds_a_token(proxy, path, stream) for stream, path in cases] for _ in range(ROUNDS)]
    costs = dict(zip(cases, map(median, zip(*rounds, strict=True)), strict=True))
    print_table(
        f"CPU a token: {STREAMS} requests of {TOKENS} tokens at {RATE} tokens/s, median of {ROUNDS} rounds",
        ["dialect", "streamed", "µs a token", "× Chat"],
        [[NAMES[p], "yes" if s else "no", cost, cost / costs[s, CHAT]] for (s, p), cost in costs.items()],
    )


if __name__ == "__main__":
    main()
