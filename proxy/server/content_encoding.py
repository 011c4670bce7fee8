"""Undoing a request's `Content-Encoding`, with no more work than the limit on its size allows.

aiohttp can do this too, but on the event loop, and it goes on through the whole of a body that we have refused.
"""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from proxy.budget import reserve
from proxy.dialects.request_objects import quoted
from proxy.errors import ApiError
from proxy.offload import in_thread

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_NO_ENCODING = {"", "identity", "utf-8", "utf8"}
"""Some hand-written clients put the charset in this header, and other servers let them."""
_MAX_FRAMES = 64
_MIN_GUESS_BYTES = 8192


def _inflater(data: bytes) -> Any:
    """Some clients leave out zlib's header. It is there if the first byte names method 8, which is deflate."""
    return zlib.decompressobj(zlib.MAX_WBITS if data[0] & 0xF == 8 else -zlib.MAX_WBITS)


_DECOMPRESSORS: dict[str, Callable[[bytes], Any]] = {
    "gzip": lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": _inflater,
    "zstd": lambda _: zstd.ZstdDecompressor(),
}


async def decode_content(data: bytes, header: str, limit: int) -> bytes:
    encoding = header.lower()
    if encoding in _NO_ENCODING or not data:
        return data
    if encoding not in _DECOMPRESSORS:
        message = f"Content-Encoding {quoted(header)} is not supported. Use {', '.join(_DECOMPRESSORS)} or none."
        raise ApiError(415, message, code="unsupported_content_encoding")
    try:
        # The decompressed size is unknown, so reserve a guess, and try again with 8 times more if that is too small.
        room = 0
        while room < limit:
            room = min(8 * max(room, len(data), _MIN_GUESS_BYTES), limit)
            reserve(2 * room)
            if (body := await in_thread(partial(_decompress, data, encoding, room))) is not None:
                return body
        raise web.HTTPRequestEntityTooLarge(limit)
    except (ValueError, zlib.error, zstd.ZstdError) as error:
        message = f"The request body does not match its Content-Encoding, {encoding}: {error}."
        raise ApiError(400, message, code="invalid_content_encoding") from None


def _decompress(data: bytes, encoding: str, room: int) -> bytes | None:
    """Gives None if the result is over `room` bytes. A body may be several frames, one after another."""
    frames: list[bytes] = []
    while data:
        if len(frames) == _MAX_FRAMES:
            raise ValueError(f"it has more than {_MAX_FRAMES} frames")
        decompressor = _DECOMPRESSORS[encoding](data)
        frames.append(decompressor.decompress(data, room + 1))
        room -= len(frames[-1])
        if room < 0:
            return None
        if not decompressor.eof:
            raise ValueError("it is cut off")
        data = decompressor.unused_data
    return b"".join(frames)
