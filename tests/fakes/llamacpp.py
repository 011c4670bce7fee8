"""A fake llama.cpp, for errors and outputs that the real one cannot be made to give."""

from aiohttp import web

from tests.fakes.openai import FakeOpenAi, chat_logprobs
from tests.fakes.server import SEEN, Refused


class FakeLlamaCpp(FakeOpenAi):
    """llama.cpp. With `others` it is a router, and `loaded` names the models that requests have made it load."""

    owner = "llamacpp"
    public = ("/health", "/v1/models")

    def __init__(self, folder, *, parser=True, others=(), **options):
        super().__init__(folder, parser=parser, **options)
        self.others, self.loaded = others, set()

    def routes(self):
        return [
            *super().routes(),
            web.get("/props", self.properties),
            web.get("/health", self.health),
            web.post("/completion", self.completion),
            web.post("/apply-template", self.apply_template),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.detokenize),
        ]

    def entries(self):
        entry = super().entries()[0] | {"meta": {"n_ctx": self.context_length, "n_ctx_train": 10**6}}
        return [entry | {"id": name} for name in (self.model, *self.others)]

    async def properties(self, request):
        self.loaded.update(request.query.getall("model", ()))
        vocabulary = self.vocabulary
        return web.json_response(
            {
                "chat_template": vocabulary.template,
                "chat_template_caps": {"supports_tools": "tools" in vocabulary.template},
                "bos_token": vocabulary.bos or "",
                "eos_token": vocabulary.eos,
            }
        )

    def error_frames(self, message):
        return [self.error_body(500, message)]

    def check_fit(self, prompt_ids, limit):
        if len(prompt_ids) >= self.context_length:
            message = f"request ({len(prompt_ids)} tokens) exceeds the available context size, try increasing it"
            raise Refused(400, message, type="exceed_context_size_error")

    def render(self, body):
        messages, variables = body["messages"], body.get("chat_template_kwargs", {})
        is_open = messages[-1]["role"] == "assistant"
        return self.vocabulary.render(messages, body.get("tools"), continue_final=is_open, **variables)

    async def apply_template(self, request):
        return web.json_response({"prompt": self.render(self.body(request)).removeprefix(self.vocabulary.bos or "")})

    async def tokenize(self, request):
        body = self.body(request)
        return web.json_response({"tokens": self.vocabulary.encode(body["content"], body.get("add_special", False))})

    async def detokenize(self, request):
        return web.json_response({"content": self.vocabulary.decode(self.body(request)["tokens"])})

    async def chat(self, request):
        body = self.body(request)
        parses = self.parser and body.get("tool_choice") != "none"
        return await self.generate_chat(request, self.render(body), keep_special=True, parses=parses)

    async def completion(self, request):
        body, vocabulary = request[SEEN].body, self.vocabulary
        prompt_ids = (
            vocabulary.encode(body["prompt"], add_special=True) if isinstance(body["prompt"], str) else body["prompt"]
        )
        self.check_fit(prompt_ids, None)
        hidden = vocabulary.special.keys() - body.get("preserved_tokens", [])

        def events(output):
            chunks = []
            for id, text in output.tokens:
                if text:  # A token that ends inside a character sends nothing.
                    chunks.append({"content": "" if text in hidden else text, "tokens": [id], "stop": False})
                    if logprobs := chat_logprobs({"logprobs": body.get("n_probs")}, [(id, text)]):
                        chunks[-1]["completion_probabilities"] = logprobs["content"]
            reason = {"stop": "eos", "length": "limit"}.get(output.finish, "none")
            counts = {"tokens_evaluated": len(prompt_ids), "tokens_predicted": len(output.tokens)}
            return chunks, [{"content": "", "stop": True, "stop_type": reason, "timings": {"cache_n": 0}, **counts}]

        return await self.generate(request, prompt_ids, events, limit=body.get("max_tokens"))
