"""Whole tool-calling requests, from the leaderboard: `tokensieve serve` beside llama.cpp's own chat route.

Both run the real Granite under plain `auto`, greedily, on the same cores: once held to AVX2, and once with all that
the processor has. The servers take turns, a few requests at a time, and none sees a request twice. CASES says how many
requests there are, and STREAMS how many at once.
"""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tests.bench import leaderboard
from tests.bench.leaderboard_scoring import calls_in, is_right
from tests.bench.table import print_table
from tests.engine_adapter.gguf_model import gguf_of
from tests.outside import ROOT, TOOL_CALLER
from tests.serving import CLIENT, Child, child, environment, free_port

MAX_TOKENS, PROSE_TOKENS = 384, 64
TOPICS = ["the sea", "bread", "trains"]
REQUESTS_A_TURN = 4
"""For each stream."""
THREADS = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
OURS = "tokensieve, native"
ONLY_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2"} | dict.fromkeys(
    ["ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS"], "AVX2"
)


def tokensieve(**variables):
    return child("serve", "--model", TOOL_CALLER, "--device", "cpu", OMP_NUM_THREADS=THREADS, **variables)


@contextmanager
def llama_cpp(build, precision):
    port, model = free_port(), gguf_of(TOOL_CALLER, precision=precision)
    command = [ROOT / ".tools" / "llama.cpp-built" / f"llama-server-{build}", "--model", model, "--port", port]
    with Child([*command, "--offline", "--threads", THREADS, "--parallel", 4, "--ctx-size", 16384], port) as server:
        yield server.wait_for("/health")


SERVERS = {
    OURS: tokensieve,
    "tokensieve, AVX2": partial(tokensieve, **ONLY_AVX2),
    "llama.cpp, AVX2, F16": partial(llama_cpp, "AVX2", "F16"),
    "llama.cpp, AVX2, Q8_0": partial(llama_cpp, "AVX2", "Q8_0"),
    "llama.cpp, native, F16": partial(llama_cpp, "native", "F16"),
    "llama.cpp, native, Q8_0": partial(llama_cpp, "native", "Q8_0"),
}


def ask(url, messages, **fields):
    body = {"model": TOOL_CALLER, "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS} | fields
    return CLIENT.post(f"{url}/v1/chat/completions", json=body, timeout=600).raise_for_status().json()


def call(url, case):
    reply = ask(url, case.messages, tools=case.tools)
    right = is_right(case, calls_in(reply["choices"][0]["message"]))
    return Counter(tokens=reply["usage"]["completion_tokens"], right=int(right))


def essay(url, topic):
    reply = ask(url, [{"role": "user", "content": f"Write a long essay about {topic}."}], max_tokens=PROSE_TOKENS)
    return Counter(tokens=reply["usage"]["completion_tokens"])


def compare(urls, send, requests, streams):
    """A row for each server."""
    totals, turn = {name: Counter() for name in urls}, REQUESTS_A_TURN * streams
    with ThreadPoolExecutor(streams) as pool:
        for first in range(0, len(requests), turn):
            for name, url in urls.items():
                start = time.perf_counter()
                for counts in pool.map(partial(send, url), requests[first : first + turn]):
                    totals[name].update(counts)
                totals[name]["seconds"] += time.perf_counter() - start
    for name, total in totals.items():
        seconds, ratio = total["seconds"] / len(requests), total["seconds"] / totals[OURS]["seconds"]
        yield [streams, name, seconds, ratio, total["tokens"], total.get("right", "")]


def main():
    subprocess.run([Path(__file__).with_name("build_llama_cpp.sh")], env=environment(PYTHON=sys.executable), check=True)
    count, loads = int(os.environ.get("CASES", 12)), [int(each) for each in os.environ.get("STREAMS", "1 4").split()]
    *cases, warm_up = leaderboard.cases(count + 1)
    header = ["Streams", "Server", "Seconds a request", "Ratio", "Completion tokens", "Right"]
    for streams in loads:
        # Started afresh, so that no prompt is cached.
        with ExitStack() as stack:
            urls = {name: stack.enter_context(start()).url for name, start in SERVERS.items()}
            for url in urls.values():
                call(url, warm_up)
            print_table(f"{TOOL_CALLER}, {count} leaderboard cases", header, list(compare(urls, call, cases, streams)))
            if streams == 1:
                print_table(f"{PROSE_TOKENS} tokens of prose", header, list(compare(urls, essay, TOPICS, streams)))


if __name__ == "__main__":
    main()
