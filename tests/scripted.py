"""The proxy in front of a scripted vLLM, whose model reasons in think tags and calls in Hermes' syntax."""

import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

from tests.bodies import request_body
from tests.fakes import HERMES, FakeVllm, build_tokenizer
from tests.replies import read_reply
from tests.serving import in_process

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def hermes_tokenizer(folder):
    return build_tokenizer(folder, plain_markers=MARKERS, template=HERMES)


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(tool, /, **arguments):
    body = json.dumps({"name": tool, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body.encode(errors='backslashreplace').decode()}\n</tool_call>"


def going_on(output):
    """A script for a continuation: the model writes whatever the prompt does not yet hold of `output`."""

    def script(seen):
        written = next(end for end in range(len(output), -1, -1) if seen.prompt.endswith(output[:end]))
        return output[written:]

    return script


@dataclass
class Scripted:
    url: str
    engine: FakeVllm
    http: httpx.AsyncClient

    @property
    def prompt(self):
        """The latest that the model saw."""
        return self.engine.generations[-1].prompt

    async def send(self, path, body, **options):
        return read_reply(path, await self.http.post(path, json=body, **options))

    async def ask(self, path, *text, **fields):
        return await self.send(path, request_body(path, *text, **fields))


@asynccontextmanager
async def scripted(folder, engine_key=None, **settings):
    async with (
        FakeVllm(folder, context_length=200_000, key=engine_key) as engine,
        in_process(upstream=engine.url, **settings) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=30) as http,
    ):
        yield Scripted(url, engine, http)
