"""Whether the proxy costs any right calls: the real Granite on leaderboard cases, directly and through us.

SERVERS picks some of `vllm llama.cpp bundled`, CASES says how many cases, and OMP_NUM_THREADS how many cores an
engine takes. Every reply is kept in .tools/bench/accuracy-SERVER.jsonl, beside its request and the accepted calls.
"""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest

from tests.bench import leaderboard
from tests.bench.leaderboard_scoring import breaks_schema, calls_in, is_right
from tests.bench.table import LATEST, print_table
from tests.servers.launch import launch
from tests.servers.models import GRANITE
from tests.serving import CLIENT, child

MAX_TOKENS = 384
THREADS = os.environ.get("OMP_NUM_THREADS") or str(len(os.sched_getaffinity(0)))
ONE_SLOT = ["--parallel", 1, "--cache-ram", 0]
WITHOUT_AVX = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
"""conda-forge builds llama.cpp without AVX. It then decodes twice as fast if attention needs no 16-bit floats."""
ENGINES = {
    "vllm": partial(launch, "vllm", GRANITE),
    "llama.cpp": partial(launch, "llama.cpp", GRANITE, "--threads", THREADS, *ONE_SLOT, *WITHOUT_AVX),
    "bundled": partial(child, "engine", "--model", GRANITE.source),
}
PROXY_FLAGS = {"through tokensieve": [], "with --strict-tools": ["--strict-tools"]}
COLUMNS = {"Right": "right", "Break a schema": "breaks_schema", "Failed": "failed", "Completion tokens": "tokens"}


@contextmanager
def routes_to(server):
    """The URL of each way to reach one engine. The others are compared with the first."""
    with ExitStack() as stack:
        engine = stack.enter_context(ENGINES[server](OMP_NUM_THREADS=THREADS))
        # The bundled engine has no chat route of its own.
        routes = {} if server == "bundled" else {"directly": engine.url}
        for route, flags in PROXY_FLAGS.items():
            routes[route] = stack.enter_context(child("serve", "--upstream", engine.url, *flags, ready="/readyz")).url
        yield routes


def post(url, body):
    try:
        response = CLIENT.post(f"{url}/v1/chat/completions", json=body, timeout=600)
    except httpx.TransportError as error:
        return {"error": repr(error)}
    return response.json() if response.is_success else {"error": f"{response.status_code} {response.text}"}


def score(case, reply):
    if "error" in reply:
        return {"right": False, "breaks_schema": False, "failed": True, "tokens": 0}
    calls, tokens = calls_in(reply["choices"][0]["message"]), reply["usage"]["completion_tokens"]
    return {
        "right": is_right(case, calls),
        "breaks_schema": breaks_schema(case, calls),
        "failed": False,
        "tokens": tokens,
    }


def run_case(server, routes, case):
    """The routes go back to back, so that the engine reads the prompt once."""
    body = {"model": GRANITE.source, "messages": case.messages, "tools": case.tools}
    body |= {"temperature": 0, "max_tokens": MAX_TOKENS}
    results = {}
    for route, url in routes.items():
        if server == "llama.cpp":
            # A cached prompt gives slightly other logits than a fresh one, so every route gets a cached one.
            post(url, body | {"max_tokens": 1})
        reply = post(url, body)
        results[route] = score(case, reply) | {"reply": reply}
    return {"id": case.id, "request": body, "expected": case.expected, "routes": results}


def run_server(server, cases):
    LATEST.mkdir(parents=True, exist_ok=True)
    records, start = [], time.monotonic()
    with (
        routes_to(server) as routes,
        open(LATEST / f"accuracy-{server}.jsonl", "w") as file,
        # On a CPU, only the bundled engine gains from a batch.
        ThreadPoolExecutor(16 if server == "bundled" else 1) as pool,
    ):
        for record in pool.map(partial(run_case, server, routes), cases):
            records.append(record)
            print(json.dumps(record), file=file, flush=True)
            if len(records) % 10 == 0:
                print(f"{server}: {len(records)} cases in {time.monotonic() - start:.0f} s", file=sys.stderr)
    return records


def totals(records):
    for route in records[0]["routes"]:
        yield [route, *(sum(record["routes"][route][key] for record in records) for key in COLUMNS.values())]


def changes(records):
    for record in records:
        (_, first), *others = record["routes"].items()
        for route, result in others:
            if result["right"] != first["right"]:
                yield [route, "won" if result["right"] else "lost", record["id"]]
            if result["breaks_schema"] and not first["breaks_schema"]:
                yield [route, "broke a schema", record["id"]]


def main():
    servers = os.environ.get("SERVERS", "").replace(",", " ").split() or list(ENGINES)
    if unknown := set(servers) - ENGINES.keys():
        sys.exit(f"SERVERS takes {', '.join(ENGINES)}, and not {', '.join(unknown)}.")
    cases = leaderboard.cases(int(os.environ.get("CASES", 200)))
    rows, changed = [], []
    for server in servers:
        try:
            records = run_server(server, cases)
        except pytest.skip.Exception as reason:
            print(f"Skipped: {reason}")
            continue
        rows += [[server, *row] for row in totals(records)]
        changed += [[server, *row] for row in sorted(changes(records))]
    title = f"{GRANITE.source} on {len(cases)} cases of the Berkeley Function Calling Leaderboard"
    print_table(f"{title} (bfcl-eval {leaderboard.VERSION})", ["Engine", "Route", *COLUMNS], rows)
    print_table("Cases that differ from an engine's first row", ["Engine", "Route", "Change", "Case"], changed)


if __name__ == "__main__":
    main()
