"""The engine's HTTP side: vLLM's completions API. It runs on its own thread, and reaches the engine via `Worker`."""
