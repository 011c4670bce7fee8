"""OpenAI Responses."""

from proxy.dialects.responses.archive import Archive
from proxy.dialects.responses.input_items import list_input_items
from proxy.dialects.responses.reader import FIELD_NAMES, read, truncating

__all__ = ["FIELD_NAMES", "Archive", "list_input_items", "read", "truncating"]
