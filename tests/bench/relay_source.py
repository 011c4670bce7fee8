"""An engine that costs almost nothing: it sends ready-made vLLM events at a set pace, and honours `stream_interval`.

`python -m tests.bench.relay_source PORT OWNER`. As `vllm` it renders prompts itself; as `tokensieve` the proxy does.
"""

import asyncio
import json
import re
import sys
from bisect import bisect
from functools import cache
from itertools import count, pairwise
from operator import itemgetter
from pathlib import Path
from pydoc_data.topics import topics
from time import monotonic

import orjson
import uvloop
from aiohttp import web
from huggingface_hub import hf_hub_download

from tests.fakes import Vocabulary
from tests.outside import SMALL_MODEL

MODEL = "bench"
CONTEXT_LENGTH = 2**20
PROSE = " ".join(" ".join(topics.values()).split())
INTERVAL = re.compile(rb'"stream_interval":(\d+)')
ARGUMENTS = {"city": "Paris", "days": 3}
CALL = f"\n<tool_call>\n{json.dumps({'name': 'get_weather', 'arguments': ARGUMENTS})}\n</tool_call>"


@cache
def vocabulary():
    hf_hub_download(SMALL_MODEL, "tokenizer_config.json")
    return Vocabulary(Path(hf_hub_download(SMALL_MODEL, "tokenizer.json")).parent)


@cache
def output(tokens):
    """The ids of some prose and then a call, and that prose."""
    call = vocabulary().encode(CALL)
    prose = vocabulary().encode(PROSE[: tokens * 10])[: tokens - len(call)]
    return prose + call, vocabulary().decode(prose)


@cache
def events(tokens, chat, interval):
    """Each with the number of tokens written by then. As in vLLM, the first holds one token at any interval."""

    def event(choices, **more):
        kind = "chat.completion.chunk" if chat else "text_completion"
        body = {"id": "cmpl-8f14e45fceea167a", "object": kind, "created": 1, "model": MODEL, "choices": choices}
        return b"data: " + orjson.dumps(body | more) + b"\n\n"

    def choice(text, ids, finish=None):
        payload = {"delta": {"content": text}} if chat else {"text": text, "stop_reason": None, "token_ids": ids}
        return {"index": 0, **payload, "logprobs": None, "finish_reason": finish}

    ids, _ = output(tokens)
    usage = {"prompt_tokens": 1, "completion_tokens": tokens + 1, "total_tokens": tokens + 2}
    ending = event([choice("", [vocabulary().eos_id], "stop")]) + event([], usage=usage) + b"data: [DONE]\n\n"
    pieces, cuts = list(vocabulary().pieces(ids)), pairwise([0, *range(1, tokens, interval), tokens])
    return [(end, event([choice("".join(pieces[start:end]), ids[start:end])])) for start, end in cuts], ending


class Source:
    def __init__(self, owner):
        self.owner, self.tokens, self.rate, self.arrivals = owner, 64, 50, count()

    async def plan(self, request):
        self.tokens, self.rate = await request.json()
        for chat in (True, False):
            events(self.tokens, chat, 1)
        return web.Response()

    async def generate(self, request):
        asked = INTERVAL.search(await request.read())
        frames, ending = events(self.tokens, "chat" in request.path, int(asked[1]) if asked else 1)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        rate, sent = self.rate, 0
        start = monotonic() - (next(self.arrivals) * 0.618 % 1) / rate  # streams are out of step with each other
        while sent < len(frames):
            await asyncio.sleep(start + (frames[sent][0] - 1) / rate - monotonic())
            written = (monotonic() - start) * rate + 1
            due = max(sent + 1, bisect(frames, written, key=itemgetter(0)))  # more than one if we have fallen behind
            await response.write(b"".join(frame for _, frame in frames[sent:due]))
            sent = due
        await response.write_eof(ending)
        return response

    async def tokenize(self, request):
        body, words = orjson.loads(await request.read()), vocabulary()
        text = words.render(body["messages"], body.get("tools")) if "messages" in body else body["prompt"]
        ids = words.encode(text)
        return web.Response(body=orjson.dumps({"tokens": ids, "count": len(ids)}), content_type="application/json")

    async def detokenize(self, request):
        return web.json_response({"prompt": vocabulary().decode((await request.json())["tokens"])})

    async def models(self, _):
        model = {"id": MODEL, "object": "model", "owned_by": self.owner, "root": str(vocabulary().folder)}
        return web.json_response({"object": "list", "data": [model | {"max_model_len": CONTEXT_LENGTH}]})

    async def health(self, _):
        return web.Response()

    def app(self):
        app = web.Application(client_max_size=2**28)
        app.add_routes([web.post(path, self.generate) for path in ("/v1/completions", "/v1/chat/completions")])
        app.add_routes([web.post(f"/{route.__name__}", route) for route in (self.plan, self.tokenize, self.detokenize)])
        app.add_routes([web.get("/v1/models", self.models), web.get("/health", self.health)])
        return app


def run(app, port):
    options = {"print": None, "access_log": None, "handler_cancellation": True, "backlog": 4096, "shutdown_timeout": 1}
    web.run_app(app, host="127.0.0.1", port=int(port), loop=uvloop.new_event_loop(), **options)


if __name__ == "__main__":
    vocabulary()
    run(Source(sys.argv[2]).app(), sys.argv[1])
