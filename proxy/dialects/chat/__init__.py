"""OpenAI Chat Completions."""

from proxy.dialects.chat.reader import read

__all__ = ["read"]
