"""The trace span of one generation, with the attributes of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy.tracing import Trace, client_span
from proxy.turns.mode import RequestContext
from proxy.turns.output import GenerationOutput
from proxy.turns.retry import Retry


@contextmanager
def generation_span(
    context: RequestContext, choice: int, max_tokens: int | None, retry: Retry | None
) -> Iterator[Trace]:
    model, sampling = context.model, context.request.sampling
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


def record_result(trace: Trace, output: GenerationOutput) -> None:
    end, prompt = output.end, output.start.tokens
    # With no `End`, either we closed the stream or it failed.
    reason = "stop" if output.stopped else "interrupted"
    prompt_tokens = None if isinstance(prompt, str) else len(prompt)
    if end:
        reason, prompt_tokens = end.reason, end.prompt_tokens or prompt_tokens
    trace.set(
        {
            "gen_ai.response.finish_reasons": [reason],
            "gen_ai.usage.input_tokens": prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": end and end.cached_tokens,
            "gen_ai.usage.output_tokens": output.tokens,
        }
    )
