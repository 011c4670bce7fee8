"""Recovering output from the error that llama.cpp or Ollama sends when its own parser rejects what the model wrote.

Output that the error quotes is passed on. A call that it does not quote is passed on as damaged, so it gets a retry.
"""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from engine_adapter.contract import CallPiece, End, Step, Stream
from engine_adapter.errors import EngineError

_QUOTED_OUTPUT = re.compile(r"Failed to parse input at pos \d+: (.+)", re.DOTALL)
_QUOTED_ARGUMENTS = re.compile(r"error parsing tool call: raw='(.*)', err=", re.DOTALL)
_BAD_ARGUMENTS = re.compile(r'invalid tool call arguments for "([^"]*)"')
_BAD_OUTPUT = re.compile(r"output that does not match the expected \S+ format")
_CUT_OFF = "unexpected end of JSON input"
"""Ollama's grammar does not let a model stop inside a call, so this error means that the token limit was hit."""
_NOT_JSON = "<the server rejected this call>"
"""Stands for arguments that the server did not quote. It is invalid JSON on purpose, so the call counts as damaged."""


async def with_salvage(
    stream: Stream, was_cut_off: Callable[[str], Awaitable[bool]] | None = None, offers_tools: bool = False
) -> Stream:
    """The same stream, except that a parser's error becomes a last step and an `End`.

    The error names no finish reason. `was_cut_off` is given the whole output, and says whether the token limit ended
    it.
    """
    seen: list[Step | End] = []
    try:
        async with aclosing(stream):
            async for items in stream:
                seen += items
                yield items
    except EngineError as error:
        steps = [item for item in seen if isinstance(item, Step)]
        if (last := _last_step(error.message, steps, offers_tools)) is None:
            raise
        cut_off = bool(_BAD_ARGUMENTS.search(error.message)) and error.message.endswith(_CUT_OFF)
        if was_cut_off and not cut_off:
            cut_off = await was_cut_off("".join(map(_output_of, steps)) + last.text)
        yield [last, End("length" if cut_off else "stop")]


def _last_step(message: str, steps: list[Step], offers_tools: bool) -> Step | None:
    """The step that stands for the error with this message, or None if the error must be raised."""
    text = "".join(step.text for step in steps)
    pieces = [piece for step in steps for piece in step.calls]
    if quoted := _QUOTED_OUTPUT.match(message):
        return Step(quoted[1].removeprefix(text), parsed=True)
    if (quoted := _QUOTED_ARGUMENTS.match(message)) and not pieces:
        piece = CallPiece(0, None, None, quoted[1])  # Ollama does not say to which tool.
    elif (named := _BAD_ARGUMENTS.search(message)) and not pieces:
        piece = CallPiece(0, None, named[1], _NOT_JSON)
    # If the model wrote an answer and began no call, the failure may not be about a call, so none must be forced.
    elif _BAD_OUTPUT.search(message) and offers_tools and (pieces or not text.strip()):
        piece = CallPiece(pieces[-1].index if pieces else 0, None, None, _NOT_JSON)
    else:
        return None
    return Step("", parsed=True, calls=[piece])


def _output_of(step: Step) -> str:
    return step.reasoning + step.text + "".join(piece.arguments for piece in step.calls)
