"""OpenAI Responses."""

from proxy.dialects.responses.archive import Archive
from proxy.dialects.responses.reader import read

__all__ = ["Archive", "read"]
