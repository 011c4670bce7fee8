"""Lists of items as lines of JSON that can be joined: `decode(encode(a) + encode(b))` is `a + b`.

A line has a comma before each item and no brackets. It ends in a tab if orjson would misread it. Compact JSON holds
neither a newline nor a tab. Stores keep these lines across releases, so the form must stay readable.
"""

import orjson

from engine_adapter import Json, dumps
from proxy.offload import loads_cancellably

_BATCH_BYTES = 32 * 1024
_TOO_LONG_FOR_ORJSON = 256 * 1024  # It keeps the interpreter until it is done.


def encode(items: list[Json]) -> bytes:
    try:
        return b",%b\n" % orjson.dumps(items)[1:-1] if items else b""
    except orjson.JSONEncodeError:  # An integer past 64 bits, or half of a surrogate pair.
        return b",%b\t\n" % dumps(items)[1:-1]


def decode(lines: bytes) -> list[Json]:
    """Reads many lines at a time, since a long chain is read again for each turn."""
    items: list[Json] = []
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + _BATCH_BYTES) + 1 or len(lines)
        batch = b"[%b]" % lines[start + 1 : end]
        items += (
            loads_cancellably(batch) if b"\t" in batch or len(batch) > _TOO_LONG_FOR_ORJSON else orjson.loads(batch)
        )
        start = end
    return items
