"""What every store does. Any entry may be lost on its own, so a reader checks that it has all that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence


class Store(ABC):
    """A store that cannot be reached raises `ApiError`."""

    enabled = True

    @abstractmethod
    async def put(self, entries: Mapping[str, bytes], owner: str = "") -> bool:
        """Says whether the entries were kept. `owner` is the caller whose share of the store they count against."""

    @abstractmethod
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    @abstractmethod
    async def delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...
