"""Running a real llama.cpp, and asking any real server with the official client."""

import json
from contextlib import contextmanager

import openai

from tests.outside import program
from tests.serving import Child, free_port


@contextmanager
def llama_server(model, *flags):
    port = free_port()
    command = [program("llama-server"), "--model", model, "--port", port, "--offline", "--no-warmup"]
    with Child([*command, "--ctx-size", 2048, "--parallel", 1, "--threads", 1, *flags], port) as server:
        yield server.wait_for("/health")


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120)


def ask(client, messages, **options):
    """Greedy and streamed. Returns the choice, as the official client puts it together."""
    options = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 100, **options}
    with client.chat.completions.stream(messages=messages, **options) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot.choices[0]


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
