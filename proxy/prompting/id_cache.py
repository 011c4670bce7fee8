"""The ids of texts that were tokenised lately. An agent's next turn then costs only what is new in it."""

import threading
from array import array
from collections.abc import Sequence
from hashlib import sha256

from cachetools import LRUCache

_MOST_IDS = 4_000_000
_IDS_AN_ENTRY_COSTS = 64


class IdCache:
    """Texts are known by their hash, so none is kept, and the size is that of the ids alone."""

    def __init__(self) -> None:
        self._ids = LRUCache[bytes, Sequence[int]](_MOST_IDS, lambda ids: len(ids) + _IDS_AN_ENTRY_COSTS)
        self._lock = threading.Lock()

    def get(self, text: str) -> Sequence[int] | None:
        key = _key(text)
        with self._lock:
            return self._ids.get(key)

    def put(self, text: str, ids: Sequence[int]) -> None:
        if len(ids) < _MOST_IDS // 4:
            key, packed = _key(text), array("I", ids)
            with self._lock:
                self._ids[key] = packed


def _key(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()
