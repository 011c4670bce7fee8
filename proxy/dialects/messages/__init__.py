"""Anthropic Messages."""

from proxy.dialects.messages.reader import read, read_for_counting

__all__ = ["read", "read_for_counting"]
