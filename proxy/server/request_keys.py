"""The keys under which the middleware and the handlers leave values on an HTTP request for each other."""

from typing import TYPE_CHECKING, NamedTuple

from aiohttp import web
from multidict import CIMultiDict

from engine_adapter import Headers
from proxy.errors import ApiError

if TYPE_CHECKING:
    from proxy.job import Job
    from proxy.server.shadow.check import ShadowCheck


class ResponseHead(NamedTuple):
    """The status and the end-to-end headers of an upstream's reply."""

    status: int
    headers: CIMultiDict[str]


REQUEST_ID = web.RequestKey("request_id", str)

CALLER_HEADERS: web.RequestKey[Headers] = web.RequestKey("caller_headers")
"""The caller's end-to-end headers, for `Backend.headers`. They hold no key of ours, and no `Content-*` or `Accept*`."""

MODEL = web.RequestKey("model", str)
"""The config file's name for the model, once the request has been routed."""

JOB: "web.RequestKey[Job]" = web.RequestKey("job")
"""Set once the request is prepared."""

RELAYED_HEAD = web.RequestKey("relayed_head", ResponseHead)
"""Set once an upstream's reply is being relayed."""

SHADOW: "web.RequestKey[ShadowCheck]" = web.RequestKey("shadow")
"""Set in shadow mode, on the routes whose replies are checked."""

ERROR = web.RequestKey("error", ApiError)
"""Set on any failure, also one that was reported inside a stream."""
