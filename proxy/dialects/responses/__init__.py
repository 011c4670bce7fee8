"""OpenAI Responses."""

from proxy.dialects.responses.archive import Archive
from proxy.dialects.responses.reader import FIELD_NAMES, read

__all__ = ["FIELD_NAMES", "Archive", "read"]
