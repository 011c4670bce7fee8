"""What the Python drivers share. A driver reads a list of runs as JSON, and prints what each agent did.

A run is `{"url", "api", "stream", "prompt"}`. Its result is `{"ran": [...], "answer": text, "error": text}`.
"""

import asyncio
import json
import sys

MODEL, KEY = "fake-model", "unused"
_ran = []


def get_weather(city: str) -> str:
    """The weather in a city."""
    _ran.append(city)
    return f"Sun in {city}."


def get_time() -> str:
    """The time of day."""
    _ran.append("time")
    return "Noon."


async def _result(run_agent, run):
    _ran.clear()
    try:
        outcome = {"answer": await run_agent(**run)}
    except Exception as error:
        outcome = {"error": repr(error)}
    return {"ran": sorted(_ran), **outcome}


def main(run_agent):
    async def results():
        return [await _result(run_agent, run) for run in json.load(sys.stdin)]

    print(json.dumps(asyncio.run(results())))
