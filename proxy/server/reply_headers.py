"""The upstream's headers on our replies. Routers read its load from them, and clients their rate limits."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.server import slots

_NEVER = ("connection", "keep-alive", "proxy-", "te", "trailer", "transfer-encoding", "upgrade", "access-control-")
"""Hop-by-hop headers, and the upstream's word on origins, which are ours to allow. A final hyphen marks a prefix."""
_ABOUT_THE_BODY = (
    *("content-type", "content-length", "content-encoding", "content-language", "content-location", "content-range"),
    *("content-md5", "content-digest", "repr-digest", "digest", "etag", "last-modified", "location", "date"),
)
_OF_THE_GENERATION = web.RequestKey("generation_headers", list)


def end_to_end(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    pairs = list(headers)
    named = {part.strip().lower() for name, value in pairs if name.lower() == "connection" for part in value.split(",")}
    return [(name, value) for name, value in pairs if not (name.lower() in named or _is_never_relayed(name.lower()))]


@web.middleware
async def remember(request: web.Request, handler: Handler) -> web.StreamResponse:
    """An unstreamed reply, or an error, is sent after the job has been let go."""
    try:
        return await handler(request)
    finally:
        request[_OF_THE_GENERATION] = _of_the_generation(request)


async def label(request: web.Request, response: web.StreamResponse) -> None:
    """We write the body, so what describes it is ours, and so is any header that we have set."""
    ours = {*map(str.lower, response.headers), *_ABOUT_THE_BODY}
    for name, value in end_to_end(request.get(_OF_THE_GENERATION) or _of_the_generation(request)):
        if name.lower() not in ours and value.isascii() and value.isprintable():
            response.headers.add(name, value)


def _of_the_generation(request: web.Request) -> list[tuple[str, str]]:
    job = request.get(slots.JOB)
    return list(job.reply_info.headers) if job else []


def _is_never_relayed(name: str) -> bool:
    return any(name.startswith(each) if each.endswith("-") else name == each for each in _NEVER)
