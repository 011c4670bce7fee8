"""How a request ended, in counts and fixed words. It is all that logs and metrics see, so they can leak no text."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from engine_adapter import CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE, EngineError
from proxy.errors import ApiError
from proxy.server import slots
from proxy.server.shadow.verdict import Verdict

_ENGINE_CODES = {CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, UPSTREAM_TIMEOUT, UPSTREAM_UNREACHABLE}
_ENGINE_CODES |= {"model_not_found", "overloaded", "unsupported_parameter"}
# After a name may come a key that the client chose, as in `metadata`. After an index comes only a field that we read.
_FIELD = re.compile(r"[a-z_]{1,40}(\[[0-9]{1,9}\](\.[a-z_]{1,40})?){0,8}(?=[.\[]|\Z)")


@dataclass(slots=True)
class Outcome:
    route: str
    """The pattern, not the path."""
    status: int
    """Of the error, if there was one, even when it came after a 200 had been sent."""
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
    """In shadow mode, what came of the check."""
    faults: Sequence[str] = ()
    would_refuse: ApiError | None = None

    @classmethod
    def of(cls, request: web.Request, status: int, arrival: float) -> Self:
        resource, error = request.match_info.route.resource, request.get(slots.ERROR)
        route = resource.canonical if resource else "other"
        outcome = cls(route, error.status if error else status, time.monotonic() - arrival, error)
        if verdict := request.pop(slots.SHADOW, None):  # It holds the reply, and the request may live on.
            outcome._add_shadow(verdict, request.get(slots.RELAYED_HEAD), arrival)
            return outcome
        if (job := request.get(slots.JOB)) is None:
            outcome.base_model = request.get(slots.MODEL)
            return outcome
        outcome.model, outcome.base_model, outcome.format = job.model, job.base_model, job.format.name
        if not error and all(report.finish for report in job.reports):
            outcome.status = 200  # an SDK hangs up as soon as it has the last event
        firsts = (report.first_token_at - arrival for report in job.reports if report.first_token_at is not None)
        outcome.first_token_seconds = min(firsts, default=None)
        for report in job.reports:
            usage = report.usage
            outcome.tokens |= Counter(prompt=usage.prompt_tokens, cached=usage.cached_tokens)  # shared by the choices
            outcome.tokens += Counter(completion=usage.completion_tokens, reasoning=usage.reasoning_tokens)
            outcome.finishes.update([report.finish] if report.finish else [])
            outcome.repairs += report.repairs
            outcome.dropped += report.dropped
            outcome.recoveries += report.recoveries
            outcome.leaks.update([report.leak] if report.leak else [])
        return outcome

    def _add_shadow(self, verdict: Verdict, head: slots.Head | None, arrival: float) -> None:
        reply = verdict.reply
        self.shadow, self.faults, self.would_refuse = verdict.result, verdict.findings.kinds, verdict.refusal
        self.model = self.base_model = verdict.model
        self.format = verdict.checker.model.format.name if verdict.checker else None
        self.tokens = +Counter(prompt=reply.prompt_tokens or 0, completion=reply.completion_tokens or 0)
        if verdict.reply_ended_at is not None:
            self.seconds = verdict.reply_ended_at - arrival
        if head and reply.is_whole and not self.error:
            self.status = head.status

    def log_fields(self) -> dict[str, Any]:
        first = self.first_token_seconds
        fields = {
            "route": self.route,
            "status": self.status,
            "error": self.error and _code(self.error),
            "param": self.error and _field(self.error),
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
            "would_refuse": self.would_refuse and (_field(self.would_refuse) or _code(self.would_refuse)),
        }
        return {name: value for name, value in fields.items() if value not in (None, {})}


def _code(error: ApiError) -> str | None:
    """An upstream's own code could be any text."""
    if isinstance(error, EngineError) and error.code not in _ENGINE_CODES:
        return "upstream_refused" if error.status < 500 else UPSTREAM_ERROR
    return error.code


def _field(error: ApiError) -> str | None:
    found = _FIELD.match(error.param or "")
    return found[0] if found else None
