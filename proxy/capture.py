"""A capture is one JSON file that holds all it takes to parse a request's output again.

People attach these to bug reports and keep them, so every version stays readable: add optional fields, and change
no others.
"""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

import parsers
from proxy.errors import ApiError
from proxy.reply import CallEnded, Content, Reasoning, Report

if TYPE_CHECKING:
    from proxy.gateway import Job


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
        attempts = [Attempt.model_validate(attempt, from_attributes=True) for attempt in report.attempts]
        return cls(
            attempts=attempts, result=result, finish=report.finish, repairs=report.repairs, dropped=report.dropped
        )


class Failure(BaseModel):
    status: int
    code: str | None
    message: str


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

    @classmethod
    def of(cls, request_id: str, route: str, job: "Job", error: ApiError | None) -> Self:
        return cls(
            version=1,
            id=request_id,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            route=route,
            model=job.model,
            format=parsers.dump_format(job.format),
            tools=list(job.tools),
            choices=[Choice.of(report) for report in job.reports],
            error=Failure.model_validate(error, from_attributes=True) if error else None,
        )

    # The standard library's JSON, because a model's text may hold half of a surrogate pair.

    def dump(self) -> bytes:
        return json.dumps(self.model_dump(), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        return cls.model_validate(json.loads(data))
