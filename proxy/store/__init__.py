"""Bytes under keys, for a limited time: in this process, in a Redis that replicas share, or not at all."""

from proxy.settings import Settings
from proxy.store.contract import Store
from proxy.store.memory import MemoryStore
from proxy.store.redis import RedisStore

__all__ = ["MemoryStore", "Store", "open_store"]


def open_store(settings: Settings) -> Store:
    """Connects to nothing yet: a Redis that is down fails only the requests that need it."""
    if settings.store in ("memory", "off"):
        return MemoryStore(settings.store_max_bytes if settings.store == "memory" else 0, settings.store_ttl)
    return RedisStore(settings.store, settings.store_ttl, settings.max_requests)
