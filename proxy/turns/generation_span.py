"""What a generation's span says, in the words of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy.tracing import Trace, client_span
from proxy.turns.output import Output
from proxy.turns.retry import Retry
from proxy.turns.source import Source


@contextmanager
def generation_span(source: Source, choice: int, max_tokens: int | None, retry: Retry | None) -> Iterator[Trace]:
    model, sampling = source.model, source.request.sampling
    with client_span(f"chat {model.base_name}") as trace:
        trace.set(
            {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": type(model.engine).__name__.lower(),
                "gen_ai.request.model": model.base_name,
                "gen_ai.request.max_tokens": max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.request.top_k": sampling.top_k,
                "tokensieve.choice": choice,
                "tokensieve.format": model.format.name,
                "tokensieve.recovery": retry and retry.cause,
            }
        )
        yield trace


def note_the_end(trace: Trace, output: Output) -> None:
    """A generation with no finish reason was interrupted, by us or by a fault."""
    end, prompt = output.end, output.start.tokens
    reason = end.reason if end else "stop" if output.stopped else "interrupted"
    trace.set(
        {
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": (end and end.prompt_tokens)
            or (None if isinstance(prompt, str) else len(prompt)),
            "gen_ai.usage.cache_read.input_tokens": end and end.cached_tokens,
            "gen_ai.usage.output_tokens": output.tokens,
        }
    )
