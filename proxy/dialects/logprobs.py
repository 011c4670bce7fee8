"""A token's log-probability in the shape that OpenAI's dialects share."""

from itertools import chain, repeat

from engine_adapter import Json, Logprob

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def openai_logprob(token: Logprob) -> Json:
    scores, their_bytes = [(token.token, token.logprob), *token.top], chain(token.token_bytes, repeat(None))
    own, *top = (_scored(*score, given) for score, given in zip(scores, their_bytes, strict=False))
    return own | {"top_logprobs": top}


def bytes_of(token: Logprob) -> bytes:
    return bytes(_bytes(token.token, token.token_bytes[0] if token.token_bytes else None))


def _scored(token: str, logprob: float, given_bytes: list[int] | None) -> Json:
    return {"token": token, "logprob": max(logprob, _LEAST), "bytes": _bytes(token, given_bytes)}


def _bytes(token: str, given: list[int] | None) -> list[int]:
    return given or list(token.encode(errors="replace"))
