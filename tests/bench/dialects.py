"""The proxy's CPU for each token in each dialect, streamed and not, beside Chat's.

Three proxies run at once, one for each dialect, and swap dialects every round. The machine's noise then falls on all
three alike: it is larger than what sets them apart.
"""

import asyncio
from contextlib import ExitStack
from itertools import cycle, islice
from statistics import mean

import orjson
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.relay_source import ARGUMENTS, MODEL, output
from tests.bench.table import print_table
from tests.bodies import request_body
from tests.replies import CHAT, MESSAGES, RESPONSES, read_body, read_stream
from tests.serving import child

STREAMS, RATE, TOKENS, ROUNDS = 32, 50, 300, 6
NAMES = {CHAT: "Chat", RESPONSES: "Responses, stored", MESSAGES: "Messages"}


async def ask_together(url, path, stream):
    async def ask(client, number):
        text = f"What is the weather in city {number}?"
        body = request_body(path, text, tools=[rig.TOOL["function"]], model=MODEL, stream=stream)
        async with client.post(url + path, data=orjson.dumps(body)) as response:
            return await response.read()

    async with rig.session() as client:
        return await asyncio.gather(*(ask(client, number) for number in range(STREAMS)))


async def ask_all(proxies, stream):
    return await asyncio.gather(*(ask_together(proxy.url, path, stream) for path, proxy in proxies.items()))


def microseconds_a_token(proxies, stream):
    """All of each process's CPU, that spent on each request included."""
    before = {path: proxy.cpu_seconds() for path, proxy in proxies.items()}
    replies = uvloop.run(ask_all(proxies, stream))
    spent = {path: proxy.cpu_seconds() - before[path] for path, proxy in proxies.items()}
    for path, bodies in zip(proxies, replies, strict=True):
        for body in bodies[:: STREAMS // 4]:  # a sample, since the SDKs' types are slow to check
            reply = read_stream(path, body) if stream else read_body(path, orjson.loads(body))
            assert (reply.text.strip(), reply.calls) == (output(TOKENS)[1].strip(), [("get_weather", ARGUMENTS)])
    return {path: seconds / (STREAMS * TOKENS) * 1e6 for path, seconds in spent.items()}


def main():
    rows = []
    with ExitStack() as stack:
        source = stack.enter_context(rig.helper("relay_source", "vllm"))
        servers = [stack.enter_context(child("serve", "--upstream", source.url)) for _ in NAMES]
        seatings = [dict(zip(NAMES, servers[shift:] + servers[:shift], strict=True)) for shift in range(len(NAMES))]
        rig.plan(source, TOKENS, 10_000)
        for proxies in seatings:
            uvloop.run(ask_all(proxies, stream=True))
        rig.plan(source, TOKENS, RATE)
        for stream in (True, False):
            rounds = [microseconds_a_token(proxies, stream) for proxies in islice(cycle(seatings), ROUNDS)]
            costs = {path: mean(costs[path] for costs in rounds) for path in NAMES}
            rows += [[NAMES[path], "yes" if stream else "no", cost, cost / costs[CHAT]] for path, cost in costs.items()]
    print_table(
        f"CPU a token: {STREAMS} requests of {TOKENS} tokens at {RATE} tokens/s a dialect, mean of {ROUNDS} rounds",
        ["dialect", "streamed", "µs a token", "× Chat"],
        rows,
    )


if __name__ == "__main__":
    main()
