"""What a Chat reply says of its tokens: their logprobs, their ids and their counts."""

from collections.abc import Sequence

from engine_adapter import Json
from proxy.dialects.logprobs import openai_logprob
from proxy.reply import Logprobs, ReplyEvent, TokenReport, Usage


def logprobs_in(events: list[ReplyEvent]) -> list[Json]:
    return [openai_logprob(token) for event in events if isinstance(event, Logprobs) for token in event.tokens]


def token_ids_in(events: list[ReplyEvent]) -> list[int] | None:
    return [id for event in events if isinstance(event, TokenReport) for id in event.ids] or None


def usage_of(choices: Sequence[Usage], servers_own: Json) -> Json:
    """The server's further counts stay. Those that we count too are ours, since we know what the client got."""
    prompt, completion = choices[0].prompt_tokens, sum(usage.completion_tokens for usage in choices)
    reasoning = {"reasoning_tokens": sum(usage.reasoning_tokens for usage in choices)}
    usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    details = {
        "prompt_tokens_details": {"cached_tokens": choices[0].cached_tokens},
        "completion_tokens_details": reasoning,
    }
    details = {name: (servers_own.get(name) or {}) | ours for name, ours in details.items()}
    return servers_own | usage | details | (reasoning if "reasoning_tokens" in servers_own else {})
