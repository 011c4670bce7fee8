"""Routes that we have nothing to add to go to the upstream and back. Any other is closed until listed."""

from contextlib import suppress

from aiohttp import web

from engine_adapter import SALT_HEADER, Headers, Json, dumps, salted
from proxy.backends import Backend, Backends
from proxy.dialects.refusals import refuse_paths, refuse_templates
from proxy.errors import ApiError
from proxy.offload import loads_cancellably, offloaded
from proxy.server import body, slots
from proxy.server.relay import relay
from proxy.settings import Limits, Settings

_OPENAI_ROUTES = (
    *("/v1/completions", "/v1/embeddings", "/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
"""A server guards these as it does chat."""
_GENERATING = ("/generate", "/invocations", "/v1/chat/completions/batch", "/completion", "/completions", "/infill")
_SERVER_ROUTES = {
    "GET": (
        *("/version", "/ping", "/load", "/v1/loads", "/health_generate", "/is_sleeping", "/is_paused"),
        *("/model_info", "/get_model_info", "/tokenizer_info", "/api/version", "/api/tags"),
    ),
    "POST": (
        *("/ping", "/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/apply-template"),
        *("/v1/chat/completions/render", "/v1/completions/render", *_GENERATING),
        *("/classify", "/v1/classify", "/score", "/v1/score", "/pooling", "/encode", "/embedding", "/embeddings"),
        "/v2/embed",
    ),
}
"""None changes the server, or shows its command line or another caller's prompt. Some servers guard none of them."""


def routes(backends: Backends, settings: Settings) -> list[web.RouteDef]:
    relay = _Relay(backends, settings)
    opened = dict.fromkeys(path for backend in backends for path in backend.settings.pass_route)
    usual = [
        *(web.post(path, relay.openai) for path in _OPENAI_ROUTES),
        *(web.route(method, path, relay.guarded) for method, paths in _SERVER_ROUTES.items() for path in paths),
    ]
    return [web.route("*", path, relay.untouched) for path in opened] + [r for r in usual if r.path not in opened]


class _Relay:
    def __init__(self, backends: Backends, settings: Settings) -> None:
        self._backends, self._settings = backends, settings

    async def untouched(self, request: web.Request) -> web.StreamResponse:
        needs_the_name = any(backend.name for backend in self._backends)
        fields = await fields_if_json(request, self._settings) if needs_the_name else None
        backend, headers = await self._route(request, fields)
        if request.path in backend.settings.pass_route:
            return await self._send(request, backend, await renamed(fields, backend, headers))
        # Another model's table opened this path. For this model, the usual rules hold.
        if request.method == "POST" and request.path in _OPENAI_ROUTES:
            return await self.openai(request)
        if request.path in _SERVER_ROUTES.get(request.method, ()):
            return await self.guarded(request)
        raise web.HTTPNotFound

    async def openai(self, request: web.Request) -> web.StreamResponse:
        fields = await fields_if_json(request, self._settings)
        refuse_templates(fields or {})
        backend, headers = await self._route(request, fields)
        return await self._send(request, backend, await self._edited(request, fields, backend, headers))

    async def guarded(self, request: web.Request) -> web.StreamResponse:
        """Under chat's rules: the caller must have access to the model, and may name no template or path."""
        fields = await body.parsed(request, self._settings, is_rendered=False) if request[body.BYTES] else None
        backend, headers = await self._route(request, fields)
        await backend.upstream.authorize(headers)
        refuse_templates(fields or {})
        refuse_paths(fields or {})
        return await self._send(request, backend, await self._edited(request, fields, backend, headers))

    async def _route(self, request: web.Request, fields: Json | None) -> tuple[Backend, Headers]:
        name = (fields or {}).get("model") or request.query.get("model")
        backend = await self._backends.find(name if isinstance(name, str) else None)
        return backend, backend.headers(request[slots.CALLER_HEADERS])

    async def _edited(
        self, request: web.Request, fields: Json | None, backend: Backend, headers: Headers
    ) -> Json | None:
        """A key's prompts are kept apart on every route that generates, unless nothing may be changed."""
        edited = await renamed(fields, backend, headers)
        if self._settings.shadow:
            return edited
        fills_the_cache = request.path == "/v1/completions" or request.path in _GENERATING
        if fills_the_cache and SALT_HEADER in headers and (await backend.upstream.engine(headers)).abilities.salts:
            return salted(edited or fields or await body.parsed(request, self._settings, is_rendered=False), headers)
        return edited

    async def _send(self, request: web.Request, backend: Backend, edited: Json | None) -> web.StreamResponse:
        path = request.rel_url.raw_path_qs
        if request.path in _OPENAI_ROUTES and path.startswith("/v1/"):
            engine = await backend.upstream.engine(backend.headers(request[slots.CALLER_HEADERS]))
            path = engine.prefix + path.removeprefix("/v1")
        return await relay(request, backend, path, request[body.BYTES] if edited is None else dumps(edited))


async def fields_if_json(request: web.Request, limits: Limits) -> Json | None:
    """For a body that the server is to judge. It may be a form or a sound file."""
    if request.content_type.startswith("multipart/") and request[body.BYTES].startswith(b"--"):
        return None
    try:
        return await body.parsed(request, limits, is_rendered=False)
    except ApiError as error:
        if error.code != "invalid_json":
            raise
    # Some servers read what we refuse, such as NaN. If this fails too, they cannot read a template in it either.
    with suppress(ValueError, RecursionError):
        fields = await offloaded(lambda: loads_cancellably(request[body.BYTES]), size=len(request[body.BYTES]))
        return fields if isinstance(fields, dict) else None
    return None


async def renamed(fields: Json | None, backend: Backend, headers: Headers) -> Json | None:
    """The fields with the upstream's own name for a config file's model. None if they can go as they are."""
    if backend.name is None or not fields or "model" not in fields:
        return None
    name = (await backend.gateway.choose(backend.model_for(None), headers)).name
    return None if fields["model"] == name else fields | {"model": name}
