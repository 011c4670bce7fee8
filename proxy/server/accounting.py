"""Every request gets an id and a trace span, and when it ends, one log line and one count in the metrics."""

import logging
import re
import time
from uuid import uuid4

from aiohttp import web
from aiohttp.hdrs import METH_ALL
from aiohttp.typedefs import Handler, Middleware
from cachetools import TTLCache

from proxy.errors import TurnFailure
from proxy.server import request_keys
from proxy.server.error_replies import CLIENT_LEFT
from proxy.server.metrics import Metrics
from proxy.server.request_summary import RequestSummary
from proxy.tracing import Trace, request_span

log = logging.getLogger(__name__)

_VALID_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
"""A caller's own id is kept only if it is safe in a log line, a header and a capture's file name."""
_LEAK_WARNING_SECONDS = 600
_LEAK_DESCRIPTIONS = {"call": "something shaped like a tool call", "special_token": "one of the model's special tokens"}


def middleware(metrics: Metrics) -> Middleware:
    leak_warnings = _LeakWarnings()

    def record(request: web.Request, summary: RequestSummary) -> None:
        metrics.record(summary)
        fields = {"id": request[request_keys.REQUEST_ID], "method": request.method, **summary.log_fields()}
        log.info("request", extra={"fields": fields})
        leak_warnings.record(summary, request[request_keys.REQUEST_ID])
        # Both hold the prompt, and an idle connection or a traceback may keep the request alive.
        request.pop(request_keys.JOB, None)
        request.pop(request_keys.ERROR, None)

    @web.middleware
    async def account(request: web.Request, handler: Handler) -> web.StreamResponse:
        arrival = time.monotonic()
        status = CLIENT_LEFT  # It stays so if the handler is cancelled.
        given = request.headers.get("X-Request-Id", "")
        request[request_keys.REQUEST_ID] = given if _VALID_REQUEST_ID.fullmatch(given) else f"req_{uuid4().hex}"
        resource = request.match_info.route.resource
        method = request.method if request.method in METH_ALL else "HTTP"
        with request_span(f"{method} {resource.canonical}" if resource else method, request.headers) as trace:
            try:
                response = await handler(request)
                status = response.status
                return response
            finally:
                summary = RequestSummary.of(request, status, arrival)
                _describe_in_span(trace, method, request[request_keys.REQUEST_ID], summary)
                record(request, summary)

    return account


def _describe_in_span(trace: Trace, method: str, request_id: str, summary: RequestSummary) -> None:
    if not trace.is_recording:
        return
    counts = {"repairs": summary.repairs, "dropped": summary.dropped, "leaks": summary.leaks}
    trace.set(
        {
            "http.request.method": method,
            "http.route": summary.route,
            "http.response.status_code": summary.status,
            "gen_ai.response.model": summary.base_model,
            "gen_ai.response.finish_reasons": list(summary.finishes.elements()) or None,
            "tokensieve.request_id": request_id,
            **{f"tokensieve.{name}": sorted(kinds) for name, kinds in counts.items() if kinds},
        }
    )
    if summary.status >= 500 or isinstance(summary.error, TurnFailure):
        trace.fail(summary.log_fields().get("error") or str(summary.status))


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if request_id := request.get(request_keys.REQUEST_ID):
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = request_id  # OpenAI's name, and Anthropic's


class _LeakWarnings:
    """Warns the operator that replies hold markup, at most once in a while for each format and kind of leak."""

    def __init__(self) -> None:
        self._recent = TTLCache[tuple[str | None, str], bool](maxsize=256, ttl=_LEAK_WARNING_SECONDS)

    def record(self, summary: RequestSummary, request_id: str) -> None:
        for kind in summary.leaks:
            if (summary.format, kind) not in self._recent:
                self._recent[summary.format, kind] = True
                fields = {"id": request_id, "model": summary.model, "format": summary.format, "leak": kind}
                log.warning(
                    "A reply's content holds %s, so the format may be wrong. Name another with --format, or print "
                    "this one with `tokensieve formats`, mend it, and pass it as --format FILE.",
                    _LEAK_DESCRIPTIONS[kind],
                    extra={"fields": fields},
                )
