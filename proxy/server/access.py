"""Who may call us, and which of a caller's headers go upstream. Our own keys never leave this process."""

from hashlib import sha256

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_adapter import SALT_HEADER
from proxy.errors import ApiError
from proxy.server import request_keys
from proxy.settings import Settings
from proxy.tracing import propagated

_CREDENTIALS = ("authorization", "x-api-key")
_HOP_BY_HOP = frozenset({"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"})
_HANDLED_HERE = frozenset({"host", "expect", "origin"})
_NOT_FORWARDED = _HOP_BY_HOP | _HANDLED_HERE
_NOT_FORWARDED_PREFIXES = ("proxy-", "content-", "accept")


def _fingerprint(header: str) -> bytes:
    """Keys are compared by their hashes, so that the time taken reveals nothing about them."""
    key = header[7:] if header[:7].lower() == "bearer " else header
    return sha256(key.strip().encode(errors="replace")).digest()


def _forwarded_headers(request: web.Request) -> dict[str, str]:
    """The caller's headers that go upstream, with names in lower case and repeated headers joined."""
    named = {name.strip() for name in ",".join(request.headers.getall("Connection", ())).lower().split(",")}
    headers: dict[str, str] = {}
    for spelled, value in request.headers.items():
        name = spelled.lower()
        if name in _NOT_FORWARDED or name in named or name.startswith(_NOT_FORWARDED_PREFIXES):
            continue
        if not value.isascii():  # HTTP gives other bytes no meaning, and client libraries refuse them.
            continue
        separator = "; " if name == "cookie" else ", "
        headers[name] = headers[name] + separator + value if name in headers else value
    return headers


class ApiKeys:
    """The middleware for --api-key. It also works out the headers that go upstream."""

    def __init__(self, settings: Settings) -> None:
        self._ours = {_fingerprint(key) for key in settings.api_key}

    def has_our_key(self, request: web.Request) -> bool:
        """Whether the caller sent one of our keys. This is for the routes that skip the middleware."""
        return bool(self._matching(_forwarded_headers(request)))

    def _matching(self, headers: dict[str, str]) -> set[bytes]:
        return self._ours & {_fingerprint(headers.get(name, "")) for name in _CREDENTIALS}

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = _forwarded_headers(request)
        if self._ours:
            matched = self._matching(headers)
            if not matched:
                message = "Missing or wrong API key. Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
                raise ApiError(401, message, code="invalid_api_key")
            headers = {name: value for name, value in headers.items() if _fingerprint(value) not in self._ours}
            # Each key gets a prompt cache of its own, so that timing reveals nothing of another key's prompts.
            headers[SALT_HEADER] = sha256(b"cache salt" + min(matched)).hexdigest() + headers.get(SALT_HEADER, "")
        if key := headers.get("x-api-key"):
            # Anthropic's clients send only this header, and the routes that we call read only the other.
            headers.setdefault("authorization", f"Bearer {key}")
        request[request_keys.CALLER_HEADERS] = propagated(headers)
        return await handler(request)


class Origins:
    """The middleware for --allow-origin.

    We serve no pages, so every request with an `Origin` is cross-origin, even if DNS rebinding makes it look like ours.
    """

    def __init__(self, settings: Settings) -> None:
        self._allowed = frozenset(settings.allow_origin)

    def _allows(self, origin: str) -> bool:
        return "*" in self._allowed or origin.lower() in self._allowed

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        if origin is None:
            return await handler(request)
        if not self._allows(origin):
            raise ApiError(403, "Requests from this origin are refused (--allow-origin).", code="origin_not_allowed")
        if request.method == "OPTIONS":
            permitted = {
                "Access-Control-Allow-Methods": "GET, POST, DELETE",
                "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
                "Access-Control-Max-Age": "600",
            }
            return web.Response(status=204, headers=permitted)
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("Origin")
        if origin is not None and self._allows(origin):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers.add("Vary", "Origin")
