"""Sending the client's stop strings to the server.

The server gets them so that a request which ends on one counts as a success in its metrics, not as an abort. But only
we know whether a match is in the answer. If it is not, the generation continues from the same ids without them.
"""

from array import array
from dataclasses import replace

from engine_adapter import (
    MAX_HELD_TOKENS,
    PARTIAL_CHARACTER,
    Generation,
    Headers,
    Stream,
    for_one_generation,
    is_handed_over,
)
from proxy.model import Model
from proxy.prompting.codec import Codec
from proxy.turns.output import GenerationOutput


def with_stops(generation: Generation, stops: tuple[str, ...], model: Model, writes_only_an_answer: bool) -> Generation:
    """Add the stop strings if any match would be in the answer, or if we could continue after one that is not."""
    # The server also finds them in special tokens, which we take out.
    is_final = writes_only_an_answer and not any(stop in text for stop in stops for text in model.codec.control_texts)
    can_go_on = not (generation.is_constrained or is_handed_over(generation.extra))
    return replace(generation, stop=stops, stop_is_final=is_final) if is_final or can_go_on else generation


def is_in_the_text(stop: str, output: GenerationOutput) -> bool:
    """Whether the match is in what was read last, and not in a special token."""
    return stop in "".join(output.pieces[-len(stop.encode(errors="replace")) - 1 :])


async def rest_of_last_token(output: GenerationOutput, codec: Codec, headers: Headers) -> str:
    """The part of the last token that follows the match. A server leaves it out of the text that it sends."""
    if codec.has_tokenizer:
        return ""  # We decoded the whole token from its id.
    # The token's first character may have begun in earlier tokens.
    for count in range(1, min(len(output.ids), MAX_HELD_TOKENS) + 1):
        read = "".join(output.pieces[-count:])
        if read and not (written := await codec.decode(output.ids[-count:], headers)).startswith(PARTIAL_CHARACTER):
            return written.partition(read)[2]
    return ""


def continue_without_stops(output: GenerationOutput, generation: Generation, model: Model) -> Stream | None:
    """None if that cannot be done: it needs ids, and no constraint, since a grammar would start again."""
    prompt = output.start.tokens
    if generation.is_constrained or output.start.is_constrained or not output.ids or isinstance(prompt, str):
        return None
    rest = replace(generation, stop=(), extra=for_one_generation(generation.extra, 0, is_retry=True))
    return model.engine.complete(prompt + array("I", output.ids), rest)
