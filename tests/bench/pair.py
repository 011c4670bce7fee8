"""The CPU of a real server's front end alone, with its own parser on, against that front end and tokensieve together.

The front end is every process of the server but the one that schedules and runs the model. Name servers to run only
those: `python -m tests.bench.pair vllm`.
"""

import asyncio
import inspect
import itertools
import json
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median, quantiles

import orjson
import pytest
import uvloop

from tests.bench import relay_rig as rig
from tests.bench.table import print_table
from tests.servers.comparison import Route, proxy_for
from tests.servers.launch import launch
from tests.servers.models import JSON_CALLER
from tests.serving import children_of, cpu_seconds_of

STREAMS, STEP, ROUNDS, CONTEXT = 32, 0.02, 3, 32_768
TURNS_AT_ONCE, TURNS, FILES_READ = 4, 13, 48
SERVERS = {
    "vllm": ("vLLM", "--max-model-len"),
    "vllm-rust": ("vLLM, Rust front end", "--max-model-len"),
    "sglang": ("SGLang", "--context-length"),
}
LONG_CONTEXT = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": 1}
ENGINE_TITLES = ("EngineCore", "::scheduler")

SOURCE = inspect.getsource(textwrap) + inspect.getsource(inspect)
PROSE = " ".join(topics["objects"].split()[:380])
STRINGS = {"type": "object", "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name} a file.", "parameters": STRINGS}}
    for name in ("read", "write", "append", "search")
]
LONG_CALL = {"name": "write", "arguments": {"path": "wrap.py", "text": SOURCE[4000:5950]}}
SHORT_CALL = {"name": "read", "arguments": {"path": "wrap.py"}}
numbers = itertools.count()


def markup(call):
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def questions(lane):
    return [[{"role": "user", "content": f"Question {next(numbers)}: what does this module do?"}]]


def agent_turns(lane):
    """A history of about 25,000 tokens, and then one more step on each turn."""
    messages = [{"role": "system", "content": "You maintain this code."}, {"role": "user", "content": f"Task {lane}."}]
    for step in range(FILES_READ + TURNS):
        function = {"name": "read", "arguments": json.dumps({"path": f"part_{step}.py"})}
        text = SOURCE[step * 2200 :][:2200] if step < FILES_READ else f"# Step {next(numbers)} is done."
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": f"c{step}", "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": f"# {lane}\n{text.strip()}"})
    return [messages[: len(messages) - 2 * left] for left in reversed(range(TURNS))]


@dataclass
class Workload:
    name: str
    call: dict | None
    stream: bool
    conversations: object = questions
    lanes: int = STREAMS


WORKLOADS = [
    Workload("Streamed prose", None, stream=True),
    Workload("A streamed call", LONG_CALL, stream=True),
    Workload("An unstreamed call", LONG_CALL, stream=False),
    Workload("An agent's next turn", SHORT_CALL, True, agent_turns, TURNS_AT_ONCE),
]


def front_end(pid):
    title = Path(f"/proc/{pid}/cmdline").read_text() + Path(f"/proc/{pid}/comm").read_text()
    if any(each in title for each in ENGINE_TITLES):
        return []
    return [pid, *(each for child in children_of(pid) for each in front_end(child))]


def check(workload, reply):
    messages = rig.deltas(reply) if workload.stream else [orjson.loads(reply)["choices"][0]["message"]]
    calls = [call["function"] for message in messages for call in message.get("tool_calls") or ()]
    if workload.call:
        assert json.loads("".join(call.get("arguments") or "" for call in calls)) == workload.call["arguments"], reply
    else:
        assert "".join(message.get("content") or "" for message in messages).strip() == PROSE, reply


async def run(workload, url, model):
    """Gives the number of requests, and the seconds between the reads of each stream."""
    fields = {"model": model, "tools": TOOLS, "stream": workload.stream, "max_tokens": 1000}
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    lanes = [
        [orjson.dumps(fields | {"messages": each}) for each in workload.conversations(lane)]
        for lane in range(workload.lanes)
    ]
    replies, gaps = [], []

    async def send(client, bodies):
        for body in bodies:
            async with client.post(url + rig.CHAT, data=body) as response:
                reads = [(time.monotonic(), chunk) async for chunk in response.content.iter_any()]
            replies.append(b"".join(chunk for _, chunk in reads))
            gaps.extend(later - earlier for (earlier, _), (later, _) in itertools.pairwise(reads[2:]))

    async with rig.session() as client:
        await asyncio.gather(*(send(client, bodies) for bodies in lanes))
    for reply in replies:
        check(workload, reply)
    return len(replies), gaps


def milliseconds(workload, server, target, proxy):
    """Of the front end and of the proxy, for each request."""
    groups = front_end(server.pid), [proxy.pid] if target is proxy else []
    before = [sum(map(cpu_seconds_of, pids)) for pids in groups]
    count, gaps = uvloop.run(run(workload, target.url, server.model_id))
    spent = [sum(map(cpu_seconds_of, pids)) - start for pids, start in zip(groups, before, strict=True)]
    return [1000 * seconds / count for seconds in spent], gaps


def measure(name):
    title, context_flag = SERVERS[name]
    rows = []
    with (
        launch(name, JSON_CALLER, context_flag, CONTEXT, RECITAL_STEP=STEP, **LONG_CONTEXT) as server,
        proxy_for(server, Route("raw", has_folder=True)) as proxy,
    ):
        for workload in WORKLOADS:
            server.recite(text := markup(workload.call) if workload.call else PROSE)
            rounds = []
            for _ in range(1 + ROUNDS):  # The first is a warm-up, in which the proxy learns the engine's pace.
                (alone, _), _ = milliseconds(workload, server, server, proxy)
                (behind, ours), gaps = milliseconds(workload, server, proxy, proxy)
                rounds.append((alone, behind, ours, (behind + ours) / alone))
            gap = 1000 * quantiles(gaps, n=100)[-1] if workload.call is None else ""
            tokens = f"{len(server.generations[-1].prompt):,} + {len(server.vocabulary.encode(text))}"
            rows.append([workload.name, tokens, *map(median, zip(*rounds[1:], strict=True)), gap])
        assert "differs" not in proxy.output(), proxy.output()
    header = ["workload", "tokens", "alone", "behind us", "tokensieve", "pair / alone", "99th gap, ms"]
    print_table(f"{title}: ms of CPU a request, median of {ROUNDS}", header, rows, keep_as=f"pair-{name}")


def main():
    for name in sys.argv[1:] or SERVERS:
        try:
            measure(name)
        except pytest.skip.Exception as reason:
            print(f"\n{SERVERS[name][0]} is left out: {reason}")


if __name__ == "__main__":
    main()
