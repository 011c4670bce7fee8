"""What every store does. Any entry may be lost on its own, so a reader checks that it has all that it needs.

Besides entries under keys, a store holds trees, so that byte strings that begin alike can share their beginning. A node
stands for its path: the values from the root to that node, joined. Each node is deleted or expires on its own, like an
entry. After that, its value stays only for as long as the path of another node runs through it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class TreeNode(NamedTuple):
    """A node to add to a tree."""

    tree: str
    name: str
    """A name is never used twice in a tree."""
    parent: str
    """The parent's name, which is empty for the root."""
    value: bytes


class Store(ABC):
    """Bytes under keys and in trees. A store that cannot be reached raises `ApiError`."""

    enabled = True
    api_keys: frozenset[str] = frozenset()
    """An equal share of the store is reserved for each of these owners."""

    @abstractmethod
    async def put(self, entries: Mapping[str, bytes], owner: str = "", node: TreeNode | None = None) -> bool:
        """Keep the entries and the node. Gives False, and keeps nothing, if there is no room or the parent is gone.

        They count against the share of `owner`, the caller. All the nodes of a tree have the same owner.
        """

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    async def get_path(self, tree: str, name: str) -> bytes | None:
        """All the values from the root to this node, joined, or None if the node is gone."""

    @abstractmethod
    async def delete_node(self, tree: str, name: str) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...
