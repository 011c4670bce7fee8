"""The process around the handlers: start-up and shutdown, guards, probes, logs, metrics and captures."""
