"""One line for each record: JSON for a collector, plain for a terminal. Neither can carry a control character."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

from proxy.terminal import visible
from proxy.tracing import TRACE_ID


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = dict(getattr(record, "fields", {}))
    if trace_id := TRACE_ID.get():
        fields["trace_id"] = trace_id
    if record.exc_info and (error := record.exc_info[1]):
        # An exception's message may quote a prompt or a header, so only its type and its place are kept.
        fields["exception"] = type(error).__name__
        fields["stack"] = [f"{at.filename}:{at.lineno} {at.name}" for at in traceback.extract_tb(error.__traceback__)]
    return fields


class JsonFormatter(logging.Formatter):
    """Writes a record as one line of JSON, for a log collector."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **_fields(record)}
        return json.dumps(line, separators=(",", ":"))


class PlainFormatter(logging.Formatter):
    """Writes a record as one line of text, for a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        fields = "".join(f" {name}={value}" for name, value in _fields(record).items())
        return visible(f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}{fields}")


def configure(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(PlainFormatter() if sys.stderr.isatty() else JsonFormatter())
    # Libraries stay at warning, whatever the level: below it they log URLs and headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("proxy", "engine_adapter"):
        logging.getLogger(package).setLevel(level.upper())
