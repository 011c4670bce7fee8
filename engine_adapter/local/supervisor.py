"""Keeps the bundled engine running as a child process, behind a socket that only this user can reach.

The child has its own process group, so Ctrl-C reaches only the proxy, which drains its streams and then calls `stop`.
The child exits when its standard input closes, so even a killed proxy leaves nothing behind.
"""

import asyncio
import json
import logging
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from engine_adapter.errors import EngineError
from engine_adapter.local.options import EngineOptions

log = logging.getLogger(__name__)

FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.25, 30.0
STABLE_SECONDS = 60.0
"""Once the engine has served for this long, the delay before a restart goes back to the first."""


class Supervisor:
    """Starts the engine's process, passes its log on, and restarts it with back-off when it exits."""

    def __init__(self, options: EngineOptions) -> None:
        # Only the engine's fields are sent, since `options` may be the proxy's whole settings, API keys included.
        self._options = options.model_dump_json(include=set(EngineOptions.model_fields))
        self._folder = Path(tempfile.mkdtemp(prefix="tokensieve-"))
        self.socket = str(self._folder / "engine")
        self.process: asyncio.subprocess.Process | None = None
        self._watch: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns when the engine serves. From then on, it is started again whenever it exits."""
        try:
            await self._launch()
        except BaseException:
            await self.stop()
            raise
        self._watch = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])
        await self._end_child()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _keep_running(self) -> None:
        delay = FIRST_DELAY_SECONDS
        while True:
            started = time.monotonic()
            problem = await self._read_reports()
            if time.monotonic() - started > STABLE_SECONDS:
                delay = FIRST_DELAY_SECONDS
            while problem:
                log.error("%s Starting it again in %g s.", problem, delay)
                await asyncio.sleep(delay)
                delay = min(2 * delay, MAX_DELAY_SECONDS)
                try:
                    await self._launch()
                    problem = None
                except (EngineError, OSError) as error:
                    problem = str(error)

    async def _launch(self) -> None:
        # -P keeps the working directory off the import path.
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "engine_adapter.local", self.socket),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert self.process.stdin
        self.process.stdin.write(self._options.encode() + b"\n")
        if problem := await self._read_reports():
            raise EngineError(500, problem)

    async def _read_reports(self) -> str | None:
        """Pass on the child's log. Return None when the child is ready, or the reason when it has ended."""
        assert self.process and self.process.stdout
        problem = None
        async for line in self.process.stdout:
            report = json.loads(line)
            if "ready" in report:
                return None
            if "log" in report:
                log.log(report["level"], "%s", report["log"])
            problem = report.get("error", problem)
        status = await self.process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return problem or f"The engine {ending}."

    async def _end_child(self) -> None:
        if self.process:
            # The child is killed outright: it holds nothing worth saving, and may be deep in a long step.
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()
