"""Routes that we add nothing to are relayed to the upstream. Any other is closed unless --pass-route opens it."""

from contextlib import suppress

from aiohttp import web

from engine_adapter import SALT_HEADER, Headers, Json, dumps, salted
from proxy.backends import Backend, Backends
from proxy.dialects.refusals import refuse_paths, refuse_templates
from proxy.errors import ApiError
from proxy.offload import loads_cancellably, offloaded
from proxy.server import body, request_keys
from proxy.server.relay import relay
from proxy.settings import Limits, Settings

_OPENAI_ROUTES = (
    *("/v1/completions", "/v1/embeddings", "/v1/audio/speech", "/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/rerank", "/v1/rerank", "/v2/rerank"),
)
"""A server checks the caller's key on these routes, as it does on its chat route."""
_GENERATING_ROUTES = (
    "/generate",
    "/invocations",
    "/v1/chat/completions/batch",
    "/completion",
    "/completions",
    "/infill",
)
_SERVER_ROUTES = {
    "GET": (
        *("/version", "/ping", "/load", "/v1/loads", "/health_generate", "/is_sleeping", "/is_paused"),
        *("/model_info", "/get_model_info", "/tokenizer_info", "/api/version", "/api/tags"),
    ),
    "POST": (
        *("/ping", "/tokenize", "/detokenize", "/v1/tokenize", "/v1/detokenize", "/apply-template"),
        *("/v1/chat/completions/render", "/v1/completions/render", *_GENERATING_ROUTES),
        *("/classify", "/v1/classify", "/score", "/v1/score", "/pooling", "/encode", "/embedding", "/embeddings"),
        "/v2/embed",
    ),
}
"""Servers' own routes that are safe to open: none changes the server, or shows its command line or another caller's
prompt. Some servers check no key on them."""


def routes(backends: Backends, settings: Settings) -> list[web.RouteDef]:
    handlers = _PassthroughRoutes(backends, settings)
    opened = dict.fromkeys(path for backend in backends for path in backend.settings.pass_route)
    usual = [
        *(web.post(path, handlers.openai_route) for path in _OPENAI_ROUTES),
        *(web.route(method, path, handlers.server_route) for method, paths in _SERVER_ROUTES.items() for path in paths),
    ]
    return [
        *(web.route("*", path, handlers.opened_route) for path in opened),
        *(route for route in usual if route.path not in opened),
    ]


class _PassthroughRoutes:
    """The handlers of the relayed routes, one for each kind of route."""

    def __init__(self, backends: Backends, settings: Settings) -> None:
        self._backends, self._settings = backends, settings

    async def opened_route(self, request: web.Request) -> web.StreamResponse:
        """For a route in --pass-route. Nothing is checked, and only the model's name may be changed."""
        needs_model_name = any(backend.name for backend in self._backends)
        fields = await fields_if_json(request, self._settings) if needs_model_name else None
        backend, headers = await self._resolve_backend(request, fields)
        if request.path in backend.settings.pass_route:
            return await self._send(request, backend, await with_upstream_name(fields, backend, headers))
        # Another model's table opened this path. For this model, the usual rules hold.
        if request.method == "POST" and request.path in _OPENAI_ROUTES:
            return await self.openai_route(request)
        if request.path in _SERVER_ROUTES.get(request.method, ()):
            return await self.server_route(request)
        raise web.HTTPNotFound

    async def openai_route(self, request: web.Request) -> web.StreamResponse:
        fields = await fields_if_json(request, self._settings)
        refuse_templates(fields or {})
        backend, headers = await self._resolve_backend(request, fields)
        return await self._send(request, backend, await self._edit_fields(request, fields, backend, headers))

    async def server_route(self, request: web.Request) -> web.StreamResponse:
        """The chat route's rules apply: the upstream must accept the caller, who may name no template or file."""
        fields = await body.read_json(request, self._settings, is_rendered=False) if request[body.BYTES] else None
        backend, headers = await self._resolve_backend(request, fields)
        await backend.upstream.authorize(headers)
        refuse_templates(fields or {})
        refuse_paths(fields or {})
        return await self._send(request, backend, await self._edit_fields(request, fields, backend, headers))

    async def _resolve_backend(self, request: web.Request, fields: Json | None) -> tuple[Backend, Headers]:
        name = (fields or {}).get("model") or request.query.get("model")
        backend = await self._backends.find(name if isinstance(name, str) else None)
        return backend, backend.headers(request[request_keys.CALLER_HEADERS])

    async def _edit_fields(
        self, request: web.Request, fields: Json | None, backend: Backend, headers: Headers
    ) -> Json | None:
        """The body with the upstream's name for the model and the caller's cache salt, or None if it needs neither.

        The salt keeps each key's prompts apart in the server's cache. Shadow mode adds none, since it changes nothing.
        """
        edited = await with_upstream_name(fields, backend, headers)
        if self._settings.shadow:
            return edited
        fills_the_cache = request.path == "/v1/completions" or request.path in _GENERATING_ROUTES
        if (
            fills_the_cache
            and SALT_HEADER in headers
            and (await backend.upstream.engine(headers)).abilities.takes_cache_salt
        ):
            return salted(edited or fields or await body.read_json(request, self._settings, is_rendered=False), headers)
        return edited

    async def _send(self, request: web.Request, backend: Backend, edited: Json | None) -> web.StreamResponse:
        path = request.rel_url.raw_path_qs
        if request.path in _OPENAI_ROUTES and path.startswith("/v1/"):
            engine = await backend.upstream.engine(backend.headers(request[request_keys.CALLER_HEADERS]))
            path = engine.prefix + path.removeprefix("/v1")
        return await relay(request, backend, path, request[body.BYTES] if edited is None else dumps(edited))


async def fields_if_json(request: web.Request, limits: Limits) -> Json | None:
    """The body's fields, or None if it is not a JSON object. A form or an audio file is for the server to judge."""
    if request.content_type.startswith("multipart/") and request[body.BYTES].startswith(b"--"):
        return None
    try:
        return await body.read_json(request, limits, is_rendered=False)
    except ApiError as error:
        if error.code != "invalid_json":
            raise
    # Some servers accept JSON that we refuse, such as NaN, so a template could hide in it. Parse it leniently too.
    with suppress(ValueError, RecursionError):
        fields = await offloaded(lambda: loads_cancellably(request[body.BYTES]), size=len(request[body.BYTES]))
        return fields if isinstance(fields, dict) else None
    return None


async def with_upstream_name(fields: Json | None, backend: Backend, headers: Headers) -> Json | None:
    """The fields with the upstream's own name for a config file's model. None if they can go as they are."""
    if backend.name is None or not fields or "model" not in fields:
        return None
    name = (await backend.gateway.choose(backend.model_for(None), headers)).name
    return None if fields["model"] == name else fields | {"model": name}
