"""Captures are private files in a folder of bounded size. A failure to write one never fails a request."""

import asyncio
import logging
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_adapter import Json
from proxy.audit.request_reader import ROUTES
from proxy.budget import Budget
from proxy.capture import Capture
from proxy.errors import ApiError
from proxy.job import Job
from proxy.offload import loads_cancellably
from proxy.reply import Report
from proxy.server import body, request_keys
from proxy.server.shadow.check import ShadowCheck
from proxy.settings import Settings

log = logging.getLogger(__name__)

_OUR_FILES = re.compile(r"\d{19}-[\w.-]+\.capture\.json")
_DENIED_STATUSES = (401, 403)
_MCP_CREDENTIALS = ("authorization", "authorization_token", "headers")
_SHADOW_RESULTS_TO_KEEP = ("faulty", "server_error", "refused_request", "unreadable_reply", "check_failed")
_ROUTINE_KINDS = {"structured_output", "prose", "reasoning_budget", "early_stop_string"}
"""These drops and recoveries happen with a well-behaved model too, so --capture-only-faults ignores them."""


class CaptureFolder:
    """The middleware for --capture. It writes each capture, and deletes the oldest ones to make room."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
        folder, max_bytes = settings.capture, settings.capture_max_bytes
        assert folder is not None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"--capture: cannot make the folder {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(f"--capture: cannot write in {folder}")
        self._folder, self._max_bytes = folder, max_bytes
        self._settings, self._budget = settings, budget
        ours = sorted(path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name))
        self._files = deque((path, path.stat().st_size) for path in ours)
        self._bytes = sum(size for _, size in self._files)
        self._writer = ThreadPoolExecutor(1, "capture")

    @web.middleware
    async def record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in ROUTES or request.method != "POST":
            return await handler(request)
        has_crashed = False
        with self._reserve_body(request[body.BYTES]) as raw:
            try:
                return await handler(request)
            except ApiError as error:
                request[request_keys.ERROR] = error
                raise
            except Exception as error:
                has_crashed = not isinstance(error, ConnectionError)
                raise
            finally:
                if has_crashed or self._is_wanted(request):
                    # The request counts under --max-requests until its capture is written. That bounds the backlog.
                    saving = self._writer.submit(
                        self._save,
                        request[request_keys.REQUEST_ID],
                        request.path,
                        raw,
                        request.get(request_keys.JOB),
                        request.get(request_keys.SHADOW),
                        request.get(request_keys.ERROR),
                    )
                    await asyncio.shield(asyncio.wrap_future(saving))

    @contextmanager
    def _reserve_body(self, raw: bytes) -> Iterator[bytes | None]:
        """Count the body in the budget, since the request's lease drops it once the prompt is built.

        Gives None if there is no room. The capture is then written without the request.
        """
        try:
            self._budget.take(len(raw), len(raw), is_running=False)
        except ApiError:
            yield None
            return
        try:
            yield raw
        finally:
            self._budget.change(size=-len(raw))

    def _is_wanted(self, request: web.Request) -> bool:
        job = request.get(request_keys.JOB)
        check = request.get(request_keys.SHADOW)
        error = request.get(request_keys.ERROR)
        head = request.get(request_keys.RELAYED_HEAD)
        if (error and error.status in _DENIED_STATUSES) or (head and head.status in _DENIED_STATUSES):
            return False  # A caller with no valid key must not push others' captures out of the folder.
        if error or not self._settings.capture_only_faults:
            return bool(job or check or error)
        if check:
            return check.result in _SHADOW_RESULTS_TO_KEEP
        return job is not None and any(map(_went_wrong, job.reports))

    def _save(
        self,
        request_id: str,
        route: str,
        raw: bytes | None,
        job: Job | None,
        check: ShadowCheck | None,
        error: ApiError | None,
    ) -> None:
        try:
            if check:
                error = error or check.refusal or check.reply.error
            capture = Capture.of(request_id, route, None if raw is None else self._as_sent(raw), error)
            if job:
                capture.add_job(job)
            if check:
                capture.add_shadow_check(check)
            self._write(request_id, capture.dump())
        except Exception as failure:
            log.warning("A capture was not saved", exc_info=failure, extra={"fields": {"id": request_id}})

    def _as_sent(self, raw: bytes) -> Json | str:
        try:
            body.estimate_cost(raw, self._settings.max_values)
            body.parse(raw, self._settings.max_depth)
        except ApiError:
            return raw.decode(errors="replace")
        # Not the result of `parse`: that replaces lone surrogates, which may be the very thing that a server fails on.
        return _without_credentials(loads_cancellably(raw))

    def _write(self, request_id: str, data: bytes) -> None:
        if len(data) > self._max_bytes:
            log.warning("A capture is larger than --capture-max-bytes", extra={"fields": {"id": request_id}})
            return
        while self._bytes + len(data) > self._max_bytes:
            oldest, size = self._files.popleft()
            self._bytes -= size
            oldest.unlink(missing_ok=True)
        path = self._folder / f"{time.time_ns()}-{request_id.replace(':', '_')}.capture.json"
        partial = path.with_name(f".{path.stem}.partial")
        try:
            partial.touch(mode=0o600, exist_ok=False)
            partial.write_bytes(data)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        self._files.append((path, len(data)))
        self._bytes += len(data)


def _went_wrong(report: Report) -> bool:
    return bool(report.leak or {*report.repairs, *report.dropped, *report.recoveries} - _ROUTINE_KINDS)


def _without_credentials(request: Json) -> Json:
    """Responses' MCP tools and Messages' MCP servers carry their keys in the body."""
    for entries in (request.get("tools"), request.get("mcp_servers")):
        for entry in entries if isinstance(entries, list) else ():
            for name in _MCP_CREDENTIALS if isinstance(entry, dict) else ():
                entry.pop(name, None)
    return request
