"""Whatever goes wrong, the client gets an error in its own dialect, and never a broken reply that looks whole."""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_adapter import Json, dumps
from proxy.dialects.error_bodies import anthropic_error, openai_error
from proxy.errors import ApiError, TurnFailure
from proxy.server import request_keys

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""nginx's status for a client that has left. It is counted and logged, never sent."""
_HEADERS_SENT = web.RequestKey("headers_sent", bool)


def json_response(data: Json, status: int = 200) -> web.Response:
    return web.Response(body=dumps(data), status=status, content_type="application/json")


async def on_headers_sent(request: web.Request, response: web.StreamResponse) -> None:
    request[_HEADERS_SENT] = True
    if response.status == 401:
        response.headers.setdefault("WWW-Authenticate", "Bearer")


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as caught:
        if isinstance(caught, ConnectionError) and (request.transport is None or request.transport.is_closing()):
            return web.Response(status=CLIENT_LEFT)
        request[request_keys.ERROR] = _as_api_error(request, caught)
        if request.get(_HEADERS_SENT) and request.transport:
            request.transport.abort()  # It is too late for an error reply, and the broken one must not look whole.
        return _error_response(request, request[request_keys.ERROR])


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    shape = anthropic_error if request.path.startswith("/v1/messages") else openai_error
    response = json_response(shape(error), error.status)
    if isinstance(error, TurnFailure):
        response.headers["x-should-retry"] = "false"
    if error.retry_after:
        response.headers["Retry-After"] = error.retry_after
    return response


def _as_api_error(request: web.Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case web.HTTPRequestEntityTooLarge():
            message = f"The request body is over the limit of {request.client_max_size} bytes (--max-body-bytes)."
            return ApiError(413, message, code="request_too_large")
        case web.HTTPNotFound() if request.path.startswith(("/chat/", "/responses", "/messages", "/models", "/v1/v1/")):
            advice = "The base URL ends in /v1 for OpenAI's clients, and has no /v1 for Anthropic's."
            return ApiError(404, f"Not Found: {request.method} {request.rel_url.raw_path}. {advice}")
        case web.HTTPNotFound() if request.match_info.http_exception:
            advice = "If the upstream has this route, open it with --pass-route."
            return ApiError(404, f"Not Found: {request.method} {request.rel_url.raw_path}. {advice}")
        case web.HTTPException():
            return ApiError(error.status, f"{error.reason}: {request.method} {request.rel_url.raw_path}")
        case web.RequestPayloadError():
            return ApiError(400, "The request body is cut off, or its chunks are malformed.")
    request_id = request.get(request_keys.REQUEST_ID)
    log.error("unexpected error", exc_info=error, extra={"fields": {"id": request_id}})
    return ApiError(500, f"Internal error. The server's log has more, under {request_id}.", code="internal_error")
