"""How a request ended, in counts and fixed words. Logs, metrics and spans see only this, so they can leak no text."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from engine_adapter import CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE, EngineError
from proxy.errors import ApiError
from proxy.job import Job
from proxy.reply import Report
from proxy.server import request_keys
from proxy.server.shadow.check import ShadowCheck

_KNOWN_ENGINE_CODES = {CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE}
_KNOWN_ENGINE_CODES |= {"model_not_found", "overloaded", "unsupported_parameter"}
# The start of an error's `param` that no client can have written. A key after the first name may be the client's own,
# as in `metadata.secret`. A key after an index, as in `input[0].content`, is always a field that we read.
_SAFE_PARAM = re.compile(r"[a-z_]{1,40}(\[[0-9]{1,9}\](\.[a-z_]{1,40})?){0,8}(?=[.\[]|\Z)")


@dataclass(slots=True)
class RequestSummary:
    """One request that has ended. The counters are sums over its choices."""

    route: str
    """The route's pattern, such as `/v1/responses/{id}`, and not the path that was asked for."""
    status: int
    """If there was an error, this is its status, even when a 200 had already been sent."""
    seconds: float
    error: ApiError | None
    model: str | None = None
    base_model: str | None = None
    """A name from the config file or the server's list, and never one that a client made up."""
    format: str | None = None
    first_token_seconds: float | None = None
    tokens: Counter[str] = field(default_factory=Counter)
    finishes: Counter[str] = field(default_factory=Counter)
    repairs: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    recoveries: Counter[str] = field(default_factory=Counter)
    leaks: Counter[str] = field(default_factory=Counter)
    shadow: str | None = None
    """In shadow mode, the check's `ShadowResult`. The next two fields are the check's too."""
    faults: Sequence[str] = ()
    would_refuse: ApiError | None = None

    @classmethod
    def of(cls, request: web.Request, status: int, arrival: float) -> Self:
        resource = request.match_info.route.resource
        error = request.get(request_keys.ERROR)
        route = resource.canonical if resource else "other"
        summary = cls(route, error.status if error else status, time.monotonic() - arrival, error)
        # The check is popped because it holds the reply, and an idle connection keeps its last request alive.
        if check := request.pop(request_keys.SHADOW, None):
            summary._add_shadow(check, request.get(request_keys.RELAYED_HEAD), arrival)
        elif (job := request.get(request_keys.JOB)) is not None:
            summary._add_job(job, arrival)
        else:
            summary.base_model = request.get(request_keys.MODEL)
        return summary

    def _add_job(self, job: Job, arrival: float) -> None:
        self.model, self.base_model, self.format = job.model, job.base_model, job.format.name
        if not self.error and all(report.finish for report in job.reports):
            self.status = 200  # Not 499: an SDK hangs up as soon as it has the last event.
        firsts = (report.first_token_at - arrival for report in job.reports if report.first_token_at is not None)
        self.first_token_seconds = min(firsts, default=None)
        for report in job.reports:
            self._add_report(report)

    def _add_report(self, report: Report) -> None:
        """Add what one choice's turn reported."""
        usage = report.usage
        # The choices share one prompt, so `|=` keeps the largest count and not the sum.
        self.tokens |= Counter(prompt=usage.prompt_tokens, cached=usage.cached_tokens)
        self.tokens += Counter(completion=usage.completion_tokens, reasoning=usage.reasoning_tokens)
        self.repairs += report.repairs
        self.dropped += report.dropped
        self.recoveries += report.recoveries
        if report.finish:
            self.finishes[report.finish] += 1
        if report.leak:
            self.leaks[report.leak] += 1

    def _add_shadow(self, check: ShadowCheck, head: request_keys.ResponseHead | None, arrival: float) -> None:
        reply = check.reply
        self.shadow = check.result
        self.faults = check.findings.kinds
        self.would_refuse = check.refusal
        self.model = self.base_model = check.model
        self.format = check.checker.model.format.name if check.checker else None
        usage = Counter(prompt=reply.prompt_tokens or 0, completion=reply.completion_tokens or 0)
        self.tokens = +usage  # The plus sign drops counts of zero.
        if check.reply_ended_at is not None:
            self.seconds = check.reply_ended_at - arrival
        if head and reply.is_whole and not self.error:
            self.status = head.status

    def log_fields(self) -> dict[str, Any]:
        """The fields of the request's log line. Those with no value are left out."""
        first, refusal = self.first_token_seconds, self.would_refuse
        fields = {
            "route": self.route,
            "status": self.status,
            "error": self.error and _loggable_code(self.error),
            "param": self.error and _loggable_param(self.error),
            "ms": round(self.seconds * 1000, 1),
            "first_token_ms": first and round(first * 1000, 1),
            "model": self.model,
            "format": self.format,
            "tokens": dict(self.tokens),
            "finishes": dict(self.finishes),
            "repairs": dict(self.repairs),
            "dropped": dict(self.dropped),
            "recoveries": dict(self.recoveries),
            "leaks": dict(self.leaks),
            "shadow": self.shadow,
            "faults": list(self.faults) or None,
            "would_refuse": refusal and (_loggable_param(refusal) or _loggable_code(refusal)),
        }
        return {name: value for name, value in fields.items() if value not in (None, {})}


def _loggable_code(error: ApiError) -> str | None:
    """An upstream's own code could be any text, so only the codes that we know are logged."""
    if isinstance(error, EngineError) and error.code not in _KNOWN_ENGINE_CODES:
        return "upstream_refused" if error.status < 500 else UPSTREAM_ERROR
    return error.code


def _loggable_param(error: ApiError) -> str | None:
    found = _SAFE_PARAM.match(error.param or "")
    return found[0] if found else None
