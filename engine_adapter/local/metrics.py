"""The engine's Prometheus metrics. No label value comes from a request."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class EngineMetrics:
    """The gauges and counters of one engine, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.waiting = self._gauge("waiting_sequences", "Choices that wait for a place in the batch.")
        self.running = self._gauge("running_sequences", "Choices in the batch.")
        self.cache_usage = self._gauge("cache_usage_ratio", "Share of the KV cache that running choices hold.")
        self.steps = self._counter("steps", "Forward passes of the model.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that were found in the cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens emitted.")
        self.preemptions = self._counter("preemptions", "Choices put back in the queue because the cache was full.")
        self.drafted = self._counter("draft_tokens", "Tokens drafted.", "drafter")
        self.accepted = self._counter("accepted_draft_tokens", "Drafted tokens that the model accepted.", "drafter")

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"tokensieve_engine_{name}", meaning, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"tokensieve_engine_{name}", meaning, labels, registry=self.registry)
