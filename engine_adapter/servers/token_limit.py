"""The `max_tokens` to send to a completions route. Left out, it defaults to 16; past the context, it is refused."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, EngineError
from engine_adapter.json_text import Json

_GUESSED_LIMIT_TOKENS = 32768
"""The limit when the client gives none and the context length is unknown."""
_MIN_GUESS_TOKENS = 128
_STATED_CONTEXT = re.compile(r"(?:context length (?:is |of |\()|max_model_len\D{0,20})(\d+)")


@dataclass(frozen=True, slots=True)
class TokenLimit:
    """Works out one request's `max_tokens`."""

    prompt_tokens: int
    wanted: int | None
    """The client's own limit."""
    usable_room: Callable[[int], int]
    """Given the tokens that the prompt leaves free in the context, how many the server lets a request ask for."""

    def within(self, context_length: int | None) -> int:
        """The limit for this context length. Raises if the prompt alone fills it."""
        if context_length is None:
            return self.wanted or _GUESSED_LIMIT_TOKENS
        if (room := context_length - self.prompt_tokens) < 1:
            message = (
                f"The prompt has {self.prompt_tokens} tokens, "
                f"and the model's maximum context length is {context_length}."
            )
            raise EngineError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")
        return min(self.wanted or room, self.usable_room(room))

    def amend(self, body: Json, error: EngineError) -> Json | None:
        """A body with a smaller limit, if the server's refusal shows that its context is shorter than we thought."""
        if error.code != CONTEXT_LENGTH_EXCEEDED:
            return None
        if stated := _STATED_CONTEXT.search(error.message):
            return body | {"max_tokens": self.within(int(stated[1]))}
        smaller = min(body["max_tokens"], _GUESSED_LIMIT_TOKENS) // 2
        return body | {"max_tokens": smaller} if smaller >= _MIN_GUESS_TOKENS else None


@contextmanager
def correcting_context_length(context_length: int | None) -> Iterator[None]:
    """Put the model's real context length in a tokenising route's "too long" error.

    vLLM states a larger limit of the route's own there, and clients shorten their prompts to the number that they read.
    """
    try:
        yield
    except EngineError as error:
        stated = _STATED_CONTEXT.search(error.message) if error.code == CONTEXT_LENGTH_EXCEEDED else None
        if stated and context_length and int(stated[1]) > context_length:
            error.message = f"{error.message[: stated.start(1)]}{context_length}{error.message[stated.end(1) :]}"
        raise
