"""Servers that speak vLLM's `/v1/completions`."""

import time

from aiohttp import web

from tests.fakes.openai import FakeOpenAi
from tests.fakes.server import Refused


class FakeMinimal(FakeOpenAi):
    """An unknown server with a model list, completions and nothing else. Its chunks may lack `ids` or `usage`."""

    def __init__(self, folder, *, ids=True, usage=True, **options):
        super().__init__(folder, **options)
        self.ids, self.usage = ids, usage

    def routes(self):
        return [web.get("/v1/models", self.models), web.post("/v1/completions", self.completions)]

    def prompt_ids(self, body):
        prompt = body["prompt"]
        return (
            self.vocabulary.encode(prompt, body.get("add_special_tokens", True)) if isinstance(prompt, str) else prompt
        )

    def limit(self, body):
        return body.get("max_tokens") or 16

    async def completions(self, request):
        body = self.body(request)
        prompt_ids = self.prompt_ids(body)
        self.check_fit(prompt_ids, self.limit(body))
        with_ids = self.ids and body.get("return_token_ids")
        return await self.generate_completion(request, prompt_ids, self.limit(body), with_ids=with_ids)

    def ending(self, body, output):
        return super().ending(body if self.usage else {}, output)


class FakeVllm(FakeMinimal):
    """vLLM.

    `root` is where it says the model is: by default the tokenizer's folder, which the proxy can then read.
    `template_kwargs` are the operator's defaults, and `adapters` the names of LoRA adapters.
    """

    owner = "vllm"
    reasoning_key = "reasoning"
    public = ("/health", "/metrics", "/version", "/tokenize", "/detokenize")

    def __init__(self, folder, *, root=None, template_kwargs=None, adapters=(), **options):
        super().__init__(folder, **options)
        self.root, self.adapters = root or str(folder), adapters
        self.template_kwargs = template_kwargs or {}

    def routes(self):
        return [
            *super().routes(),
            web.post("/v1/chat/completions", self.chat),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
            web.get("/health", self.health),
            web.get("/metrics", self.metrics),
        ]

    def entries(self):
        base = super().entries()[0] | {"created": time.time_ns(), "root": self.root, "parent": None}
        adapters = [{"id": name, "root": f"/lora/{name}", "parent": self.model} for name in self.adapters]
        return [base | {"max_model_len": self.context_length}, *(base | a | {"max_model_len": None} for a in adapters)]

    def render(self, body, tools):
        effort = body.get("reasoning_effort")
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return self.vocabulary.render(
            [message | {"reasoning_content": message.get(self.reasoning_key)} for message in body["messages"]],
            [tool | {"function": as_vllm_shows(tool["function"])} for tool in tools or ()],
            continue_final=body.get("continue_final_message", False),
            **self.template_kwargs | variables | (body.get("chat_template_kwargs") or {}),
        )

    async def tokenize(self, request):
        body = self.body(request)
        if "messages" in body:
            self._check_conversation(body)
            tokens = self.vocabulary.encode(self.render(body, body.get("tools")))
        else:
            tokens = self.prompt_ids(body)
        return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": self.context_length})

    async def detokenize(self, request):
        return web.json_response({"prompt": self.vocabulary.decode(self.body(request)["tokens"])})

    async def chat(self, request):
        body = self.body(request)
        self._check_conversation(body)
        if body.get("tools") and body.get("tool_choice") != "none" and not self.parser:
            raise Refused(400, "This tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set")
        body = body | {"messages": [{"reasoning": m.get("reasoning_content"), **m} for m in body["messages"]]}
        prompt = self.render(body, body.get("tools"))
        return await self.generate_chat(request, prompt, keep_special=body.get("skip_special_tokens") is False)

    def _check_conversation(self, body):
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise Refused(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")


def as_vllm_shows(function):
    usual = {key: function.get(key) for key in ("name", "description", "parameters")}
    return usual | {key: function[key] for key in ("strict", "defer_loading") if key in function}


class FakeTensorRt(FakeMinimal):
    """TensorRT-LLM, which refuses fields that it does not know."""

    owner = "tensorrt_llm"

    def routes(self):
        return [*super().routes(), web.post("/v1/chat/completions", self.chat)]

    def body(self, request):
        body = super().body(request)
        if unknown := body.keys() & {"return_token_ids", "structured_outputs", "continue_final_message"}:
            raise Refused(400, f"Extra inputs are not permitted: {unknown}")
        return body

    async def chat(self, request):
        body = self.body(request)
        prompt = self.vocabulary.render(body["messages"], body.get("tools"))
        return await self.generate_chat(request, prompt, keep_special=body.get("skip_special_tokens") is False)

    def error_body(self, status, message):
        return {"object": "error", "message": message, "type": "BadRequestError", "code": status}


class FakeBundled(FakeVllm):
    """The bundled engine's routes. It records a `constraint`, and leaves it to the script to obey."""

    owner = "tokensieve"

    def routes(self):
        return [*FakeMinimal.routes(self), web.get("/health", self.health), web.get("/metrics", self.metrics)]

    def limit(self, body):
        return body.get("max_tokens")
