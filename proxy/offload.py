"""Work that grows with a request runs in a thread once it is large, so that other streams keep moving."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Costs are in bytes of JSON that could be parsed in the same time.
_TOO_MUCH_FOR_THE_LOOP = 128 * 1024
_TOKENISING_A_CHARACTER, _A_MESSAGE, _A_TOOL = 16, 2048, 4096


async def offloaded(
    work: Callable[[], T], *, size: int = 0, tokenised: int = 0, messages: int = 0, tools: int = 0
) -> T:
    """The work reads `size` bytes, tokenises so many characters, and goes through so many messages and tools."""
    cost = size + tokenised * _TOKENISING_A_CHARACTER + messages * _A_MESSAGE + tools * _A_TOOL
    return await asyncio.to_thread(work) if cost > _TOO_MUCH_FOR_THE_LOOP else work()
