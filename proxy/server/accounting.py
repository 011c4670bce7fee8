"""Every request gets an id, an answer in its own dialect whatever goes wrong, one log line and one count."""

import logging
import re
import time
from uuid import uuid4

from aiohttp import web
from aiohttp.hdrs import METH_ALL
from aiohttp.typedefs import Handler, Middleware

from proxy.errors import ApiError, TurnFailure
from proxy.server import slots
from proxy.server.exchange import error_response
from proxy.server.leak_warnings import LeakWarnings
from proxy.server.metrics import Metrics
from proxy.server.outcome import Outcome
from proxy.tracing import Trace, request_span

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""nginx's status for it. It is counted and logged, never sent."""
_CALLERS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_HEADERS_SENT = web.RequestKey("headers_sent", bool)


def accounting(metrics: Metrics) -> Middleware:
    leak_warnings = LeakWarnings()

    def settle(request: web.Request, outcome: Outcome) -> None:
        metrics.record(outcome)
        fields = {"id": request[slots.REQUEST_ID], "method": request.method, **outcome.log_fields()}
        log.info("request", extra={"fields": fields})
        leak_warnings.record(outcome, request[slots.REQUEST_ID])
        # Both hold the prompt, and the request may live on: on an idle connection, or in a cycle with a traceback.
        request.pop(slots.JOB, None)
        request.pop(slots.ERROR, None)

    @web.middleware
    async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
        arrival, status = time.monotonic(), CLIENT_LEFT
        given = request.headers.get("X-Request-Id", "")
        request[slots.REQUEST_ID] = given if _CALLERS_ID.fullmatch(given) else f"req_{uuid4().hex}"
        resource = request.match_info.route.resource
        method = request.method if request.method in METH_ALL else "HTTP"
        with request_span(f"{method} {resource.canonical}" if resource else method, request.headers) as trace:
            try:
                response = await handler(request)
                status = response.status
                return response
            finally:
                outcome = Outcome.of(request, status, arrival)
                _describe(trace, method, request[slots.REQUEST_ID], outcome)
                settle(request, outcome)

    return account


def _describe(trace: Trace, method: str, request_id: str, outcome: Outcome) -> None:
    if not trace.is_recording:
        return
    faults = {"repairs": outcome.repairs, "dropped": outcome.dropped, "leaks": outcome.leaks}
    trace.set(
        {
            "http.request.method": method,
            "http.route": outcome.route,
            "http.response.status_code": outcome.status,
            "gen_ai.response.model": outcome.base_model,
            "gen_ai.response.finish_reasons": list(outcome.finishes.elements()) or None,
            "tokensieve.request_id": request_id,
            **{f"tokensieve.{name}": sorted(kinds) for name, kinds in faults.items() if kinds},
        }
    )
    if outcome.status >= 500 or isinstance(outcome.error, TurnFailure):
        trace.fail(outcome.log_fields().get("error") or str(outcome.status))


async def label(request: web.Request, response: web.StreamResponse) -> None:
    request[_HEADERS_SENT] = True
    if request_id := request.get(slots.REQUEST_ID):
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = request_id  # OpenAI's name, and Anthropic's
    if response.status == 401:
        response.headers.setdefault("WWW-Authenticate", "Bearer")


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Exception as caught:
        if isinstance(caught, ConnectionError) and (request.transport is None or request.transport.is_closing()):
            return web.Response(status=CLIENT_LEFT)
        request[slots.ERROR] = _as_api_error(request, caught)
        if request.get(_HEADERS_SENT) and request.transport:
            request.transport.abort()  # a broken reply must not look whole
        return error_response(request, request[slots.ERROR])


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
    request_id = request.get(slots.REQUEST_ID)
    log.error("unexpected error", exc_info=error, extra={"fields": {"id": request_id}})
    return ApiError(500, f"Internal error. The server's log has more, under {request_id}.", code="internal_error")
