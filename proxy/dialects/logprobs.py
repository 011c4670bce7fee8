"""A token's log-probability in the shape that OpenAI's dialects share."""

from engine_adapter.contract import Json, Logprob

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def openai_logprob(token: Logprob) -> Json:
    return _scored(token.token, token.logprob) | {"top_logprobs": [_scored(*rival) for rival in token.top]}


def _scored(token: str, logprob: float) -> Json:
    return {"token": token, "logprob": max(logprob, _LEAST), "bytes": list(token.encode(errors="replace"))}
