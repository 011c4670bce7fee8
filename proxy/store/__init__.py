"""Where stored responses are kept for a limited time: in this process, in a Redis that replicas share, or nowhere."""

from proxy.settings import Settings
from proxy.store.contract import Store, TreeNode
from proxy.store.memory import MemoryStore
from proxy.store.redis import RedisStore

__all__ = ["MemoryStore", "Store", "TreeNode", "open_store"]


def open_store(settings: Settings) -> Store:
    """This does not connect, so a Redis that is down fails only the requests that need it."""
    if settings.store in ("memory", "off"):
        max_bytes = settings.store_max_bytes if settings.store == "memory" else 0
        return MemoryStore(max_bytes, settings.store_ttl, map(str.strip, settings.api_key))
    return RedisStore(settings.store, settings.store_ttl, settings.max_requests)
