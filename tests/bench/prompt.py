"""How long a request takes to prepare: shielding, rendering, tokenising, checking schemas and building a grammar."""

import argparse
import asyncio
import inspect
import time

from huggingface_hub import snapshot_download

from proxy.request import Message, Request, Tool, ToolChoice
from tests.bench.table import print_table
from tests.fakes import FakeBundled
from tests.outside import SMALL_MODEL
from tests.proxy.rig import rig

TEXT = inspect.getsource(argparse)


def conversation(name, turns):
    """About 500 tokens a message, no two alike."""
    pieces = [f"{name} {at}\n{TEXT[at * 397 :][:2100]}" for at in range(turns)]
    return [Message("assistant" if at % 2 else "user", piece) for at, piece in enumerate(pieces)]


def tools(name, count):
    properties = {"path": {"type": "string"}, "lines": {"type": "array", "items": {"type": "integer"}}}
    return [
        Tool(f"tool_{at}", "Does a thing.", {"properties": {**properties, f"{name}{at}": {}}}) for at in range(count)
    ]


async def timed(gateway, request):
    began = time.perf_counter()
    job = await gateway.prepare(request, {})
    return (time.perf_counter() - began) * 1000, job


async def measure():
    folder = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "merges.txt"], ignore_patterns=["*/*"])
    async with rig(folder, FakeBundled, {"context_length": 10**7}) as raw:
        await timed(raw.gateway, Request(None, conversation("warm", 1), tools("warm", 1), ToolChoice("required")))
        cold, warm = [], []
        for name in "abcde":
            history = conversation(name, 211)
            cold.append((await timed(raw.gateway, Request(None, history[:-2])))[0])
            took, job = await timed(raw.gateway, Request(None, history))
            warm.append(took)
            await raw.ask("Done.", messages=history, tools=())
            sent = raw.fake.generations[0]
            assert sent.prompt_ids == raw.fake.vocabulary.encode(sent.prompt)
        rows = [[f"{job.prompt_tokens:,}", min(cold), min(warm), min(cold) / min(warm)]]
        print_table("Preparing a conversation, ms (ids are identical)", ["tokens", "cold", "next turn", "ratio"], rows)

        rows = []
        for count in (1, 10, 100):
            free, required = (
                Request(None, conversation("x", 1), tools(f"of{count}_", count), ToolChoice(mode))
                for mode in ("auto", "required")
            )
            first = (await timed(raw.gateway, required))[0]
            plain, cached = [min([(await timed(raw.gateway, each))[0] for _ in range(20)]) for each in (free, required)]
            rows.append([count, first, plain, cached, cached - plain])
        header = ["tools", "required, first time", "auto", "required, grammar cached", "added by the grammar"]
        print_table("Preparing a request with tools, ms", header, rows)


def main():
    asyncio.run(measure())


if __name__ == "__main__":
    main()
