"""What the middleware and the handlers leave on an HTTP request for each other."""

from typing import TYPE_CHECKING, NamedTuple

from aiohttp import web
from multidict import CIMultiDict

from engine_adapter import Headers
from proxy.errors import ApiError

if TYPE_CHECKING:
    from proxy.job import Job
    from proxy.server.shadow.verdict import Verdict


class Head(NamedTuple):
    status: int
    headers: CIMultiDict[str]


REQUEST_ID = web.RequestKey("request_id", str)

CALLER_HEADERS: web.RequestKey[Headers] = web.RequestKey("caller_headers")
"""The end-to-end headers, for `Backend.headers`. They hold no key of ours, and no `Content-*` or `Accept*`."""

MODEL = web.RequestKey("model", str)
"""The config file's name for the model, once the request has been routed."""

JOB: "web.RequestKey[Job]" = web.RequestKey("job")
"""Set once the request is prepared."""

RELAYED_HEAD = web.RequestKey("relayed_head", Head)
"""Of the upstream's reply, once it is being relayed. It has only the end-to-end headers."""

SHADOW: "web.RequestKey[Verdict]" = web.RequestKey("shadow")
"""Set in shadow mode, on the routes whose replies are checked."""

ERROR = web.RequestKey("error", ApiError)
"""Set on any failure, also one that was reported inside a stream."""
