"""llama.cpp reports output that its own parser rejects as an error, with the output inside. That output is text."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from engine_adapter.contract import End, EngineError, Step, Stream

_REJECTED = re.compile(r"Failed to parse input at pos \d+: (.+)", re.DOTALL)


async def salvaging(stream: Stream, was_cut_off: Callable[[str], Awaitable[bool]] | None = None) -> Stream:
    """The error names no finish reason, so `was_cut_off` judges by the whole output whether the limit ended it."""
    seen: list[Step | End] = []
    try:
        async with aclosing(stream):
            async for items in stream:
                seen += items
                yield items
    except EngineError as error:
        if not (rejected := _REJECTED.match(error.message)):
            raise
        steps = [item for item in seen if isinstance(item, Step)]
        text = "".join(step.text for step in steps)
        rest = rejected[1].removeprefix(text)
        cut_off = was_cut_off and await was_cut_off("".join(step.reasoning for step in steps) + text + rest)
        yield [Step(rest), End("length" if cut_off else "stop")]
