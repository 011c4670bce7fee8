"""Cuts a byte stream into events: server-sent events, and JSON on lines of its own, in any mix.

The events never depend on where the bytes were cut, and no byte is scanned again when more arrive.
"""

from engine_adapter.json_text import dumps_for_server
from engine_adapter.wire.faults import broken

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Framer:
    __slots__ = ("_after_cr", "_data", "_failed", "_idle", "_limit", "_line", "_size")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._failed = False
        self._after_cr = False
        self._idle = True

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
            self._take(line, events)
        self._check(len(self._line))
        self._idle = not (self._line or self._data or self._failed or self._after_cr)
        return events

    def close(self) -> list[bytes]:
        """Some servers leave out the last line break."""
        return self.feed(b"\r\n\n")

    def _take(self, line: bytes, events: list[bytes]) -> None:
        self._check(len(line))
        line = line.removeprefix(_BYTE_ORDER_MARK)
        if not line:
            if payload := b"\n".join(self._data):
                events.append(
                    dumps_for_server({"error": payload.decode(errors="replace")}) if self._failed else payload
                )
            self._data, self._size, self._failed = [], 0, False
        elif line.startswith(b"{"):
            events.append(line)
        else:
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name in (b"data", b"error"):  # Older builds of llama.cpp send a field named `error`.
                self._data.append(value)
                self._size += len(line)
            self._failed |= name == b"error" or (name, value) == (b"event", b"error")

    def _check(self, line_size: int) -> None:
        if self._size + line_size > self._limit:
            raise broken(f"The upstream sent an event of more than {self._limit} bytes (--max-event-bytes).")
