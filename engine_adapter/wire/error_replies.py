"""Reading a server's error. Each shape that servers use becomes an `EngineError`, with the same status and message."""

import re
from collections.abc import Mapping
from typing import Any

from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, EngineError, upstream_error
from engine_adapter.json_text import dumps_for_server, loads

_CONTEXT_OVERFLOW = re.compile(
    r"maximum (?:context|model) length|context length of|(?:(?:longer|greater) than|exceeds?) [^.]{0,40}context"
    r"|max_model_len|max(?:imum)? model length|model max length|model takes at most|prompt is too long"
    r"|exceeds (?:the maximum allowed length|pipeline capabilities)|max_completion_tokens is too large"
    r"|should not exceed max_(?:num_tokens|input_len|seq_len)"
    r"|`inputs` (?:must have less than \d+ tokens|tokens \+ `max_new_tokens` must be)",
    re.IGNORECASE,
)
"""How servers say that a prompt or a limit does not fit the context. Few of them give a code for it."""
_MAX_QUOTED_CHARACTERS = 200


def error_from_response(status: int, headers: Mapping[str, str], body: bytes) -> EngineError:
    """The error for any HTTP response that is not the success we asked for."""
    if 300 <= status < 400:
        return upstream_error(f"The upstream answered with a redirect ({status}). Give --upstream the final address.")
    try:
        error = error_from_json(loads(body), status)
    except ValueError:
        page = body.decode(errors="replace").strip()
        if page.startswith("<"):
            title = re.search(r"<(?:title|h1)>([^<]*)", page, re.IGNORECASE)
            page = f"a web page ({title[1].strip()})" if title else "a web page"
        message = f"The upstream answered {status} with: {page[:_MAX_QUOTED_CHARACTERS] or 'an empty body'}"
        error = EngineError(status, message) if status >= 400 else upstream_error(message)
    error.retry_after = headers.get("Retry-After")
    return error


def error_from_json(value: Any, status: int = 200) -> EngineError:
    """The error in a parsed body or event. In a stream the status is already 200, so the error's own code is used."""
    fields = _innermost(value)
    message = fields.get("message") or fields.get("detail") or value
    message = message if isinstance(message, str) else dumps_for_server(message).decode()
    code, param = fields.get("code"), fields.get("param")
    if status < 400:
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
    if status not in (401, 403, 429) and (code == CONTEXT_LENGTH_EXCEEDED or _CONTEXT_OVERFLOW.search(message[:500])):
        return EngineError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")
    return EngineError(
        status, message, code=code if isinstance(code, str) else None, param=param if isinstance(param, str) else None
    )


def _innermost(value: Any) -> Mapping[str, Any]:
    """The error's fields. They come flat, inside `error`, as text, or as JSON text from a server further back."""
    if isinstance(value, dict):
        return _innermost(value["error"]) if value.get("error") and not value.get("message") else value
    if isinstance(value, str) and value.startswith("{"):
        try:
            return _innermost(loads(value.encode(errors="replace")))
        except ValueError:
            pass
    return {"message": value}
