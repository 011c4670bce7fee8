"""What the middleware and the handlers leave on an HTTP request for each other."""

from typing import TYPE_CHECKING

from aiohttp import web

from engine_adapter.contract import Headers
from proxy.errors import ApiError

if TYPE_CHECKING:
    from proxy.gateway import Job

REQUEST_ID = web.RequestKey("request_id", str)

CALLER_HEADERS: web.RequestKey[Headers] = web.RequestKey("caller_headers")
"""The end-to-end headers, for `Backend.headers`. They hold no key of ours, and no `Content-*` or `Accept*`."""

MODEL = web.RequestKey("model", str)
"""The config file's name for the model, once the request has been routed."""

JOB: "web.RequestKey[Job]" = web.RequestKey("job")
"""Set once the request is prepared."""

ERROR = web.RequestKey("error", ApiError)
"""Set on any failure, also one that was reported inside a stream."""
