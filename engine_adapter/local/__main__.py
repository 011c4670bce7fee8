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

from engine_adapter.contract import EngineError
from engine_adapter.local.options import EngineOptions
from engine_adapter.local.server import run

path = Path(sys.argv[1])
reports = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # What a library prints must not be taken for a report.


def report(**fields: object) -> None:
    reports.write(json.dumps(fields) + "\n")


class Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        report(level=record.levelno, log=record.getMessage())


def exit_with_parent() -> None:
    while os.read(0, 4096):
        pass
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.parent.rmdir()
    os._exit(0)


options = EngineOptions.model_validate_json(sys.stdin.readline())
threading.Thread(target=exit_with_parent, daemon=True).start()
logging.getLogger("engine_adapter").addHandler(Relay())
logging.getLogger("engine_adapter").setLevel(logging.INFO)
try:
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))  # Listening starts when the model is loaded. Until then a connection is refused.
    run(options, listener, lambda: report(ready=True))
except (EngineError, OSError) as error:
    report(error=str(error))
    sys.exit(1)
