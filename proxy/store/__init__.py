"""Bytes under keys, for a limited time: in this process, in a Redis that replicas share, or not at all."""

from proxy.settings import Settings
from proxy.store.contract import Node, Store
from proxy.store.memory import MemoryStore
from proxy.store.redis import RedisStore

__all__ = ["MemoryStore", "Node", "Store", "open_store"]


def open_store(settings: Settings) -> Store:
    """Connects to nothing yet: a Redis that is down fails only the requests that need it."""
    if settings.store in ("memory", "off"):
        max_bytes = settings.store_max_bytes if settings.store == "memory" else 0
        return MemoryStore(max_bytes, settings.store_ttl, map(str.strip, settings.api_key))
    return RedisStore(settings.store, settings.store_ttl, settings.max_requests)
