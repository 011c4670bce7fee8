"""A capture is one JSON file that holds all it takes to send a request again, and to parse its output again.

People attach captures to bug reports and keep them, so every version must stay readable. The fields of these classes
are the file's keys: add optional ones, and never rename or change the others.
"""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

import parsers
from parsers import reasoning_span
from proxy.errors import ApiError
from proxy.reply import CallEnded, Content, RawGeneration, Reasoning, Report

if TYPE_CHECKING:
    from proxy.audit.checker import Checker
    from proxy.audit.received import ReceivedChoice
    from proxy.job import Job
    from proxy.server.shadow.check import ShadowCheck


class CapturedGeneration(BaseModel):
    """The prompt and the raw output of one generation."""

    prompt: str
    pieces: list[str]
    finish: str | None
    markers: list[str] = []
    """The markers that are one token each, if the engine sent ids. One that spans several pieces is only text."""
    reads_bare_json: bool = False
    """The argument of `parsers.open_session`."""

    @classmethod
    def of(cls, generation: RawGeneration) -> Self:
        return cls(
            prompt=generation.prompt,
            pieces=generation.pieces,
            finish=generation.finish,
            markers=generation.markers,
            reads_bare_json=generation.reads_bare_json,
        )


class CapturedChoice(BaseModel):
    """One choice: its generations, and what the client got from them."""

    attempts: list[CapturedGeneration]
    """The generations, in order."""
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
        attempts = [CapturedGeneration.of(generation) for generation in report.generations]
        return cls(
            attempts=attempts, result=result, finish=report.finish, repairs=report.repairs, dropped=report.dropped
        )

    @classmethod
    def relayed(cls, choice: "ReceivedChoice", checker: "Checker | None") -> Self:
        """For shadow mode, which sees no raw output. The text that the server's own parser left stands in for it."""
        attempts = []
        if checker:
            prompt, pieces = checker.prompt, choice.text_pieces
            span = reasoning_span(checker.model.format)
            if span and choice.reasoning and not (choice.text.strip() or choice.calls):
                # With no answer, a call may be hidden in the reasoning, so that is what `replay` should parse.
                prompt, pieces = "", [span.opener, *choice.reasoning_pieces]
            finish = "length" if choice.is_cut_off else "stop"
            reads_bare_json = checker.policy.reads_bare_json
            attempts.append(
                CapturedGeneration(prompt=prompt, pieces=pieces, finish=finish, reads_bare_json=reads_bare_json)
            )
        return cls(attempts=attempts, result=choice.message(), finish=choice.finish, repairs={}, dropped={})


class CapturedError(BaseModel):
    """The error with which a request failed."""

    status: int
    code: str | None
    message: str


class CapturedFault(BaseModel):
    """A fault that shadow mode found in a reply."""

    kind: str
    detail: str
    choice: int


class Capture(BaseModel):
    """One request and what came of it: the whole of a capture file."""

    version: Literal[1]
    id: str
    time: str
    route: str
    model: str
    format: Any
    """From `parsers.dump_format`."""
    tools: list[dict[str, Any]]
    choices: list[CapturedChoice]
    error: CapturedError | None
    """In shadow mode, this may be the error that we would have answered with."""
    request: dict[str, Any] | str | None = None
    """The body as the client sent it, or its text if it is not a JSON object within the limits."""
    shadow: str | None = None
    """In shadow mode, the check's `ShadowResult`."""
    faults: list[CapturedFault] = []

    @classmethod
    def of(cls, request_id: str, route: str, request: dict[str, Any] | str | None, error: ApiError | None) -> Self:
        """A capture with no output yet. That is all there is for a request that was refused."""
        return cls(
            version=1,
            id=request_id,
            time=datetime.now(UTC).isoformat(timespec="milliseconds"),
            route=route,
            model="",
            format="none",
            tools=[],
            choices=[],
            error=CapturedError.model_validate(error, from_attributes=True) if error else None,
            request=request,
        )

    def add_job(self, job: "Job") -> None:
        self.model = job.model
        self.format = parsers.dump_format(job.format)
        self.tools = list(job.tools)
        self.choices = [CapturedChoice.of(report) for report in job.reports]

    def add_shadow_check(self, check: "ShadowCheck") -> None:
        self.model = check.model or ""
        self.shadow = check.result
        if checker := check.checker:
            self.format = parsers.dump_format(checker.model.format)
            self.tools = list(checker.policy.tools)
        self.choices = [CapturedChoice.relayed(choice, checker) for choice in check.reply.choices.values()]
        self.faults = [CapturedFault.model_validate(fault, from_attributes=True) for fault in check.findings.faults]

    # These use the standard library's JSON, because a model's text may hold half of a surrogate pair.

    def dump(self) -> bytes:
        return json.dumps(self.model_dump(), ensure_ascii=False).encode(errors="backslashreplace") + b"\n"

    @classmethod
    def load(cls, data: bytes) -> Self:
        return cls.model_validate(json.loads(data))
