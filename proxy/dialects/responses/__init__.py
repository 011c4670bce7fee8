"""OpenAI Responses. Unlike the other dialects, it stores responses, which later requests may refer to."""

from proxy.dialects.responses.input_items import list_input_items
from proxy.dialects.responses.reader import FIELD_NAMES, read, with_truncation
from proxy.dialects.responses.stored_responses import StoredResponses

__all__ = ["FIELD_NAMES", "StoredResponses", "list_input_items", "read", "with_truncation"]
