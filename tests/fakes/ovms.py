"""OpenVINO Model Server, with its routes under `/v3` alone."""

import json

from aiohttp import web

from tests.fakes.openai import FakeOpenAi
from tests.fakes.server import Refused
from tests.fakes.sglang import offered_tools


class FakeOvms(FakeOpenAi):
    """OpenVINO Model Server. Its parser is off when it is asked to keep special tokens."""

    owner = "OVMS"
    public = ("/v1/models", "/v3/models", "/health", "/metrics")

    def routes(self):
        return [
            web.get("/v3/models", self.models),
            web.post("/v3/chat/completions", self.chat),
            web.post("/v3/completions", self.completions),
            web.post("/v3/tokenize", self.tokenize),
            web.get("/metrics", self.metrics),
            web.route("*", "/{other:.*}", self.unknown),
        ]

    async def unknown(self, _):
        raise Refused(400, "Invalid request URL")

    def error_body(self, status, message):
        return {"error": message}

    def error_frames(self, message):
        return [json.dumps({"error": message}).encode()]

    def check_fit(self, prompt_ids, limit):
        if len(prompt_ids) + (limit or 0) > self.context_length:
            message = f"Number of prompt tokens: {len(prompt_ids)} exceeds model max length: {self.context_length}"
            raise Refused(400, message)

    def body(self, request):
        body = super().body(request)
        if body.get("logprobs"):
            raise Refused(400, "logprobs are not supported in streaming mode.")
        return body

    async def tokenize(self, request):
        if "model" not in (body := self.body(request)):
            raise Refused(400, "model field is missing in request")
        return web.json_response({"tokens": self.vocabulary.encode(body["text"], body.get("add_special_tokens", True))})

    async def chat(self, request):
        body = self.body(request)
        raw = body.get("skip_special_tokens") is False
        prompt = self.vocabulary.render(body["messages"], offered_tools(body), **body.get("chat_template_kwargs", {}))
        return await self.generate_chat(request, prompt, keep_special=raw, parses=self.parser and not raw)

    async def completions(self, request):
        body = self.body(request)
        if not isinstance(body["prompt"], str):
            raise Refused(400, "prompt is not a string")
        prompt_ids = self.vocabulary.encode(body["prompt"], add_special=True)
        self.check_fit(prompt_ids, body.get("max_tokens"))
        return await self.generate_completion(request, prompt_ids, body.get("max_tokens"), with_ids=False)
