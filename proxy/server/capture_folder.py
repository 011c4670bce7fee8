"""Captures are private files in a folder of bounded size. A failure to write one never fails a request."""

import asyncio
import logging
import os
import re
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from proxy.capture import Capture
from proxy.errors import ApiError
from proxy.server import slots
from proxy.settings import Settings

if TYPE_CHECKING:
    from proxy.gateway import Job

log = logging.getLogger(__name__)

_OUR_FILES = re.compile(r"\d{19}-[\w.-]+\.capture\.json")


class CaptureFolder:
    def __init__(self, settings: Settings) -> None:
        folder, max_bytes = settings.capture, settings.capture_max_bytes
        assert folder is not None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"--capture: cannot make the folder {folder}: {error.strerror}") from error
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(f"--capture: cannot write in {folder}")
        self._folder, self._max_bytes = folder, max_bytes
        ours = sorted(path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name))
        self._files = deque((path, path.stat().st_size) for path in ours)
        self._bytes = sum(size for _, size in self._files)
        self._writer = ThreadPoolExecutor(1, "capture")

    @web.middleware
    async def record(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ApiError as error:
            request[slots.ERROR] = error
            raise
        finally:
            if job := request.get(slots.JOB):
                # The request keeps its place until this is done, which is what bounds the backlog.
                details = request[slots.REQUEST_ID], request.path, job, request.get(slots.ERROR)
                await asyncio.shield(asyncio.wrap_future(self._writer.submit(self._save, *details)))

    def _save(self, request_id: str, route: str, job: "Job", error: ApiError | None) -> None:
        try:
            self._write(request_id, Capture.of(request_id, route, job, error).dump())
        except Exception as fault:
            log.warning("A capture was not saved", exc_info=fault, extra={"fields": {"id": request_id}})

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
