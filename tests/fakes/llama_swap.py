"""llama-swap in front of llama.cpp: few routes of its own, and the rest under `/upstream/MODEL`."""

from aiohttp import web

from tests.fakes.llamacpp import FakeLlamaCpp
from tests.fakes.server import SEEN, Refused


class FakeLlamaSwap(FakeLlamaCpp):
    """llama-swap. `hidden` are names that work but are not listed, and `command` is what it runs for every model."""

    public = ("/health",)

    def __init__(self, folder, *, hidden=(), **options):
        super().__init__(folder, **options)
        self.hidden, self.command = hidden, "llama-server -m first.gguf"

    def routes(self):
        return [
            web.get("/v1/models", self.models),
            web.get("/health", self.health),
            web.get("/running", self.running),
            web.get("/api/version", self.version),
            web.post("/v1/chat/completions", self.chat),
            web.get("/upstream/{model:.+}/v1/models", self.own_models),
            web.get("/upstream/{model:.+}/props", self.own_properties),
        ]

    def entries(self):
        return [{"id": name, "object": "model", "owned_by": "llama-swap"} for name in (self.model, *self.others)]

    def body(self, request):
        self._load(request[SEEN].body["model"])
        return request[SEEN].body

    async def version(self, _):
        return web.json_response({"version": "226", "commit": "0", "build_date": "unknown"})

    async def running(self, _):
        return web.json_response({"running": [{"model": name, "cmd": self.command} for name in self.loaded]})

    async def own_models(self, request):
        self._load(request.match_info["model"])
        return web.json_response({"data": [{"id": "model.gguf", "owned_by": "llamacpp"}]})

    async def own_properties(self, request):
        self._load(request.match_info["model"])
        template = self.vocabulary.template
        return web.json_response(
            {
                "chat_template": template,
                "chat_template_caps": {"supports_tools": "tools" in template},
                "default_generation_settings": {"n_ctx": self.context_length},
                "bos_token": self.vocabulary.bos or "",
            }
        )

    def _load(self, name):
        if name not in (self.model, *self.others, *self.hidden):
            raise Refused(404, "model not found")
        self.loaded.add(name)
