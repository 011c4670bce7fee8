"""Copies the upstream's headers to our replies. Routers read its load from them, and clients their rate limits."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.server import request_keys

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
_UPSTREAM_HEADERS = web.RequestKey("upstream_headers", list)


def end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """The headers that a proxy may pass on."""
    pairs = list(headers)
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
    for name, value in end_to_end(request.get(_UPSTREAM_HEADERS) or _upstream_headers(request)):
        if name.lower() not in ours and value.isascii() and value.isprintable():
            response.headers.add(name, value)


def _upstream_headers(request: web.Request) -> list[tuple[str, str]]:
    job = request.get(request_keys.JOB)
    return list(job.reply_info.headers) if job else []


def _is_never_relayed(name: str) -> bool:
    return any(name.startswith(each) if each.endswith("-") else name == each for each in _NEVER_RELAYED)
