"""Splits a byte stream into events. It reads server-sent events, and JSON on lines of its own, in any mix.

The events never depend on where the bytes were cut, and no byte is scanned again when more arrive.
"""

from engine_adapter.errors import upstream_error
from engine_adapter.json_text import dumps_for_server

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventSplitter:
    """Splits one response's body. An event of more than `limit` bytes is an error."""

    __slots__ = ("_after_cr", "_data", "_idle", "_is_error", "_limit", "_line", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        """The start of a line whose end has not arrived."""
        self._data: list[bytes] = []
        """The data lines of the unfinished event."""
        self._size = 0
        self._is_error = False
        """The unfinished event is marked as an error."""
        self._after_cr = False
        """The last chunk ended in CR, so an LF that starts the next one belongs to the same line break."""
        self._idle = True
        """Nothing is left over from earlier chunks."""

    def feed(self, chunk: bytes) -> list[bytes]:
        """The payloads of the events that `chunk` completes."""
        if self._idle and len(chunk) <= self._limit:
            # Nearly every read is one whole event, or several, of one line each.
            lines = chunk.splitlines()
            if len(lines) == 2 and not lines[1] and chunk[:7] == b"data: {":
                return [lines[0][6:]]
            whole = [line[6:] for line in lines[::2] if line[:6] == b"data: " and line[6:]]
            if len(whole) * 2 == len(lines) and not any(lines[1::2]):
                return whole
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else b""
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += unfinished
        events: list[bytes] = []
        for line in lines:
            self._read_line(line, events)
        self._check_size(len(self._line))
        self._idle = not (self._line or self._data or self._is_error or self._after_cr)
        return events

    def close(self) -> list[bytes]:
        """The last event, if the server left out the line break after it."""
        return self.feed(b"\r\n\n")

    def _read_line(self, line: bytes, events: list[bytes]) -> None:
        self._check_size(len(line))
        line = line.removeprefix(_BYTE_ORDER_MARK)
        if not line:
            if payload := b"\n".join(self._data):
                events.append(
                    dumps_for_server({"error": payload.decode(errors="replace")}) if self._is_error else payload
                )
            self._data, self._size, self._is_error = [], 0, False
        elif line.startswith(b"{"):
            events.append(line)
        else:
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name in (b"data", b"error"):  # Older builds of llama.cpp send a field named `error`.
                self._data.append(value)
                self._size += len(line)
            self._is_error |= name == b"error" or (name, value) == (b"event", b"error")

    def _check_size(self, line_size: int) -> None:
        if self._size + line_size > self._limit:
            raise upstream_error(f"The upstream sent an event of more than {self._limit} bytes (--max-event-bytes).")
