"""A worker for Dynamo's front end, run by Dynamo's Python. It logs each request in `requests.jsonl`.

Each request gets the next list of ids in `scripts.json`, and the last repeats.

Usage: dynamo_worker.py FOLDER NAME CONTEXT_LENGTH
"""

import asyncio
import json
import sys
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime


def script_for(request):
    log, scripts = Path("requests.jsonl"), json.loads(Path("scripts.json").read_text())
    earlier = log.read_text()
    log.write_text(f"{earlier}{json.dumps(request)}\n")
    return scripts[min(earlier.count("\n"), len(scripts) - 1)]


async def generate(request):
    for id in script_for(request):
        yield {"token_ids": [id]}
    yield {"token_ids": [], "finish_reason": "stop"}


async def main(folder, name, context_length):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    endpoint, config = runtime.endpoint("dynamo.backend.generate"), ModelRuntimeConfig()
    config.context_length, config.tool_call_parser, config.reasoning_parser = int(context_length), "hermes", "basic"
    routes = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, routes, endpoint, folder, name, worker_type=WorkerType.Aggregated, runtime_config=config
    )
    await endpoint.serve_endpoint(generate)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
