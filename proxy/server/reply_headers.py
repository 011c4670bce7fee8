"""Copies the upstream's headers to our replies. Routers read its load from them, and clients their rate limits."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.server import request_keys
from proxy.settings import Settings

_NEVER_RELAYED = (
    "connection",
    "keep-alive",
    "proxy-",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "access-control-",
)
"""Hop-by-hop headers, and CORS headers, since we decide which origins are allowed. A final hyphen marks a prefix."""
_BODY_HEADERS = (
    *("content-type", "content-length", "content-encoding", "content-language", "content-location", "content-range"),
    *("content-md5", "content-digest", "repr-digest", "digest", "etag", "last-modified", "location", "date"),
)
_IMPERSONAL = (*_BODY_HEADERS, "cache-control", "retry-after", "x-request-id", "endpoint-load-metrics")
"""Only these pass if the request used the operator's key. Others may hold that account's session or spending."""
_UPSTREAM_HEADERS = web.RequestKey("upstream_headers", list)


def passed_on(headers: Iterable[tuple[str, str]], settings: Settings) -> list[tuple[str, str]]:
    """Those of the upstream's reply headers that the caller may have."""
    pairs = [pair for pair in headers if pair[0].lower() in _IMPERSONAL or not settings.lends_upstream_key]
    named = {part.strip().lower() for name, value in pairs if name.lower() == "connection" for part in value.split(",")}
    return [(name, value) for name, value in pairs if not (name.lower() in named or _is_never_relayed(name.lower()))]


@web.middleware
async def remember(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Save the upstream's headers, because an unstreamed reply or an error is sent after the job has been dropped."""
    try:
        return await handler(request)
    finally:
        request[_UPSTREAM_HEADERS] = _upstream_headers(request)


async def add_upstream_headers(request: web.Request, response: web.StreamResponse) -> None:
    """Skips any header that we have set, and those that describe the body, since we wrote the body."""
    ours = {*map(str.lower, response.headers), *_BODY_HEADERS}
    for name, value in request.get(_UPSTREAM_HEADERS) or _upstream_headers(request):
        if name.lower() not in ours and value.isascii() and value.isprintable():
            response.headers.add(name, value)


def _upstream_headers(request: web.Request) -> list[tuple[str, str]]:
    job = request.get(request_keys.JOB)
    return passed_on(job.reply_info.headers, job.settings) if job else []


def _is_never_relayed(name: str) -> bool:
    return any(name.startswith(each) if each.endswith("-") else name == each for each in _NEVER_RELAYED)
