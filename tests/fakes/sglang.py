"""A fake SGLang."""

from aiohttp import web

from tests.fakes.server import SEEN, Refused
from tests.fakes.vllm import FakeVllm


class FakeSglang(FakeVllm):
    """SGLang. `reserved` is the room that speculative decoding keeps, and `sampling_defaults` is the launch flag."""

    owner = "sglang"
    reasoning_key = "reasoning_content"
    public = ("/health", "/metrics")

    def __init__(self, folder, *, reserved=6, sampling_defaults="model", **options):
        super().__init__(folder, **options)
        self.reserved, self.sampling_defaults = reserved, sampling_defaults

    def routes(self):
        return [
            *super().routes(),
            web.get("/model_info", self.model_info),
            web.get("/server_info", self.server_info),
            web.get("/api/tags", self.models),
        ]

    def entries(self):
        return [entry if entry["parent"] else entry | {"root": self.model} for entry in super().entries()]

    async def model_info(self, _):
        return web.json_response({"model_path": self.root, "tokenizer_path": self.root, "model_type": "llama"})

    async def server_info(self, _):
        return web.json_response({"version": "1.0.1", "api_key": self.key, "sampling_defaults": self.sampling_defaults})

    def error_body(self, status, message):
        return {"object": "error", "message": message, "type": "BadRequestError", "param": None, "code": status}

    def error_frames(self, message):
        return [{"error": self.error_body(500, message)}, "[DONE]"]

    def check_fit(self, prompt_ids, limit):
        taken, context = len(prompt_ids) + self.reserved, self.context_length
        if taken >= context:
            raise Refused(400, f"Input length ({taken} tokens) exceeds the maximum allowed length ({context} tokens).")
        if taken + (limit or 0) > context:
            raise Refused(400, f"Requested token count exceeds the model's maximum context length of {context} tokens.")

    async def completions(self, request):
        body = self.body(request)
        if body.get("max_tokens", 16) is None:
            raise Refused(400, "max_tokens: Input should be a valid integer")
        if isinstance(body["prompt"], str):
            request[SEEN].body = body | {"add_special_tokens": True}  # Only `/tokenize` has this field.
        return await super().completions(request)

    async def tokenize(self, request):
        given = self.body(request).get("input_ids")
        return web.json_response({"tokens": given}) if given else await super().tokenize(request)

    async def detokenize(self, request):
        body = self.body(request)
        return web.json_response(
            {"text": self.vocabulary.decode(body["tokens"], body.get("skip_special_tokens", True))}
        )

    async def chat(self, request):
        body = self.body(request)
        if body.get("return_token_ids"):
            raise Refused(400, "return_token_ids is not supported with streaming")
        if (limit := body.get("max_tokens") or 0) > self.context_length:
            raise Refused(400, f"max_completion_tokens is too large: {limit}.")
        tools = offered_tools(body)
        keep_special = bool(tools) or body.get("skip_special_tokens") is False
        parses = self.parser and (bool(tools) or body.get("separate_reasoning", True))
        prompt = body.get("input_ids") or self.render(body, tools)
        return await self.generate_chat(request, prompt, keep_special=keep_special, parses=parses)

    def _check_conversation(self, body):
        """Unlike vLLM, SGLang continues a message whatever `add_generation_prompt` says."""


def offered_tools(body):
    """`none` drops the tools from the prompt, and a name keeps only that one."""
    tools, choice = body.get("tools") or [], body.get("tool_choice", "auto")
    if isinstance(choice, dict):
        return [tool for tool in tools if tool["function"]["name"] == choice["function"]["name"]]
    return [] if choice == "none" else tools
