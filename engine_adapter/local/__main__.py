"""The supervisor's child. It lives exactly as long as its standard input is open, however its parent ends.

It reads its options from there, and reports to standard output, one JSON object a line.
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
from engine_adapter.local.server import run


class Reporter(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._pipe = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # What a library prints must not be taken for a report.

    def report(self, **fields: object) -> None:
        self._pipe.write(json.dumps(fields) + "\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.report(level=record.levelno, log=record.getMessage())


def exit_with_parent(path: Path) -> None:
    while os.read(0, 4096):
        pass
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
    os._exit(0)


def main(path: Path) -> None:
    options, reporter = EngineOptions.model_validate_json(sys.stdin.readline()), Reporter()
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
    """Listening starts when the model is loaded. Until then, a connection is refused."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        listener.bind(str(path))
    except OSError as error:
        raise EngineError(500, f"Cannot make the engine's socket {path}: {error}. Check TMPDIR.") from None
    return listener


if __name__ == "__main__":
    main(Path(sys.argv[1]))
