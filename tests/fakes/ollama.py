"""A fake Ollama. It streams JSON lines, cuts a long prompt unless told not to, and from 0.30 drops control tokens."""

import json
from contextlib import suppress

from aiohttp import web

from tests.fakes.openai import FakeOpenAi, chat_logprobs
from tests.fakes.parser import parse
from tests.fakes.server import SEEN, Refused


class FakeOllama(FakeOpenAi):
    """Ollama. `parser` gives the model the `tools` and `thinking` capabilities."""

    owner = "library"
    content_type = "application/x-ndjson"

    def __init__(self, folder, *, model="fake-model:latest", parser=True, version="0.33.0-rc2", **options):
        super().__init__(folder, model=model, parser=parser, **options)
        self.version = version
        self.elsewhere = []
        """Models that it can run, and does not list."""
        self.loads, self._shifts = 0, None

    def routes(self):
        return [
            web.get("/v1/models", self.models),
            web.get("/api/version", self.show_version),
            web.post("/api/show", self.show),
            web.post("/api/chat", self.chat),
            web.post("/api/generate", self.raw),
        ]

    def body(self, request):
        body = request[SEEN].body
        if body["model"].lower() not in (self.model, *self.elsewhere):
            raise Refused(404, f"model '{body['model']}' not found")
        return body

    def _load(self, body):
        """Whether the context may shift is fixed when the model is loaded."""
        shifts = self.version < "0.30" or body.get("shift", True)
        self.loads, self._shifts = self.loads + (shifts != self._shifts), shifts

    def frame(self, event):
        return json.dumps(event).encode() + b"\n"

    def error_body(self, status, message):
        return {"error": message}

    def error_frames(self, message):
        return [{"error": message}]

    async def show_version(self, _):
        return web.json_response({"version": self.version})

    async def show(self, request):
        vocabulary, facts = self.vocabulary, {}
        if self.body(request).get("verbose"):
            tokens = [vocabulary.tokenizer.id_to_token(id) for id in range(vocabulary.tokenizer.get_vocab_size())]
            facts = {"tokens": tokens, "token_type": [3 if token in vocabulary.special else 1 for token in tokens]}
        facts |= {"eos_token_id": vocabulary.eos_id, "bos_token_id": vocabulary.special.get(vocabulary.bos, 0)}
        facts |= {"add_bos_token": bool(vocabulary.bos)}
        return web.json_response(
            {
                "template": "{{ .Prompt }}",
                "capabilities": ["completion", *(["tools", "thinking"] if self.parser else [])],
                "model_info": {f"tokenizer.ggml.{key}": value for key, value in facts.items()},
            }
        )

    async def chat(self, request):
        body = self.body(request)
        for field, capability in (("tools", "tools"), ("think", "thinking")):
            if body.get(field) and not self.parser:
                raise Refused(400, f"{self.model} does not support {capability}")
        for message in body["messages"]:
            calls = message.get("tool_calls", [])
            if not isinstance(message["content"], str) or any(
                type(c["function"]["arguments"]) is not dict for c in calls
            ):
                raise Refused(400, "json: cannot unmarshal into Go struct field ChatRequest.messages")
        messages = [message | {"reasoning_content": message.get("thinking")} for message in body["messages"]]
        prompt = self.vocabulary.render(messages, body.get("tools"), enable_thinking=body.get("think") is not False)
        prompt = prompt.removeprefix(self.vocabulary.bos or "")
        if body.get("_debug_render_only"):
            self._load(body)
            return web.json_response({"_debug_info": {"rendered_template": prompt}})
        return await self._run(request, prompt, self._parsed if self.parser else self._plain)

    async def raw(self, request):
        body = self.body(request)
        assert body["raw"]
        return await self._run(request, body["prompt"], self._raw)

    async def _run(self, request, prompt, lines):
        body, prompt_ids = self.body(request), self.vocabulary.encode(prompt, add_special=True)
        room = body["options"].get("num_ctx", self.context_length)
        self._load(body)
        may_cut = body.get("truncate", True) or (self.version < "0.30" and body.get("shift", True))
        if len(prompt_ids) >= room and not may_cut:
            raise Refused(400, "the input length exceeds the context length")

        def events(output):
            counts = {"prompt_eval_count": output.prompt_tokens, "eval_count": len(output.tokens)}
            chunks = [line | {"done": False} for line in lines(body, output)]
            return chunks, [{"done": True, "done_reason": output.finish, **counts}]

        return await self.generate(request, prompt_ids[-room:], events, limit=body["options"].get("num_predict"))

    def _raw(self, body, output):
        for chunk, text in self.texts(output, keep_special=self.version < "0.30"):
            yield {"response": text, "logprobs": (chat_logprobs(body, chunk) or {}).get("content")}

    def _plain(self, body, output):
        for line in self._raw(body, output):
            yield {"message": {"content": line.pop("response")}, **line}

    def _parsed(self, body, output):
        name = None
        for delta in parse("".join(text for _, text in self.texts(output, keep_special=True)), "thinking"):
            if "tool_calls" not in delta:
                yield {"message": delta}
                continue
            function = delta["tool_calls"][0]["function"]
            name = function.get("name", name)
            with suppress(KeyError, ValueError):  # Calls come whole, or not at all.
                call = {"function": {"index": 0, "name": name, "arguments": json.loads(function["arguments"])}}
                yield {"message": {"content": "", "tool_calls": [call]}}
