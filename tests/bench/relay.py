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
BARE, OURS, UNPACED = "bare aiohttp relay", "tokensieve", "tokensieve, --pacing off"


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


def microseconds_a_token(source, name, process):
    """All of the process's CPU, that spent on each request included."""
    rig.plan(source, TOKENS, RATE)
    before = process.cpu_seconds()
    streams = uvloop.run(rig.read_streams(process.url, STREAMS))
    spent = process.cpu_seconds() - before
    assert all(rig.is_intact(stream, TOKENS, parsed=OURS in name) for stream in streams), streams[0][-1000:]
    return spent / (STREAMS * TOKENS) * 1e6


def print_cpu(source, proxies):
    def one_round():
        return {name: microseconds_a_token(source, name, process) for name, process in proxies.items()}

    microseconds_a_token(source, OURS, proxies[OURS])  # It learns the engine's pace.
    rounds = [one_round() for _ in range(ROUNDS)]
    rows = [
        [name, median(each[name] for each in rounds), median(each[name] / each[OURS] for each in rounds)]
        for name in proxies
    ]
    print_table(
        f"CPU a token: {STREAMS} streams of {TOKENS} tokens at {RATE} tokens/s, prose and then a call",
        ["proxy", "µs a token", "× tokensieve"],
        sorted(rows, key=lambda row: row[1]),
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
        source = stack.enter_context(rig.helper("relay_source", "vllm"))

        def start(context):
            warm(source, process := stack.enter_context(context))
            return process

        proxies = {
            BARE: start(rig.helper("relay_bare", source.url)),
            OURS: start(rig.proxy(source, rig.REMOTE)),
            UNPACED: start(rig.proxy(source, rig.REMOTE, "--pacing", "off")),
        }
        urls = {"none": source.url, BARE: proxies[BARE].url, OURS: proxies[OURS].url}
        medians = uvloop.run(first_token_medians(urls))
        print_table(
            "Time to the first token of a small request with one tool, median of 200",
            ["proxy", "ms", "ms added"],
            [[name, ms, ms - medians["none"]] for name, ms in medians.items()],
        )
        print(f"\nOf the last, {tokenize_milliseconds(source):.2f} ms is the server answering /tokenize.")
        peers = {"smg": smg, "LiteLLM": litellm}
        proxies |= {name: start(peer(source.url)) for name, peer in peers.items() if (PEERS / name.lower()).exists()}
        print_cpu(source, proxies)


if __name__ == "__main__":
    main()
