"""Checks a relayed reply once the client has it. An error in the check is counted, and never reaches the client."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from aiohttp import web

from proxy.audit.checker import Checker, Findings, TooCostly, model_for
from proxy.audit.received import Reply
from proxy.audit.reply_reader import ReplyReader, UnreadableReply
from proxy.audit.request_reader import read_request
from proxy.backends import Backend
from proxy.budget import Budget, out_of_memory
from proxy.errors import ApiError
from proxy.offload import cancellation_point, offloaded
from proxy.server import body, request_keys
from proxy.server.content_encoding import decode_content
from proxy.server.shadow.recording import Recording, reserve_spare

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
_MAX_CHECKS_AT_ONCE = 256
_COPIES_OF_A_REQUEST = 4
_COPIES_OF_A_REPLY = 2

ShadowResult = Literal[
    "sound", "faulty", "cut_off",
    "server_error", "incomplete", "refused_request", "unreadable_reply", "unknown_model", "over_budget", "check_failed",
]  # fmt: skip
"""The `result` label of the metric. The first three mean that the reply was checked; the others say why it was not."""


@dataclass(slots=True)
class ShadowCheck:
    """What the check of one relayed reply found. It is filled in as the check goes on."""

    result: ShadowResult = "incomplete"
    reply_ended_at: float | None = None
    """By `time.monotonic`. The request's duration ends here, and leaves out the check."""
    model: str | None = None
    """A name from the config file or the server's list."""
    checker: Checker | None = None
    reply: Reply = field(default_factory=Reply)
    findings: Findings = field(default_factory=lambda: Findings([]))
    refusal: ApiError | None = None
    """The error with which we would have refused a request that the server accepted."""


class CheckRunner:
    """Runs the checks, and bounds their number and their time."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._running = 0

    async def run(
        self,
        request: web.Request,
        backend: Backend,
        headers: Mapping[str, str],
        recording: Recording,
        check: ShadowCheck,
    ) -> None:
        """Check the recorded reply, whose headers are `headers`, and fill in `check`."""
        self._running += 1
        self._budget.change(requests=-1)  # The request is over, so its place under --max-requests is free.
        try:
            if recording.is_lost or self._running > _MAX_CHECKS_AT_ONCE:
                raise out_of_memory()
            size = _COPIES_OF_A_REQUEST * len(request[body.BYTES]) + _COPIES_OF_A_REPLY * len(recording)
            reserve_spare(self._budget, size)
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                check.reply = await _read_reply(request.path, headers, recording, backend.settings.max_event_bytes)
                check.result = await _judge(request, backend, check)
        except (TooCostly, TimeoutError):
            check.result = "over_budget"
        except UnreadableReply:
            check.result = "unreadable_reply"
        except ApiError as error:
            if error.code == "overloaded":
                check.result = "over_budget"
            else:
                check.result, check.refusal = "refused_request", error
        except Exception as error:
            check.result = "check_failed"
            fields = {"id": request[request_keys.REQUEST_ID]}
            log.error("A reply was not checked", exc_info=error, extra={"fields": fields})
        finally:
            self._budget.change(requests=1)
            self._running -= 1


async def _read_reply(route: str, headers: Mapping[str, str], recording: Recording, max_bytes: int) -> Reply:
    chunks: Iterable[bytes] = recording
    if encoding := headers.get("Content-Encoding"):
        try:
            chunks = [await decode_content(b"".join(recording), encoding, max_bytes)]
        except (ApiError, web.HTTPException) as error:
            if isinstance(error, ApiError) and error.code == "overloaded":
                raise
            raise UnreadableReply from None

    def read() -> Reply:
        reader = ReplyReader(route, headers.get("Content-Type", ""), max_bytes)
        for chunk in chunks:
            cancellation_point()
            reader.feed(chunk)
        return reader.close()

    return await offloaded(read, size=max_bytes if encoding else len(recording))


async def _judge(request: web.Request, backend: Backend, check: ShadowCheck) -> ShadowResult:
    if check.reply.error:
        return "server_error"
    if not check.reply.is_whole:
        return "incomplete"
    settings = backend.settings
    fields = await body.read_json(request, settings)
    name = fields.get("model")
    try:
        headers = backend.headers(request[request_keys.CALLER_HEADERS])
        model = await model_for(backend, name if isinstance(name, str) else None, headers)
    except ApiError:
        return "unknown_model"
    check.model = backend.name or model.base_name
    asked = await read_request(request.path, fields, request[body.COST].once_parsed, settings)
    check.checker = await Checker.of(asked, model, settings)
    findings = check.findings = await check.checker.check(check.reply)
    if findings.faults:
        return "faulty"
    return "cut_off" if findings.is_cut_off else "sound"
