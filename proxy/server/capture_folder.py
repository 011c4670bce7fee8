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
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from engine_adapter import Json
from proxy.audit.routes import ROUTES
from proxy.budget import Budget
from proxy.capture import Capture
from proxy.errors import ApiError
from proxy.offload import loads_cancellably
from proxy.reply import Report
from proxy.server import body, slots
from proxy.server.shadow.verdict import Verdict
from proxy.settings import Settings

if TYPE_CHECKING:
    from proxy.job import Job

log = logging.getLogger(__name__)

_OUR_FILES = re.compile(r"\d{19}-[\w.-]+\.capture\.json")
_DENIED = (401, 403)
_SHADOW_FAULTS = ("faulty", "server_error", "refused_request", "unreadable_reply", "check_failed")
_ROUTINE = {"structured_output", "prose", "reasoning_budget", "early_stop_string"}
"""A sound model brings these about too."""


class CaptureFolder:
    def __init__(self, settings: Settings, budget: Budget) -> None:
        folder, max_bytes = settings.capture, settings.capture_max_bytes
        assert folder is not None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"--capture: cannot make the folder {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(f"--capture: cannot write in {folder}")
        self._folder, self._max_bytes, self._settings, self._budget = folder, max_bytes, settings, budget
        ours = sorted(path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name))
        self._files = deque((path, path.stat().st_size) for path in ours)
        self._bytes = sum(size for _, size in self._files)
        self._writer = ThreadPoolExecutor(1, "capture")

    @web.middleware
    async def record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in ROUTES or request.method != "POST":
            return await handler(request)
        has_crashed = False
        with self._holding(request[body.BYTES]) as raw:
            try:
                return await handler(request)
            except ApiError as error:
                request[slots.ERROR] = error
                raise
            except Exception as error:
                has_crashed = not isinstance(error, ConnectionError)
                raise
            finally:
                if has_crashed or self._is_wanted(request):
                    # The request keeps its place until this is done, which is what bounds the backlog.
                    details = request.get(slots.JOB), request.get(slots.SHADOW), request.get(slots.ERROR)
                    saving = self._writer.submit(self._save, request[slots.REQUEST_ID], request.path, raw, *details)
                    await asyncio.shield(asyncio.wrap_future(saving))

    @contextmanager
    def _holding(self, raw: bytes) -> Iterator[bytes | None]:
        """A lease stops counting the body once the prompt is built. If there is no room, the capture goes without."""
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
        job, verdict, error = request.get(slots.JOB), request.get(slots.SHADOW), request.get(slots.ERROR)
        head = request.get(slots.RELAYED_HEAD)
        if (error and error.status in _DENIED) or (head and head.status in _DENIED):
            return False  # A stranger must not push others' captures out of the folder.
        if error or not self._settings.capture_only_faults:
            return bool(job or verdict or error)
        if verdict:
            return verdict.result in _SHADOW_FAULTS
        return job is not None and any(map(_went_wrong, job.reports))

    def _save(
        self,
        request_id: str,
        route: str,
        raw: bytes | None,
        job: "Job | None",
        verdict: Verdict | None,
        error: ApiError | None,
    ) -> None:
        try:
            if verdict:
                error = error or verdict.refusal or verdict.reply.error
            capture = Capture.of(request_id, route, None if raw is None else self._as_sent(raw), error)
            if job:
                capture.add_job(job)
            if verdict:
                capture.add_verdict(verdict)
            self._write(request_id, capture.dump())
        except Exception as fault:
            log.warning("A capture was not saved", exc_info=fault, extra={"fields": {"id": request_id}})

    def _as_sent(self, raw: bytes) -> Json | str:
        try:
            body.weigh(raw, self._settings.max_values)
            body.parse(raw, self._settings.max_depth)
        except ApiError:
            return raw.decode(errors="replace")
        return dict(
            loads_cancellably(raw)
        )  # `parse` mends half of a surrogate pair, which may be what a server fails on.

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
    return bool(report.leak or {*report.repairs, *report.dropped, *report.recoveries} - _ROUTINE)
