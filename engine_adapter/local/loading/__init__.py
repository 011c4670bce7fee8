"""Start-up: from a model's name to an engine that is ready to serve. `startup.start` is the entry point."""
