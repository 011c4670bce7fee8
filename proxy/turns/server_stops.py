"""The client's stop strings, on the server.

They go there so that a request which ends on one is a success in the server's own metrics. But only we know whether a
match is in the answer. After one that is not, the generation goes on from the same ids, with no stop strings.
"""

from array import array
from dataclasses import replace

from engine_adapter import (
    MOST_HELD_TOKENS,
    PARTIAL_CHARACTER,
    Generation,
    Headers,
    Stream,
    for_one_generation,
    is_handed_over,
)
from proxy.model import Model
from proxy.prompting.codec import Codec
from proxy.turns.output import Output


def with_stops(generation: Generation, stops: tuple[str, ...], model: Model, writes_only_an_answer: bool) -> Generation:
    """Stop strings go along if every match must count, or if the generation could go on after one that does not."""
    # The server also finds them in special tokens, which we take out.
    is_final = writes_only_an_answer and not any(stop in text for stop in stops for text in model.codec.control_texts)
    can_go_on = not (generation.is_constrained or is_handed_over(generation.extra))
    return replace(generation, stop=stops, stop_is_final=is_final) if is_final or can_go_on else generation


def is_in_the_text(stop: str, output: Output) -> bool:
    """Whether the match is in what was read last, and not in a special token."""
    return stop in "".join(output.pieces[-len(stop.encode(errors="replace")) - 1 :])


async def rest_of_last_token(output: Output, codec: Codec, headers: Headers) -> str:
    """A server's text ends with the match. Without the model's own tokenizer, that is all that we have read."""
    # The token's characters may have begun in earlier ones.
    for count in range(1, 0 if codec.exact else min(len(output.ids), MOST_HELD_TOKENS) + 1):
        read = "".join(output.pieces[-count:])
        if read and not (written := await codec.decode(output.ids[-count:], headers)).startswith(PARTIAL_CHARACTER):
            return written.partition(read)[2]
    return ""


def going_on(output: Output, generation: Generation, model: Model) -> Stream | None:
    """A grammar would start again, so only a free generation of raw mode can."""
    prompt = output.start.tokens
    if generation.is_constrained or output.start.is_constrained or not output.ids or isinstance(prompt, str):
        return None
    rest = replace(generation, stop=(), extra=for_one_generation(generation.extra, 0, is_further=True))
    return model.engine.complete(prompt + array("I", output.ids), rest)
