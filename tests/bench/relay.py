"""What the proxy costs beside a bare relay: CPU for each token, and time added to the first.

LiteLLM and smg join the table once they are installed:

    python3 -m venv .tools/peers && .tools/peers/bin/pip install 'litellm[proxy]' smg
"""

import time
from contextlib import ExitStack
from statistics import median

import uvloop

from tests.bench import relay_rig as rig
from tests.bench.relay_source import MODEL
from tests.bench.table import print_table
from tests.outside import ROOT
from tests.serving import CLIENT, free_port

STREAMS, RATE, TOKENS, ROUNDS = 64, 50, 300, 3
PEERS = ROOT / ".tools/peers/bin"
BARE, OURS = "bare aiohttp relay", "tokensieve, parsing"


def smg(upstream):
    flags = ["--worker-urls", upstream, "--policy", "round_robin", "--disable-tokenizer-autoload"]
    flags += ["--log-level", "warn", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return rig.server(lambda port: [PEERS / "smg", "launch", "--host", "127.0.0.1", "--port", port, *flags])


def litellm(upstream):
    flags = ["--model", f"hosted_vllm/{MODEL}", "--alias", MODEL, "--api_base", f"{upstream}/v1"]
    return rig.server(
        lambda port: [PEERS / "litellm", "--host", "127.0.0.1", "--port", port, *flags],
        ready="/health/liveliness",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MASTER_KEY=rig.KEY,
    )


def warm(source, process):
    rig.plan(source, 64, 10_000)
    for _ in range(100):  # a router finds its worker some time after it starts
        if CLIENT.post(process.url + rig.CHAT, content=rig.body(), headers=rig.HEADERS, timeout=60).is_success:
            break
        time.sleep(0.1)
    uvloop.run(rig.read_streams(process.url, STREAMS // 4))


def microseconds_a_token(source, process, *, parsed=False):
    """All of the process's CPU, that spent on each request included."""
    rig.plan(source, TOKENS, RATE)
    before = process.cpu_seconds()
    streams = uvloop.run(rig.read_streams(process.url, STREAMS))
    spent = process.cpu_seconds() - before
    assert all(rig.is_intact(stream, TOKENS, parsed=parsed) for stream in streams), streams[0][-1000:]
    return spent / (STREAMS * TOKENS) * 1e6


def print_cpu(source, bare, ours):
    rounds = [
        (microseconds_a_token(source, bare), microseconds_a_token(source, ours, parsed=True)) for _ in range(ROUNDS)
    ]
    costs = dict(zip((BARE, OURS), map(median, zip(*rounds, strict=True)), strict=True))
    for name, start in {"smg": smg, "LiteLLM": litellm}.items():
        if (PEERS / name.lower()).exists():
            with start(source.url) as peer:
                warm(source, peer)
                costs[name] = microseconds_a_token(source, peer)
    print_table(
        f"CPU a token: {STREAMS} streams of {TOKENS} tokens at {RATE} tokens/s, prose and then a call",
        ["proxy", "µs a token", "× bare relay", "× tokensieve"],
        [[name, cost, cost / costs[BARE], cost / costs[OURS]] for name, cost in costs.items()],
        keep_as="relay",
    )


async def first_token_medians(urls):
    times = {name: [] for name in urls}
    async with rig.session() as client:
        for number in range(200):
            for name, url in urls.items():
                data = rig.body(f"What is the weather on day {number}?")
                times[name].append(await rig.first_token_seconds(client, url, data))
    return {name: median(seconds) * 1000 for name, seconds in times.items()}


def tokenize_milliseconds(source):
    async def measure():
        async with rig.session() as client:
            for _ in range(200):
                start = time.perf_counter()
                async with client.post(f"{source.url}/tokenize", data=rig.body()) as response:
                    await response.read()
                times.append(time.perf_counter() - start)

    times = []
    uvloop.run(measure())
    return median(times) * 1000


def main():
    with ExitStack() as stack:
        vllm, bundled = (stack.enter_context(rig.helper("relay_source", owner)) for owner in ("vllm", "tokensieve"))
        bare = stack.enter_context(rig.helper("relay_bare", vllm.url))
        ours, local = map(stack.enter_context, (rig.proxy(vllm, rig.REMOTE), rig.proxy(bundled, rig.LOCAL)))
        for source, process in ((vllm, bare), (vllm, ours), (bundled, local)):
            warm(source, process)
        urls = {
            "none": vllm.url,
            BARE: bare.url,
            "tokensieve, rendering the prompt itself": local.url,
            "tokensieve, with the server's /tokenize": ours.url,
        }
        medians = uvloop.run(first_token_medians(urls))
        print_table(
            "Time to the first token of a small request with one tool, median of 200",
            ["proxy", "ms", "ms added"],
            [[name, ms, ms - medians["none"]] for name, ms in medians.items()],
        )
        print(f"\nOf the last, {tokenize_milliseconds(vllm):.2f} ms is the server answering /tokenize.")
        print_cpu(vllm, bare, ours)


if __name__ == "__main__":
    main()
