"""Size limits that the proxy, the adapters and the bundled engine share, so none refuses what another passed on."""

MAX_HEADER_BYTES = 2**16
"""For one header line. A signed token or a cookie can be longer than aiohttp's default of 8 KB."""
MAX_EVENT_BYTES = 16 * 2**20
"""The default of --max-event-bytes. vLLM's first event repeats the prompt's ids: 7 MB for a million tokens."""
