"""The token limit to send with a prompt of ids. Left out, it would be 16; past the context, it is refused."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, EngineError
from engine_adapter.json_text import Json

_GUESSED_ROOM = 32768
"""For when neither the client nor the server names a limit."""
_LEAST_GUESS = 128
_STATED_CONTEXT = re.compile(r"(?:context length (?:is |of |\()|max_model_len\D{0,20})(\d+)")


@dataclass(frozen=True, slots=True)
class TokenLimit:
    prompt_tokens: int
    wanted: int | None
    usable: Callable[[int], int]
    """How much of the context's free room the server lets a request ask for."""

    def within(self, context_length: int | None) -> int:
        if context_length is None:
            return self.wanted or _GUESSED_ROOM
        if (room := context_length - self.prompt_tokens) < 1:
            message = (
                f"The prompt has {self.prompt_tokens} tokens, "
                f"and the model's maximum context length is {context_length}."
            )
            raise EngineError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")
        return min(self.wanted or room, self.usable(room))

    def amend(self, body: Json, error: EngineError) -> Json | None:
        """For a server whose context is not what we thought."""
        if error.code != CONTEXT_LENGTH_EXCEEDED:
            return None
        if stated := _STATED_CONTEXT.search(error.message):
            return body | {"max_tokens": self.within(int(stated[1]))}
        smaller = min(body["max_tokens"], _GUESSED_ROOM) // 2
        return body | {"max_tokens": smaller} if smaller >= _LEAST_GUESS else None


@contextmanager
def stating_context(context_length: int | None) -> Iterator[None]:
    """A tokenising route gives a limit of its own as the model's, and clients shorten their prompts to that number."""
    try:
        yield
    except EngineError as error:
        stated = _STATED_CONTEXT.search(error.message) if error.code == CONTEXT_LENGTH_EXCEEDED else None
        if stated and context_length and int(stated[1]) > context_length:
            error.message = f"{error.message[: stated.start(1)]}{context_length}{error.message[stated.end(1) :]}"
        raise
