"""How often the smallest model makes a permitted, valid call at temperature 1: under `required`, and left to itself."""

import asyncio
import json
import random
from collections import Counter

import httpx
import jsonschema

from tests.bench.table import print_table
from tests.outside import SHARED, SMALL_MODEL
from tests.serving import child

CAPTURED = SHARED / "cases" / "client-requests.jsonl"
MAX_TOKENS = 512
QUESTIONS = [
    "Save a tree: oak, with the children ash and elm.",
    "Draw a circle of radius 2.",
    "Draw a rectangle, 3 by 4, tagged blue.",
    "Write 'water the beans' to todo.txt.",
    "Book economy to Oslo for Ana, who is 31.",
    "Tag a.txt with 1, code AB-12, on 2026-01-02.",
    "Is 3 odd?",
    "Are you there?",
    "Tell me a joke.",
    "Do whatever you think is best.",
]


def captured_tools():
    """Every distinct function tool that real clients sent, by name."""
    tools = {}
    for line in CAPTURED.read_text().splitlines():
        for tool in json.loads(line)["body"].get("tools", ()):
            function = tool.get("function", tool)
            if schema := function.get("parameters") or function.get("input_schema"):
                made = {"name": function["name"], "description": function.get("description"), "parameters": schema}
                tools.setdefault(function["name"], {})[json.dumps(schema)] = {"type": "function", "function": made}
    return {name: list(variants.values()) for name, variants in tools.items()}


def requests(count):
    rng, tools = random.Random(8), captured_tools()
    for seed in range(count):
        offered = [rng.choice(tools[name]) for name in rng.sample(sorted(tools), rng.randint(1, 3))]
        named = {"type": "function", "function": {"name": offered[0]["function"]["name"]}}
        yield {
            "messages": [{"role": "user", "content": rng.choice(QUESTIONS)}],
            "tools": offered,
            "tool_choice": rng.choice(["required", "required", named]),
            "temperature": 1,
            "seed": seed,
            "max_tokens": MAX_TOKENS,
        }


def verdict(body, response):
    if not response.is_success:
        return "error"
    choice = response.json()["choices"][0]
    permitted = body["tools"][:1] if isinstance(body["tool_choice"], dict) else body["tools"]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in permitted}
    calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    for call in calls:
        schema = schemas.get(call["name"], False)
        if not jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(call["arguments"])):
            return "invalid call"
    return "valid call" if calls else "length" if choice["finish_reason"] == "length" else "prose"


async def verdicts(url, bodies):
    gate = asyncio.Semaphore(16)
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:

        async def judge(body):
            async with gate:
                return verdict(body, await client.post("/v1/chat/completions", json={"model": SMALL_MODEL, **body}))

        return Counter(await asyncio.gather(*map(judge, bodies)))


def main(count=200):
    if not CAPTURED.exists():
        print(f"Skipped: {CAPTURED} is absent")
        return
    columns, bodies = ["valid call", "length", "prose", "invalid call", "error"], list(requests(count))
    free = [body | {"tool_choice": "auto"} for body in bodies]
    with child("serve", "--model", SMALL_MODEL, ready="/readyz") as server:
        results = {"required or named": asyncio.run(verdicts(server.url, bodies))}
        results["auto"] = asyncio.run(verdicts(server.url, free))
    rows = [[name, *(counts[column] for column in columns)] for name, counts in results.items()]
    print_table(f"Replies of {SMALL_MODEL} to {count} requests", ["tool_choice", *columns], rows)


if __name__ == "__main__":
    main()
