"""What every store does. Any entry may be lost on its own, so a reader checks that it has all that it needs.

Besides entries under keys, a store holds trees. A node stands for the values on its path from the root, joined, so
byte strings that begin alike share their beginning. Each node is deleted or expires on its own, like an entry. Its
value stays for as long as the path of another node runs through it, and no longer.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Node(NamedTuple):
    tree: str
    name: str
    """Never used twice."""
    parent: str
    """Empty for the root."""
    value: bytes


class Store(ABC):
    """A store that cannot be reached raises `ApiError`."""

    enabled = True
    api_keys: frozenset[str] = frozenset()
    """The owners for each of whom an equal share of the store is reserved."""

    @abstractmethod
    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: Node | None = None) -> bool:
        """Says whether all of it was kept. Nothing is, if there is no room or the node's parent is gone.

        `owner` is the caller whose share of the store it counts against. The nodes of a tree have one owner.
        """

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    async def get_path(self, tree: str, name: str) -> bytes | None:
        """The values from the root to this node, joined. Never only some of them."""

    @abstractmethod
    async def delete_node(self, tree: str, name: str) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...
