"""llama.cpp and Ollama report output that their own parsers reject as an error. The output inside is not lost."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from engine_adapter.contract import CallPiece, End, EngineError, Step, Stream

_REJECTED = re.compile(r"Failed to parse input at pos \d+: (.+)", re.DOTALL)
_REJECTED_ARGUMENTS = re.compile(r"error parsing tool call: raw='(.*)', err=", re.DOTALL)


async def salvaging(stream: Stream, was_cut_off: Callable[[str], Awaitable[bool]] | None = None) -> Stream:
    """The error names no finish reason, so `was_cut_off` judges by the whole output whether the limit ended it."""
    seen: list[Step | End] = []
    try:
        async with aclosing(stream):
            async for items in stream:
                seen += items
                yield items
    except EngineError as error:
        steps = [item for item in seen if isinstance(item, Step)]
        text = "".join(step.text for step in steps)
        if rejected := _REJECTED.match(error.message):
            last = Step(rejected[1].removeprefix(text), parsed=True)
        elif (rejected := _REJECTED_ARGUMENTS.match(error.message)) and not any(step.calls for step in steps):
            # Ollama does not say to which tool.
            last = Step("", parsed=True, calls=[CallPiece(0, None, None, rejected[1])])
        else:
            raise
        cut_off = was_cut_off and await was_cut_off("".join(step.reasoning for step in steps) + text + last.text)
        yield [last, End("length" if cut_off else "stop")]
