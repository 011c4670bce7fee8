"""Checking a relayed reply once the client has it. Whatever goes wrong here ends in a count."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from aiohttp import web

from proxy.audit.checker import Checker, TooCostly, model_for
from proxy.audit.reading import ReplyReader, UnreadableReply
from proxy.audit.reply import Reply
from proxy.audit.routes import read_request
from proxy.backends import Backend
from proxy.budget import Budget, out_of_memory
from proxy.errors import ApiError
from proxy.offload import cancellation_point, offloaded
from proxy.server import body, slots
from proxy.server.content_encoding import decoded
from proxy.server.shadow.recording import Recording, reserve_spare
from proxy.server.shadow.verdict import Result, Verdict

log = logging.getLogger(__name__)

_SECONDS = 60
_MOST_AT_ONCE = 256
_COPIES_OF_A_REQUEST, _COPIES_OF_A_REPLY = 4, 2


class Checks:
    """Those in progress, which are bounded in number and in time."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._count = budget, 0

    async def run(
        self, request: web.Request, backend: Backend, headers: Mapping[str, str], recording: Recording, verdict: Verdict
    ) -> None:
        """`headers` are the reply's."""
        self._count += 1
        self._budget.change(requests=-1)  # The request is over, so its place under --max-requests is free.
        try:
            if recording.is_lost or self._count > _MOST_AT_ONCE:
                raise out_of_memory()
            size = _COPIES_OF_A_REQUEST * len(request[body.BYTES]) + _COPIES_OF_A_REPLY * len(recording)
            reserve_spare(self._budget, size)
            async with asyncio.timeout(_SECONDS):
                verdict.reply = await _read_reply(request.path, headers, recording, backend.settings.max_event_bytes)
                verdict.result = await _judge(request, backend, verdict)
        except (TooCostly, TimeoutError):
            verdict.result = "over_budget"
        except UnreadableReply:
            verdict.result = "unreadable_reply"
        except ApiError as error:
            if error.code == "overloaded":
                verdict.result = "over_budget"
            else:
                verdict.result, verdict.refusal = "refused_request", error
        except Exception as error:
            verdict.result = "check_failed"
            log.error("A reply was not checked", exc_info=error, extra={"fields": {"id": request[slots.REQUEST_ID]}})
        finally:
            self._budget.change(requests=1)
            self._count -= 1


async def _read_reply(route: str, headers: Mapping[str, str], recording: Recording, max_bytes: int) -> Reply:
    chunks: Iterable[bytes] = recording
    if encoding := headers.get("Content-Encoding"):
        try:
            chunks = [await decoded(b"".join(recording), encoding, max_bytes)]
        except (ApiError, web.HTTPException) as error:
            raise error if getattr(error, "code", None) == "overloaded" else UnreadableReply from None

    def read() -> Reply:
        reader = ReplyReader(route, headers.get("Content-Type", ""), max_bytes)
        for chunk in chunks:
            cancellation_point()
            reader.feed(chunk)
        return reader.close()

    return await offloaded(read, size=max_bytes if encoding else len(recording))


async def _judge(request: web.Request, backend: Backend, verdict: Verdict) -> Result:
    if verdict.reply.error:
        return "server_error"
    if not verdict.reply.is_whole:
        return "incomplete"
    settings = backend.settings
    fields = await body.parsed(request, settings)
    name = fields.get("model")
    try:
        headers = backend.headers(request[slots.CALLER_HEADERS])
        model = await model_for(backend, name if isinstance(name, str) else None, headers)
    except ApiError:
        return "unknown_model"
    verdict.model = backend.name or model.base_name
    asked = await read_request(request.path, fields, request[body.WEIGHT].parsed, settings)
    verdict.checker = await Checker.of(asked, model, settings)
    findings = verdict.findings = await verdict.checker.check(verdict.reply)
    return "faulty" if findings.faults else "cut_off" if findings.is_cut_off else "sound"
