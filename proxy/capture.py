"""A capture is one JSON file that holds all it takes to send a request again, and to parse its output again.

People attach these to bug reports and keep them, so every version stays readable: add optional fields, and change
no others.
"""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

import parsers
from parsers import reasoning_span
from proxy.errors import ApiError
from proxy.reply import CallEnded, Content, Reasoning, Report

if TYPE_CHECKING:
    from proxy.audit import reply
    from proxy.audit.checker import Checker
    from proxy.job import Job
    from proxy.server.shadow.verdict import Verdict


class Attempt(BaseModel):
    prompt: str
    pieces: list[str]
    finish: str | None
    markers: list[str] = []
    """Those that are one token each, if the engine sent ids. Spread over several pieces, they are only text."""
    reads_bare_json: bool = False
    """As in `parsers.open_session`."""


class Choice(BaseModel):
    attempts: list[Attempt]
    result: dict[str, Any]
    """What the client was given, in the shape of `parsers.collect`."""
    finish: str | None
    repairs: dict[str, int]
    dropped: dict[str, int]

    @classmethod
    def of(cls, report: Report) -> Self:
        calls = [event.call for event in report.events if isinstance(event, CallEnded)]
        result = parsers.collect(event for event in report.events if isinstance(event, Content | Reasoning))
        result["tool_calls"] = [{"name": call.name, "arguments": call.arguments} for call in calls]
        attempts = [Attempt.model_validate(attempt, from_attributes=True) for attempt in report.generations]
        return cls(
            attempts=attempts, result=result, finish=report.finish, repairs=report.repairs, dropped=report.dropped
        )

    @classmethod
    def relayed(cls, choice: "reply.Choice", checker: "Checker | None") -> Self:
        """In shadow mode, all that we have of the output is what the server's own parser left in the text."""
        attempts = []
        if checker:
            prompt, pieces = checker.prompt, choice.text_pieces
            span = reasoning_span(checker.model.format)
            if span and choice.reasoning and not (choice.text.strip() or choice.calls):
                prompt, pieces = "", [span.opener, *choice.reasoning_pieces]
            finish, reads_bare_json = "length" if choice.is_cut_off else "stop", checker.policy.reads_bare_json
            attempts.append(Attempt(prompt=prompt, pieces=pieces, finish=finish, reads_bare_json=reads_bare_json))
        return cls(attempts=attempts, result=choice.message(), finish=choice.finish, repairs={}, dropped={})


class Failure(BaseModel):
    status: int
    code: str | None
    message: str


class Fault(BaseModel):
    kind: str
    detail: str
    choice: int


class Capture(BaseModel):
    version: Literal[1]
    id: str
    time: str
    route: str
    model: str
    format: Any
    """From `parsers.dump_format`."""
    tools: list[dict[str, Any]]
    choices: list[Choice]
    error: Failure | None
    """In shadow mode, it may be the one that we would have given."""
    request: dict[str, Any] | str | None = None
    """The body as the client sent it, or its text if it is not a JSON object within the limits."""
    shadow: str | None = None
    """In shadow mode, what came of the check."""
    faults: list[Fault] = []

    @classmethod
    def of(cls, request_id: str, route: str, request: dict[str, Any] | str | None, error: ApiError | None) -> Self:
        """With no output yet, as for a request that was refused."""
        return cls(
            version=1,
            id=request_id,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            route=route,
            model="",
            format="none",
            tools=[],
            choices=[],
            error=Failure.model_validate(error, from_attributes=True) if error else None,
            request=request,
        )

    def add_job(self, job: "Job") -> None:
        self.model, self.format, self.tools = job.model, parsers.dump_format(job.format), list(job.tools)
        self.choices = [Choice.of(report) for report in job.reports]

    def add_verdict(self, verdict: "Verdict") -> None:
        self.model, self.shadow, checker = verdict.model or "", verdict.result, verdict.checker
        if checker:
            self.format, self.tools = parsers.dump_format(checker.model.format), list(checker.policy.tools)
        self.choices = [Choice.relayed(choice, checker) for choice in verdict.reply.choices.values()]
        self.faults = [Fault.model_validate(fault, from_attributes=True) for fault in verdict.findings.faults]

    # The standard library's JSON, because a model's text may hold half of a surrogate pair.

    def dump(self) -> bytes:
        return json.dumps(self.model_dump(), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        return cls.model_validate(json.loads(data))
