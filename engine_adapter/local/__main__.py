"""The supervisor's child process. It exits when its standard input closes, however its parent ends.

It reads its options from standard input, and reports to standard output, one JSON object a line.
"""

import json
import logging
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from engine_adapter.errors import EngineError
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.serve import run


class ParentReporter(logging.Handler):
    """Sends log records and the start-up result to the supervisor, on a private copy of standard output."""

    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # What a library prints must not be taken for a report.

    def report(self, **fields: object) -> None:
        self._pipe.write(json.dumps(fields) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.report(level=record.levelno, log=record.getMessage())


def exit_with_parent(path: Path) -> None:
    """Wait until standard input closes, then remove the socket and end the process."""
    while os.read(0, 4096):
        pass
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
    os._exit(0)


def main(path: Path) -> None:
    options = EngineOptions.model_validate_json(sys.stdin.readline())
    reporter = ParentReporter()
    threading.Thread(target=exit_with_parent, args=[path], daemon=True).start()
    log = logging.getLogger("engine_adapter")
    log.addHandler(reporter)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        run(options, bind(path), lambda: reporter.report(ready=True))
    except EngineError as error:
        reporter.report(error=error.message)
        sys.exit(1)


def bind(path: Path) -> socket.socket:
    """Bind without listening, so that connections are refused until the model is loaded."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
    except OSError as error:
        raise EngineError(500, f"Cannot make the engine's socket {path}: {error}. Check TMPDIR.") from None
    return listener


if __name__ == "__main__":
    main(Path(sys.argv[1]))
