"""The proxy: the HTTP server, the dialects, prompt building and the tool policy. See docs/architecture.md."""
